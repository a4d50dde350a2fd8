"""Ways to spare memory and time that depend on the rows, and so have no place in a fixed graph."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np
from torch import Tensor
from torch.overrides import wrap_torch_function

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def overridable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let a `TorchFunctionMode` put another form of the function in its place."""
    return wrap_torch_function(lambda *args, **kwargs: args)(function)


@overridable
def chunk_slices(values: Tensor, size: int, axis: int = 0) -> list[slice]:
    """Consecutive runs of at most `size` along an axis. There is always at least one."""
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, max(values.shape[axis], 1), size)]


@overridable
def needed_for_any(mask: Tensor) -> bool:
    """Guards work that changes nothing where `mask` is False, and so may always be done."""
    return bool(np.count_nonzero(mask.numpy()) if mask.is_cpu else mask.any())  # NumPy is quicker.


@overridable
def rows_where(mask: Tensor) -> Tensor | slice:
    """The rows that some work is for. A graph does it for all."""
    return slice(None) if mask.all() else mask


@overridable
def merging_order(is_second: Tensor) -> Tensor:
    """Where each row is, once the results for `rows_where` it is False and True are joined."""
    return is_second.argsort(stable=True).argsort()
