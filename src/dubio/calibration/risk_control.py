"""Sets and intervals for rows with many outcomes: pixels, tokens or labels.

A row's outcomes are not independent, so the row is the unit. Its loss is the share of its outcomes
that are missed. If n held-out rows' losses at a threshold, plus one, are at most (n + 1) times
1 - level, then a new row's expected loss is at most 1 - level (Angelopoulos et al. 2022).
"""

import math
import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import check_choice, check_finite, check_level, listed
from dubio.calibration.scores import MAX_PROBIT, SIDES, Side, bounds_at, by_side, number_scores
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values
from dubio.predictive.labels import LabelPredictive
from dubio.storage import storable

# With this many rows, the largest score so far leaves at most 2% of a new row's outcomes out.
_MANY_ROWS = 49
_ROUNDING = 1e-9


def has_many_outcomes(predictive: Predictive[Values]) -> bool:
    return predictive.is_map or isinstance(predictive, LabelPredictive)


@storable("risk_control")
@dataclass(frozen=True, eq=False)
class RiskControl:
    """Histograms of held-out scores, in order of `kinds` and then of `scores`.

    Each kind gets a threshold: a class, a label of a map, all labels of a plain row, or one side of
    a target. A row spreads a mass of one over its outcomes of each kind. Scores are rounded up to
    eight bits, so the size does not grow with the rows.
    """

    kinds: Tensor
    scores: Tensor
    masses: Tensor
    max_probit: float = MAX_PROBIT
    many_rows: int = _MANY_ROWS

    @classmethod
    def empty(cls) -> Self:
        return cls(torch.zeros(0, dtype=torch.long), torch.zeros(0), torch.zeros(0).double())

    def with_rows(self, predictive: Predictive[Values], y: TensorLike) -> Self:
        rows, kinds, scores = (part.cpu() for part in _outcome_scores(predictive, y))
        owners = kinds * len(predictive) + rows
        return self.with_scores(kinds, scores, 1 / owners.bincount().double()[owners])

    def with_scores(self, kinds: Tensor, scores: Tensor, masses: Tensor) -> Self:
        keys = torch.cat([_keys(self.kinds, self.scores), _keys(kinds, scores)])
        distinct, bins = keys.unique(return_inverse=True)
        totals = bins.bincount(torch.cat([self.masses, masses])).double()
        return type(self)(*_kinds_and_scores(distinct), totals)

    def label_set(self, predictive: Predictive[Values], level: float) -> Tensor:
        """Booleans in the shape of `probs`. A position's set may be empty."""
        if not isinstance(predictive, ClassPredictive):
            raise TypeError("this model predicts numbers: use predict_interval, not predict_set")
        scores, axis = _class_scores(predictive)
        n_kinds = scores.shape[-1] if predictive.is_map else 1
        limits = self._thresholds(torch.arange(n_kinds), level, are_classes=predictive.is_map)
        return (scores.float() <= limits.to(scores.device)).movedim(-1, axis)

    def interval(self, predictive: Predictive[Values], level: float, side: Side = "both") -> Tensor:
        """In the shape of the outcomes, with a last axis for the two ends."""
        check_choice("side", side, SIDES)
        if not isinstance(predictive, RegressionPredictive):
            raise TypeError("this model predicts classes: use predict_set, not predict_interval")
        targets = _targets_of(predictive)
        kinds = targets.flatten() * len(SIDES) + SIDES.index(side)
        needed = self._thresholds(kinds, level, are_classes=False).view(targets.shape)
        needed = needed.to(predictive.mixture.log_weights).expand(predictive.shape)
        return bounds_at(predictive, needed, side, self.max_probit)

    def _thresholds(self, kinds: Tensor, level: float, *, are_classes: bool) -> Tensor:
        check_level(level)
        first = torch.searchsorted(self.kinds, kinds)
        stop = torch.searchsorted(self.kinds, kinds, right=True)
        before = torch.cat([self.masses.new_zeros(1), self.masses.cumsum(0)])
        n_rows = (before[stop] - before[first]).round()
        needed = level * (n_rows + 1) - _ROUNDING
        found = torch.searchsorted(before[1:], before[first] + needed).minimum(stop - 1)
        limits = torch.cat([self.scores, self.scores.new_zeros(1)])[found]
        are_few = needed > n_rows
        if are_few.any():
            self._warn_of_few(
                n_rows[are_few], level, kinds[are_few].tolist() if are_classes else []
            )
        return limits.masked_fill(are_few & (n_rows < self.many_rows), math.inf)

    def _warn_of_few(self, n_rows: Tensor, level: float, classes: list[int]) -> None:
        fewest = int(n_rows.min())
        whose = f" with each class, but for class {listed(classes)}" if classes else ", but"
        effect = (
            "nothing can be ruled out there"
            if fewest < self.many_rows
            else f"only a level of {fewest / (fewest + 1):.3f} is guaranteed"
        )
        warnings.warn(
            f"a level of {level} needs {math.ceil(level / (1 - level) - _ROUNDING)} calibration "
            f"inputs{whose} there were as few as {fewest}, so {effect}; calibrate on more",
            stacklevel=2,
        )


