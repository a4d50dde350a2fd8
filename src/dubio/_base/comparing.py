"""Comparisons of large tensors on the CPU, which NumPy does six times as fast as torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dubio._base.arrays import Booleans, Floats
from dubio._base.chunks import overridable


@overridable
def compared(relation: Callable[[Floats, Floats], Booleans], left: Tensor, right: Tensor) -> Tensor:
    return torch.from_numpy(relation(left.numpy(), right.numpy()))


@overridable
def count_below(marks: Tensor, values: Tensor) -> Tensor:
    """`searchsorted` for under 256 `marks` a row, where counting is several times quicker."""
    is_below = marks.numpy().T[:, :, None] < values.numpy()
    return torch.from_numpy(is_below.view(np.uint8).sum(0, dtype=np.uint8))


@overridable
def as_bytes(flags: Tensor) -> Tensor:
    return flags.view(torch.uint8)
