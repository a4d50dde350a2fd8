"""The share of its signal that a model lacks for a row, and what that does to the answer.

The signal is the variance of the model's answers over the training rows. A row loses some of it for
each cell that the model cannot use, for lying beyond a column's range, and for being far from
every training row. Rows like the training rows lose none.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import gt, lt, ne

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base.chunks import needed_for_any, rows_where
from dubio._base.comparing import compared
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import without_lone_axis
from dubio.storage import storable
from dubio.tabular.ignorance.filling import Filling


@storable("lost_cells")
@dataclass(frozen=True, eq=False)
class LostCells:
    """For the columns whose first cells are at `cells`.

    A cell is lost if it is NaN and `needs_value`, or lies outside the `limits`, so far out that it
    is more likely a slip than a measurement. Each costs its `own_loss`. The ranks' `slopes` give
    what several cost together, where each would have stood in for another. A value outside
    the limits may yet be real, so its row loses at least that column's `wild_loss`.
    """

    cells: Tensor
    needs_value: Tensor
    limits: Tensor
    filling: Filling
    own_loss: Tensor
    slopes: Tensor
    wild_loss: Tensor

    def find(self, values: Tensor) -> Tensor:
        low, high = self._limits
        is_wild = compared(lt, values, low) | compared(gt, values, high)
        return is_wild | (compared(ne, values, values) & self.needs_value)

    @cached_property
    def _limits(self) -> tuple[Tensor, ...]:
        return self.limits.unbind()

    def alone(self, lost: Tensor) -> Tensor:
        """The loss if no cell would have stood in for another."""
        # onnxruntime mixes up rows in the product of a transposed matrix with a vector.
        return (lost.double() * self.own_loss).sum(1)

    def loss(self, lost: Tensor) -> Tensor:
        return self.alone(lost) + self.filling.variance_left(self.slopes, lost.double())

    def least_loss(self, values: Tensor, lost: Tensor) -> Tensor:
        return ((lost & ~values.isnan()).double() * self.wild_loss).amax(1)


@storable("ignorance")
@dataclass(frozen=True, eq=False)
class Ignorance:
    """`signal` is a variance for each target, or for classes the nats that the inputs tell.

    `ends` (`[2, inputs]`) bound the encoded numbers, and `end_loss` is the loss one unit past each.
    Distances up to `usual_distance` cost nothing. `shares` are the classes' own.
    """

    signal: Tensor
    lost_cells: LostCells | None
    ends: Tensor
    end_loss: Tensor
    usual_distance: float
    shares: Tensor | None
    # With this many nats lost, a conformal threshold from usual rows says too little about a set.
    guess_from: float = 0.08
    # Beyond one column's range, class probabilities move toward the shares by at most this loss.
    # They would otherwise call a row safer for lying past the riskiest that training saw.
    max_end_loss: float = 0.5

    def within_range(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows drawn in to the ends, and the loss for having been beyond them."""
        low, high, low_loss, high_loss = self._for_all_inputs(x.shape[1], x.dtype)
        inside = x.clamp(low, high)
        beyond = x - inside
        loss = beyond.abs().nansum(1)
        if needed_for_any(is_beyond := loss > 0):
            rows = rows_where(is_beyond)
            own = beyond[rows].nan_to_num(0.0).double()
            loss = loss.double()
            loss[rows] = (own * own * high_loss.where(own > 0, low_loss)).sum(1)
        return inside, loss.double()

    def _for_all_inputs(self, width: int, dtype: torch.dtype) -> list[Tensor]:
        """The ends and their losses. Codes, which come last, have none."""
        if dtype not in self._padded:
            gap = (0, width - self.ends.shape[1])
            parts = zip(
                [*self.ends, *self.end_loss.view(2, -1)], (-math.inf, math.inf, 0, 0), strict=True
            )
            self._padded[dtype] = [
                functional.pad(own, gap, value=fill).to(dtype) for own, fill in parts
            ]
        return self._padded[dtype]

    @cached_property
    def _padded(self) -> dict[torch.dtype, list[Tensor]]:
        return {}

    def distance_loss(self, distance: Tensor) -> Tensor:
        """It rises from the edge of the usual distances toward the whole signal."""
        excess = (distance / self.usual_distance - 1).clamp(min=0).square()
        return excess / (1 + excess)

    def added_to(self, predictive: Predictive, loss: Tensor, end_loss: Tensor) -> Predictive:
        """`end_loss` is the part of the `loss` that comes from lying beyond the range."""
        if not needed_for_any(loss > 0):
            return predictive
        if isinstance(predictive, RegressionPredictive):
            added = without_lone_axis(loss[:, None] * self.signal)
            wider = predictive.with_epistemic_variance(added)
            return replace(wider, guessed_share=added / (predictive.mixture.variance() + added))
        assert isinstance(predictive, ClassPredictive)
        assert self.shares is not None
        # A small loss mostly leaves the model's own doubt about the filled cells' effect.
        lost = loss.clamp(max=1)
        moved = (loss - (end_loss - self.max_end_loss).clamp(min=0)).clamp(max=1)
        weight = (moved * (1 + 3 * moved) / 4)[:, None]
        rows, logits = rows_where(loss > 0), predictive.logits.clone()
        own, weight = logits[:, rows], weight[rows]
        logits[:, rows] = (
            (own.softmax(-1) * (1 - weight) + self.shares * weight).log().where(weight > 0, own)
        )
        guessed = lost * self.signal
        return replace(
            predictive,
            logits=logits,
            unexplained=guessed + (0 if predictive.unexplained is None else predictive.unexplained),
            is_guess=guessed >= self.guess_from,
            guessed=guessed,
        )
