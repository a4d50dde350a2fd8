"""Conformal intervals and sets: the model's own, widened or narrowed until held-out rows fit.

A held-out row's score is the least confidence at which the model's interval or set would have
covered it. A new row is as likely as any other to have the largest score, so the k-th smallest of n
scores covers it with probability at least k / (n + 1) (Vovk et al. 2005).
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import check_choice, check_finite, check_level
from dubio._base.chunks import needed_for_any, rows_where
from dubio.calibration.online.thresholds import TrackedThresholds
from dubio.calibration.scores import (
    MAX_PROBIT,
    SIDES,
    Side,
    bounds_at,
    by_side,
    class_scores,
    likelier,
    number_scores,
)
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values, leading
from dubio.storage import storable

# The group of each row, for coverage within every group.
Groups = Iterable[Hashable] | None


class Fair(NamedTuple):
    """A class's own threshold if it has enough rows, and otherwise one that small classes share."""

    label: int


# What a threshold is for: a side, a class, or None for every class.
Kind = str | int | Fair | None

# A bound that equals a held-out outcome has to cover it, whatever the rounding.
_MARGIN = 3e-5


@storable("conformal")
@dataclass(frozen=True, eq=False)
class Conformal:
    """Held-out scores and the weights of their rows.

    Scores are `[n]` for classes. For numbers they are `[n, ..., 2]`: how far down the lower bound
    must go to cover the outcome, and how far up the upper one. Once outcomes have arrived,
    `tracked` thresholds take over.

    By default, a class with `min_class_rows` has a threshold of its own. Smaller classes share one
    if together they have a third of that, and otherwise take that of all rows.
    """

    scores: Tensor
    weights: Tensor
    positions: Tensor | None = None
    groups: list[Hashable] | None = None
    max_probit: float = MAX_PROBIT
    tracked: TrackedThresholds | None = None
    min_class_rows: float = 30
    margin: float = _MARGIN

    @classmethod
    def fit(
        cls,
        predictive: Predictive[Values],
        y: TensorLike,
        weights: Tensor | None = None,
        by: Groups = None,
    ) -> Self:
        if len(predictive) == 0:
            raise ValueError("calibration needs at least one row; got none")
        positions = None
        if isinstance(predictive, ClassPredictive):
            positions = predictive.positions(y).cpu()
            scores = class_scores(predictive).cpu().gather(-1, positions[..., None])[..., 0]
        else:
            assert isinstance(predictive, RegressionPredictive)
            outcomes = predictive.outcomes(y)
            check_finite("y", outcomes)
            scores = number_scores(predictive, outcomes)
        weights = torch.ones(len(scores)) if weights is None else weights
        groups = None if by is None else list(by)
        return cls(scores.cpu(), weights.double().cpu(), positions, groups)

    def unlinked(self) -> Self:
        """In order of score, so that no position says which row, or which label, was whose."""
        order = self.scores.reshape(len(self.scores), -1)[:, 0].argsort(stable=True)
        positions = None if self.positions is None else self.positions[order]
        groups = None if self.groups is None else [self.groups[row] for row in order.tolist()]
        return replace(
            self,
            scores=self.scores[order],
            weights=self.weights[order],
            positions=positions,
            groups=groups,
        )

    def interval(
        self, predictive: Predictive[Values], level: float, side: Side = "both", by: Groups = None
    ) -> Tensor:
        """`[N, ..., 2]`. A one-sided interval's other end is infinite, or the target's bound."""
        check_choice("side", side, SIDES)
        if not isinstance(predictive, RegressionPredictive):
            raise TypeError("this model predicts classes: use predict_set, not predict_interval")
        needed = self._for_rows(predictive, by, level, side).to(predictive.mixture.log_weights)
        needed = (needed + self.margin).expand(predictive.shape)
        if (guessed := predictive.guessed_share) is not None:
            # Where usual rows are all but exact, they ask for no width at all.
            nominal = NormalDist().inv_cdf((1 + level) / 2 if side == "both" else level)
            needed = needed.maximum(nominal * guessed.sqrt()).where(guessed > 0, needed)
        return bounds_at(predictive, needed, side, self.max_probit, rough=self.margin > 1e-5)

    def label_set(
        self,
        predictive: Predictive[Values],
        level: float,
        per_class: bool | None = None,
        by: Groups = None,
    ) -> Tensor:
        """`[N, K]` booleans. The likeliest class is always in."""
        if not isinstance(predictive, ClassPredictive):
            raise TypeError("this model predicts numbers: use predict_interval, not predict_set")
        scores = class_scores(predictive)
        kinds: Iterable[Kind] = [None]
        if per_class or per_class is None:
            kinds = (label if per_class else Fair(label) for label in range(scores.shape[-1]))
        limits = torch.stack([self._for_rows(predictive, by, level, kind) for kind in kinds], -1)
        chosen = scores <= limits.to(scores) + self.margin
        if predictive.is_guess is not None and needed_for_any(predictive.is_guess):
            rows = rows_where(predictive.is_guess)
            is_likely = likelier(predictive.as_tensors().probs[rows]) < level
            chosen[rows] = chosen[rows] | (predictive.is_guess[rows, None] & is_likely)
        return chosen.movedim(-1, predictive.class_axis)

    def _for_rows(
        self, predictive: Predictive[Values], by: Groups, level: float, kind: Kind
    ) -> Tensor:
        check_level(level)
        if by is None:
            return self._threshold(level, kind, None)
        if self.groups is None:
            raise ValueError("coverage by group needs calibrate(X, y, by=...) first")
        thresholds = [self._threshold(level, kind, group) for group in by]
        return torch.stack(thresholds) if thresholds else self._threshold(level, kind, None)

    @cached_property
    def _thresholds(self) -> dict[Hashable, Tensor]:
        return {}

    def _threshold(self, level: float, kind: Kind, group: Hashable) -> Tensor:
        if (level, kind, group) not in self._thresholds:
            if isinstance(kind, Fair):
                found = self._fair_threshold(level, kind.label, group)
            elif self.tracked is None:
                found = conformal_quantile(*self._scores_of(kind, group), level)
            else:
                found = self._tracked_threshold(self.tracked.at(level), level, kind, group)
            self._thresholds[level, kind, group] = found
        return self._thresholds[level, kind, group]

    def _fair_threshold(self, level: float, label: int, group: Hashable) -> Tensor:
        assert self.positions is not None
        rows = slice(None) if group is None else self._rows_by_group.get(group, [])
        positions = self.positions[rows]
        sizes = positions.bincount(minlength=label + 1)
        n_tracked = 0 if self.tracked is None else float(self.tracked.n_seen[label + 1])
        is_large = sizes[label] + n_tracked >= self.min_class_rows
        if is_large and self.tracked is not None:
            return self._threshold(level, label, group)
        of_all = self._threshold(level, None, group)
        is_alike = positions == label if is_large else sizes[positions] < self.min_class_rows
        if is_alike.all() or is_alike.sum() < self.min_class_rows / 3:
            return of_all
        scores = self.scores[rows][is_alike]
        found = conformal_quantile(scores, self.weights[rows][is_alike], level)
        # At a level beyond these rows, the class would otherwise be in every set.
        return found if found < math.inf else scores.max().maximum(of_all)

    def _tracked_threshold(
        self, every: Tensor, level: float, kind: str | int | None, group: Hashable
    ) -> Tensor:
        """`every` has each target's sides, or all classes and then each."""
        if isinstance(kind, str):
            found = every.view(*self.scores.shape[1:-1], len(SIDES))[..., SIDES.index(kind)]
        else:
            found = every[0 if kind is None else kind + 1]
        if group is not None:  # A group keeps its distance from all rows.
            levels = found.new_tensor([level])
            found = found + self.finite_quantiles(kind, group, levels)[0]
            found = found - self.finite_quantiles(kind, None, levels)[0]
        return found if kind in SIDES[1:] else found.clamp(min=0)

    def _scores_of(self, kind: Kind, group: Hashable) -> tuple[Tensor, Tensor]:
        """And their weights."""
        rows = slice(None) if group is None else self._rows_by_group.get(group, [])
        scores, weights = self.scores[rows], self.weights[rows]
        if isinstance(kind, str):
            return by_side(scores)[..., SIDES.index(kind)], weights
        if kind is None:
            return scores, weights
        assert self.positions is not None
        return scores, weights * (self.positions[rows] == kind)

    def finite_quantiles(self, kind: Kind, group: Hashable, levels: Tensor) -> Tensor:
        """`[levels, ...]`. Where the scores are too few, the model's own confidence goes on."""
        scores, weights = self._scores_of(kind, group)
        found = conformal_quantile(scores, weights, levels)
        if not isinstance(kind, str):
            nominal = -(1 - levels).log()
        else:
            nominal = leading(
                torch.special.ndtri((1 + levels) / 2 if kind == "both" else levels), found
            )
        largest = found.nan_to_num(posinf=-math.inf).amax(0)
        return found.where(found < math.inf, nominal.maximum(largest)).clamp(min=-self.max_probit)

    @cached_property
    def _rows_by_group(self) -> dict[Hashable, list[int]]:
        rows: dict[Hashable, list[int]] = {}
        for row, group in enumerate(self.groups or []):
            rows.setdefault(group, []).append(row)
        return rows


