"""A few of a network's weights, by which a saved detector knows the network again."""

import torch
from torch import Tensor, nn

_VALUES = 16  # From each tensor. More notice smaller changes, and make the file larger.
# What a cast to bfloat16 may move a weight by, and a cast to float16 a tiny one.
_RELATIVE_ROUNDING = 0.005
_ABSOLUTE_ROUNDING = 1e-7


def fingerprint(network: nn.Module, n_values: int = _VALUES) -> Tensor:
    """`[tensors, n_values]`. It goes by order, since compiled and parallel wrappers rename."""
    rows = [torch.empty(0, n_values, dtype=torch.float32)]
    for tensor in network.state_dict().values():
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel():
            steps = torch.arange(n_values, device=tensor.device)
            positions = steps * (tensor.numel() - 1) // (n_values - 1)
            rows.append(tensor.flatten()[positions].cpu().float()[None])
    return torch.cat(rows)


def check_fingerprint(network: nn.Module, saved: Tensor) -> None:
    found = fingerprint(network, saved.shape[1])
    if len(found) != len(saved):
        cause = f"it has {len(found)} tensors of weights, and that one had {len(saved)}"
    elif not found.allclose(saved, _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING, equal_nan=True):
        cause = "its weights differ"
    else:
        return
    raise ValueError(
        f"this is not the network that the detector was saved with: {cause}. The file holds no "
        "weights, so load the trained ones into the network first, or fit a new detector"
    )
