"""Outputs with an answer at each position of a row, such as each pixel, voxel or token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base.checks import differ_in_lone_axes


@dataclass(frozen=True)
class Grid:
    """`shape` has the rows and then their positions. Each position's outputs lie on `axis`.

    Plain rows, `[N, P]`, are a grid with no positions.
    """

    shape: tuple[int, ...]
    axis: int = -1

    @classmethod
    def of(cls, shape: Sequence[int], axis: int | None = None) -> Self:
        """For one output. With no `axis`, it is 1 from four dimensions on, or else the last."""
        if len(shape) <= 2:
            return cls(tuple(shape[:1]))
        if axis is None:
            axis = 1 if len(shape) >= 4 else -1
        if not 0 < abs(axis) < len(shape):
            raise ValueError(f"axis={axis} names no axis after the rows of outputs {list(shape)}")
        axis %= len(shape)
        return cls((*shape[:axis], *shape[axis + 1 :]), -1 if axis == len(shape) - 1 else axis)

    @property
    def is_map(self) -> bool:
        return len(self.shape) > 1

    @property
    def n_positions(self) -> int:
        """In one row."""
        return math.prod(self.shape[1:])

    @property
    def _axis_from_end(self) -> int:
        return self.axis if self.axis < 0 else self.axis - len(self.shape) - 1

    def outputs_last(self, output: Tensor) -> Tensor:
        """Axes before the rows stay, here and below."""
        return output if self.axis == -1 else output.movedim(self._axis_from_end, -1)

    def flattened(self, output: Tensor) -> Tensor:
        """`[..., every row's positions, P]`."""
        return self.outputs_last(output).flatten(-len(self.shape) - 1, -2)

    def arranged(self, values: Tensor, n_leading: int = 0) -> Tensor:
        """The inverse of `flattened` or `outputs_last`. The outputs' axis may be missing."""
        leading = values.shape[:n_leading]
        width = values.shape[n_leading:].numel() // max(math.prod(self.shape), 1)
        if not values.numel():
            width = values.shape[-1] if values.ndim - n_leading in (2, len(self.shape) + 1) else 1
        return values.reshape(*leading, *self.shape, width).movedim(-1, self._axis_from_end)

    def targets_last(self, y: Tensor) -> Tensor:
        """With this grid's shape, and one more axis if a position has several targets."""
        if not self.is_map or differ_in_lone_axes(y.shape, self.shape):
            return y.reshape(self.shape) if self.is_map else y
        if y.ndim == len(self.shape) + 1 and self.outputs_last(y).shape[:-1] == self.shape:
            return self.outputs_last(y)
        other = -1 if self.axis == 1 else 1
        raise ValueError(
            f"y has shape {list(y.shape)}, but with the outputs on axis {self.axis} the "
            f"predictions have {list(self.shape)}; if they are on axis {other}, pass axis={other}"
        )

    def flattened_targets(self, y: Tensor) -> Tensor:
        return self.targets_last(y).flatten(0, len(self.shape) - 1)

    def nearest_in(self, coarser: Self) -> Tensor:
        """For each of these positions, where the nearest lies among the other's, both flattened."""
        index = torch.zeros((), dtype=torch.long)
        for own, other in zip(self.shape, coarser.shape, strict=True):
            index = index[..., None] * other + (2 * torch.arange(own) + 1) * other // (2 * own)
        return index.flatten()


def padded_together(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Batches joined along `axis`. Where one is smaller, it is filled with NaN, or with False."""
    if len(parts) == 1:
        return parts[0]
    largest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]

    def padded(part: Tensor) -> Tensor:
        gaps = [largest[own] - part.shape[own] for own in range(part.ndim - 1, axis, -1)]
        if not any(gaps):
            return part
        fill = math.nan if part.is_floating_point() else 0
        return functional.pad(part, [side for gap in gaps for side in (0, gap)], value=fill)

    return torch.cat([padded(part) for part in parts], axis)
