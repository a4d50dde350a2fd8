"""Conformal intervals and sets: the model's own, widened or narrowed until held-out rows fit.

A held-out row's score is the least confidence at which the model's interval or set would have
covered it. A new row is as likely as any other to have the largest score, so the k-th smallest of n
scores covers it with probability at least k / (n + 1) (Vovk et al. 2005).
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Literal, Self

import torch
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import check_choice, check_finite, check_level
from dubio._base.chunks import needed_for_any
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values
from dubio.predictive.families import normal_cdf
from dubio.storage import storable

Side = Literal["both", "lower", "upper"]
# The group of each row, for coverage within every group.
Groups = Iterable[Hashable] | None

# Scores are probits of the predictive CDF. Past this one they grow linearly with the outcome, so
# that a badly overconfident model still gets finite scores and its intervals can be repaired.
_MAX_PROBIT = 4.0
# A bound that equals a held-out outcome has to cover it, whatever the rounding.
_MARGIN = 1e-8


@storable("conformal")
@dataclass(frozen=True, eq=False)
class Conformal:
    """Held-out scores and the weights of their rows.

    Scores are `[n]` for classes. For numbers they are `[n, ..., 2]`: how far down the lower bound
    must go to cover the outcome, and how far up the upper one.
    """

    scores: Tensor
    weights: Tensor
    positions: Tensor | None = None
    groups: list[Hashable] | None = None
    max_probit: float = _MAX_PROBIT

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
            scores = _class_scores(predictive).cpu().gather(-1, positions[..., None])[..., 0]
        else:
            assert isinstance(predictive, RegressionPredictive)
            outcomes = predictive.outcomes(y)
            check_finite("y", outcomes)
            low, high = predictive.target_map.to(outcomes.device).preimage(outcomes)
            scores = torch.stack([-_probit(predictive, high), _probit(predictive, low)], -1)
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
        check_choice("side", side, ("both", "lower", "upper"))
        if not isinstance(predictive, RegressionPredictive):
            raise TypeError("this model predicts classes: use predict_set, not predict_interval")
        needed = self._for_rows(by, level, side).to(predictive.mixture.log_weights) + _MARGIN
        needed = needed.expand(predictive.shape)
        if (guessed := predictive.guessed_share) is not None:
            # Where usual rows are all but exact, they ask for no width at all.
            nominal = NormalDist().inv_cdf((1 + level) / 2 if side == "both" else level)
            needed = needed.maximum(nominal * guessed.sqrt()).where(guessed > 0, needed)
        endless = torch.full_like(needed, math.inf)
        down = endless if side == "upper" else needed
        up = endless if side == "lower" else needed
        return _value_at(predictive, torch.stack([-down, up]), self.max_probit).movedim(0, -1)

    def label_set(
        self,
        predictive: Predictive[Values],
        level: float,
        per_class: bool = False,
        by: Groups = None,
    ) -> Tensor:
        """`[N, K]` booleans. The likeliest class is always in."""
        if not isinstance(predictive, ClassPredictive):
            raise TypeError("this model predicts numbers: use predict_interval, not predict_set")
        scores = _class_scores(predictive)
        labels = range(scores.shape[-1]) if per_class else [None]
        limits = torch.stack([self._for_rows(by, level, label) for label in labels], -1)
        chosen = scores <= limits.to(scores) + _MARGIN
        if predictive.is_guess is not None and needed_for_any(predictive.is_guess):
            chosen = chosen | (predictive.is_guess[:, None] & _likeliest(predictive, level))
        return chosen.movedim(-1, predictive.class_axis)

    def _for_rows(self, by: Groups, level: float, kind: str | int | None) -> Tensor:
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

    def _threshold(self, level: float, kind: str | int | None, group: Hashable) -> Tensor:
        """`kind` is a side, a class, or None for every class."""
        if (level, kind, group) not in self._thresholds:
            rows = slice(None) if group is None else self._rows_by_group.get(group, [])
            scores, weights = self.scores[rows], self.weights[rows]
            if kind == "both":
                scores = scores.amax(-1).clamp(min=0)
            elif isinstance(kind, str):
                scores = scores[..., ("lower", "upper").index(kind)]
            elif kind is not None:
                assert self.positions is not None
                weights = weights * (self.positions[rows] == kind)
            self._thresholds[level, kind, group] = conformal_quantile(scores, weights, level)
        return self._thresholds[level, kind, group]

    @cached_property
    def _rows_by_group(self) -> dict[Hashable, list[int]]:
        rows: dict[Hashable, list[int]] = {}
        for row, group in enumerate(self.groups or []):
            rows.setdefault(group, []).append(row)
        return rows


def conformal_quantile(scores: Tensor, weights: Tensor, level: float) -> Tensor:
    """With equal weights, the score of rank ceil((n + 1) level); infinite past n."""
    ordered, order = scores.sort(0)
    total = weights.sum()
    new_row = weights.square().sum() / total if total else 1
    # Without the allowance, 10 * 0.9 = 9.000000000000002 would ask for rank 10.
    rank = (weights[order].cumsum(0) < level * (total + new_row) * (1 - 1e-12)).sum(0, keepdim=True)
    return torch.cat([ordered, ordered.new_full((1, *ordered.shape[1:]), math.inf)]).gather(
        0, rank
    )[0]


def _class_scores(predictive: ClassPredictive[Values]) -> Tensor:
    """-log p (Sadinle et al. 2019), but zero for the likeliest class, which is in every set."""
    probs = predictive.as_tensors().probs.movedim(predictive.class_axis, -1)
    return (-probs.log()).scatter(-1, probs.argmax(-1, keepdim=True), 0.0)


def _likeliest(predictive: ClassPredictive[Values], level: float) -> Tensor:
    """The fewest classes whose probabilities reach the level."""
    ordered, order = predictive.as_tensors().probs.sort(-1, descending=True)
    before = ordered.cumsum(-1) - ordered
    return torch.zeros_like(before).scatter(-1, order, before) < level


def _tail_slope(predictive: RegressionPredictive[Values]) -> Tensor:
    return predictive.mixture.variance().sqrt()


def _probit(predictive: RegressionPredictive[Values], z: Tensor) -> Tensor:
    cdf = predictive.latent_cdf(z)
    probit: Tensor = torch.special.ndtri(cdf)
    for limit in z.new_tensor([-_MAX_PROBIT, _MAX_PROBIT]):
        beyond = (cdf - normal_cdf(limit)) * limit > 0
        rows = beyond[..., None].flatten(1).any(1)
        far = predictive[rows]
        extended = limit + (z[rows] - far.latent_quantiles(limit[None])[0]) / _tail_slope(far)
        probit[rows] = extended.where(beyond[rows], probit[rows])
    return probit


def _value_at(
    predictive: RegressionPredictive[Values], probits: Tensor, max_probit: float
) -> Tensor:
    """The inverse of `_probit`, in the target's units, for probits `[Q, N, ...]`."""
    inner = probits.clamp(-max_probit, max_probit)
    z = predictive.latent_quantiles(inner)
    if needed_for_any(probits != inner):
        z = z + (probits - inner) * _tail_slope(predictive)
    return predictive.target_map.to(z.device)(z)
