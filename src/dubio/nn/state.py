"""Putting saved tensors into a module."""

from torch import Tensor, nn


def adopt(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Load `state` with its own dtypes. Layers that are sized by their data take its shapes too."""
    for name, own in module.state_dict(keep_vars=True).items():
        if isinstance(own, Tensor) and name in state:
            owner = module.get_submodule(name.rpartition(".")[0])
            shape = state[name].shape if getattr(owner, "sized_by_data", False) else own.shape
            own.data = own.data.new_empty(shape, dtype=state[name].dtype)
    module.load_state_dict(state)