def _outcome_scores(predictive: Predictive[Values], y: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the kind and the score of each outcome that counts."""
    if isinstance(predictive, ClassPredictive):
        every, axis = _class_scores(predictive)
        outcomes = predictive.positions(y).to(every.device)
        if isinstance(predictive, LabelPredictive):
            counted = outcomes.movedim(axis, -1) == 1
            kinds = torch.arange(every.shape[-1], device=every.device) * predictive.is_map
            scores = every
        else:
            counted, kinds = outcomes >= 0, outcomes
            scores = every.gather(-1, outcomes.clamp(min=0)[..., None])[..., 0]
    else:
        assert isinstance(predictive, RegressionPredictive)
        outcomes, counted = predictive.filled(y)
        check_finite("y", outcomes)
        scores = by_side(number_scores(predictive, outcomes))
        kinds = _targets_of(predictive)[..., None] * len(SIDES) + torch.arange(len(SIDES))
        counted = counted[..., None].expand_as(scores)
    kinds = kinds.to(scores.device).expand_as(scores)
    return counted.nonzero()[:, 0], kinds[counted], scores[counted]


def _class_scores(predictive: ClassPredictive[Values]) -> tuple[Tensor, int]:
    """-log p with the classes or labels last, and the axis that they came from."""
    if predictive.n_opinions > 1:
        predictive = predictive.merged()
    logits = predictive.logits[0]
    if isinstance(predictive, LabelPredictive):
        axis = predictive.label_axis
        return -logits.log_softmax(-1)[..., 1].movedim(axis, -1), axis
    # Along the network's own axis, this needs no copy.
    axis = predictive.class_axis
    return -logits.movedim(-1, axis).log_softmax(axis).movedim(axis, -1), axis


def _targets_of(predictive: RegressionPredictive[Values]) -> Tensor:
    """Each outcome's target, in a shape that broadcasts to the outcomes."""
    axes = enumerate(predictive.shape)
    shape = [1 if axis in (0, *predictive.map_axes) else size for axis, size in axes]
    return torch.arange(math.prod(shape)).view(shape)


def _keys(kinds: Tensor, scores: Tensor) -> Tensor:
    """Whole numbers that sort by kind and then by score, which is rounded up to a bfloat16."""
    bits = scores.float().contiguous().view(torch.int32).long()
    ordered = bits.where(bits >= 0, -(bits & 0x7FFFFFFF))
    return (kinds << 16) + ((ordered + 0xFFFF) >> 16) + 0x8000


def _kinds_and_scores(keys: Tensor) -> tuple[Tensor, Tensor]:
    ordered = (keys & 0xFFFF) - 0x8000
    sizes = (ordered.abs() << 16).int().view(torch.float32)
    return keys >> 16, sizes * ordered.sign()
