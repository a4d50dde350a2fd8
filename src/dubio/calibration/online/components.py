"""The ways in which a level can move. Each is a stationary Gaussian process of unit variance.

A component's state is two numbers, its value and its momentum, which a gap in time turns and
shrinks (Hartikainen and Särkkä 2010). Time is counted in steps, the usual gap between rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dubio.calibration.online.errors import Loading
from dubio.storage import storable


class Component(NamedTuple):
    """It forgets over `memory` steps. It wanders, or is a `smooth` trend, or has a `period`."""

    memory: float
    loading: Loading = Loading.CONSTANT
    smooth: bool = False
    period: float = math.inf


@storable("drift.components")
@dataclass(frozen=True, eq=False)
class Components:
    """One entry for each `Component`, in every field."""

    memories: Tensor
    loadings: Tensor
    smooth: Tensor
    periods: Tensor

    @classmethod
    def of(cls, components: Sequence[Component]) -> Self:
        memories, loadings, smooth, periods = torch.tensor(components, dtype=torch.float64).T
        return cls(memories, loadings.long(), smooth, periods)

    def __len__(self) -> int:
        return len(self.memories)

    @property
    def spans(self) -> Tensor:
        """A sum over a long time varies about as if each were drawn anew after so many steps."""
        return (2 * self.memories * (1 + self.smooth)).minimum(self.periods / 2)

    def correlation(self, gaps: Tensor) -> Tensor:
        """Between values this far apart in time, `[..., components]`."""
        ages = gaps.abs()[..., None] / self.memories
        shapes = 1 + self.smooth * ages
        repeats = self.periods.isfinite()
        shapes[..., repeats] = _angles(gaps, self.periods[repeats]).cos()
        return shapes.mul_(ages.neg_().clamp_(min=-100).exp_())

    def transition(self, gaps: Tensor) -> Tensor:
        """The expected state this much later or earlier, as a matrix: `[..., components, 2, 2]`."""
        ages = gaps[..., None] / self.memories
        decay, angles = (-ages.abs()).exp(), _angles(gaps, self.periods)
        kept, carried = angles.cos(), self.smooth * ages.abs()
        turned = angles.sin() + self.smooth * ages
        entries = torch.stack([kept + carried, turned, -turned, kept - carried], -1)
        return (entries * decay[..., None]).unflatten(-1, (2, 2))


def _angles(gaps: Tensor, periods: Tensor) -> Tensor:
    turns = gaps[..., None] / periods
    return (turns - turns.round()) * turns.new_tensor(math.tau)
