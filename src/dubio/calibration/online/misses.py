"""Counting the outcomes that fell outside their intervals or sets, at every tracked level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio.calibration.conformal import Conformal, Kind
from dubio.calibration.online.thresholds import TrackedThresholds, tracked_levels
from dubio.calibration.scores import SIDES, by_side, likelier
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive

_FLOOR = -0.3  # A threshold of zero already gives the smallest set or two-sided interval.


def tracking(conformal: Conformal, n_classes: int | None) -> Conformal:
    """With tracked thresholds, which start where its scores put them."""
    if conformal.tracked is not None:
        return conformal
    kinds: Sequence[Kind] = SIDES if n_classes is None else [None, *range(n_classes)]
    levels = tracked_levels()
    start = torch.stack([conformal.finite_quantiles(kind, None, levels) for kind in kinds], -1)
    floors = [-2 * conformal.max_probit if kind in SIDES[1:] else _FLOOR for kind in kinds]
    each = start.new_tensor(floors).expand(start.shape[1:]).flatten()
    start = start.flatten(1)
    return replace(conformal, tracked=TrackedThresholds(levels, start, start, each, each * 0))


@dataclass(frozen=True, eq=False)
class Misses:
    """Of `counts` (`[kinds]`) rows, those `missed` (`[levels, kinds]`)."""

    missed: Tensor
    counts: Tensor

    @classmethod
    def of(cls, conformal: Conformal, predictive: Predictive, y: TensorLike) -> Self:
        tracked, margin = conformal.tracked, conformal.margin
        assert tracked is not None
        new = Conformal.fit(predictive, y)
        if isinstance(predictive, ClassPredictive):
            assert new.positions is not None
            return cls._of_sets(tracked, predictive, new.scores - margin, new.positions)
        assert isinstance(predictive, RegressionPredictive)
        return cls._of_intervals(tracked, predictive, new.scores - margin)

    @classmethod
    def _of_sets(
        cls,
        tracked: TrackedThresholds,
        predictive: ClassPredictive,
        scores: Tensor,
        positions: Tensor,
    ) -> Self:
        """Each row counts for all classes, and for its own."""
        kinds = torch.stack([torch.zeros_like(positions), positions + 1], 1)
        missed = scores[:, None] > tracked.in_use[:, kinds].clamp(min=0)
        if predictive.is_guess is not None:
            is_likely = (
                likelier(predictive.as_tensors().probs).gather(1, positions[:, None])
                < tracked.levels[:, None, None]
            )
            missed &= ~(predictive.is_guess[:, None] & is_likely)
        sums = torch.zeros_like(tracked.in_use)
        sums.index_add_(1, kinds.flatten(), missed.flatten(1).double())
        return cls(sums, kinds.flatten().bincount(minlength=sums.shape[1]).double())

    @classmethod
    def _of_intervals(
        cls, tracked: TrackedThresholds, predictive: RegressionPredictive, scores: Tensor
    ) -> Self:
        """Limits are `[levels, N, targets, sides]`."""
        scores = by_side(scores).reshape(len(scores), -1, len(SIDES))
        limits = tracked.in_use[:, None].unflatten(-1, (-1, len(SIDES)))
        limits = limits.maximum(scores.new_tensor([0, -math.inf, -math.inf]))
        if predictive.guessed_share is not None:
            guessed, levels = predictive.guessed_share.reshape(len(scores), -1, 1), tracked.levels
            nominal = torch.special.ndtri(torch.stack([(1 + levels) / 2, levels, levels], 1))
            limits = limits.maximum(nominal[:, None, None] * guessed.sqrt()).where(
                guessed > 0, limits
            )
        sums = (scores > limits).sum(1).flatten(1).double()
        return cls(sums, torch.full_like(sums[0], len(scores)))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.missed + other.missed, self.counts + other.counts)