@dataclass(frozen=True, eq=False, kw_only=True)
class WithForecasts(Conformal):
    """Rows that are later than training have their own thresholds."""

    of_forecasts: Conformal

    @classmethod
    def of(cls, usual: Conformal, of_forecasts: Conformal) -> Self:
        own = {field.name: getattr(usual, field.name) for field in fields(usual)}
        return cls(**own, of_forecasts=of_forecasts)

    def _for_rows(
        self, predictive: Predictive[Values], by: Groups, level: float, kind: Kind
    ) -> Tensor:
        by = None if by is None else list(by)
        usual = super()._for_rows(predictive, by, level, kind)
        if predictive.is_forecast is None:
            return usual
        is_forecast = predictive.is_forecast.reshape(-1, *[1] * (self.scores.ndim - 2))
        return self.of_forecasts._for_rows(predictive, by, level, kind).where(is_forecast, usual)


def conformal_quantile(scores: Tensor, weights: Tensor, level: Tensor | float) -> Tensor:
    """With equal weights, the score of rank ceil((n + 1) level); infinite past n.

    Several levels give a leading axis.
    """
    ordered, order = scores.sort(0)
    total = weights.sum()
    new_row = weights.square().sum() / total if total else 1
    # Without the allowance, 10 * 0.9 = 9.000000000000002 would ask for rank 10.
    needed = torch.as_tensor(level, dtype=torch.float64) * (total + new_row) * (1 - 1e-12)
    reached = weights[order].cumsum(0)
    ranks = torch.stack([(reached < own).sum(0) for own in needed.reshape(-1)])
    padded = torch.cat([ordered, ordered.new_full((1, *ordered.shape[1:]), math.inf)])
    return padded.gather(0, ranks).reshape((*needed.shape, *ordered.shape[1:]))
