"""Refusing outputs that would be misread as logits: probabilities, or the wrong axis of a map."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubio._base import batches
from dubio._base.grid import Grid
from dubio._base.randomness import private_randomness
from dubio._base.replicas import replica

_SQUASHES = {"softmax": "softmax", "softmin": "softmax", "special_softmax": "softmax"}
_SQUASHES |= {"sigmoid": "sigmoid", "sigmoid_": "sigmoid", "special_expit": "sigmoid"}


def check_logits(network: nn.Module, x: batches.Inputs, output: Tensor) -> None:
    """Refuse a network that ends in a softmax or a sigmoid. `output` is what it gave for `x`.

    Logits seldom all lie between 0 and 1. Only if they do is the network run again, on two rows.
    """
    if not output.numel() or output.min() < 0 or output.max() > 1:
        return
    anchor = batches.anchor_of(network)
    rows = batches.moved(batches.take(x, slice(2)), anchor)
    twin = replica(network)
    with torch.no_grad(), private_randomness(0, anchor.device), _Squashes() as seen:
        result = batches.call(twin, rows)
    if not isinstance(result, Tensor) or not result.any():
        return
    ending = next((name for name, values in seen.last.items() if _holds(values, result)), None)
    hidden = any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules())
    if ending is None and (seen.exponential or hidden) and _sums_to_one(result):
        ending = "softmax"
    if ending is not None:
        raise ValueError(
            f"the network ends in a {ending}, so its probabilities would be read as logits; "
            f"pass the network without that {ending}"
        )


def check_axis(network: nn.Module, shape: Sequence[int]) -> None:
    """Refuse a map whose default axis has the positions, where the last layer made the other."""
    if len(shape) <= 2:
        return
    layers = (
        own for own in network.modules() if isinstance(own, nn.Linear | nn.Conv1d | nn.Conv2d)
    )
    widths = [len(layer.weight) for layer in layers]
    assumed = Grid.of(shape).axis
    other = -assumed
    if widths and shape[other] == widths[-1] != shape[assumed] and shape[assumed] > 1:
        raise ValueError(
            f"the network's last layer gives {widths[-1]} logits, which seem to lie on axis "
            f"{other} of its output {list(shape)}; pass axis={other}, or axis={assumed} if not"
        )


def _holds(values: Tensor, result: Tensor) -> bool:
    """Whether the result is these values, perhaps reshaped, sliced or clamped away from 0 and 1."""
    ours, theirs = result.float().flatten(), values.float().flatten()
    if len(ours) == len(theirs) and ours.allclose(theirs, rtol=0, atol=1e-6):
        return True
    return bool(torch.isin(ours, theirs).all())


def _sums_to_one(result: Tensor) -> bool:
    tolerance = 8 * torch.finfo(result.dtype).eps
    axes = [axis for axis in range(1, result.ndim) if result.shape[axis] > 1]
    return any((result.float().sum(axis) - 1).abs().max() <= tolerance for axis in axes)


class _Squashes(TorchFunctionMode):
    """Keeps the last result of each kind of squashing, whether a layer or a function did it."""

    def __init__(self) -> None:
        super().__init__()
        self.last: dict[str, Tensor] = {}
        self.exponential = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        self.exponential |= name == "exp" or _SQUASHES.get(name) == "softmax"
        if name in _SQUASHES and isinstance(result, Tensor):
            self.last[_SQUASHES[name]] = result.clone()  # A later step may work in place.
        return result
