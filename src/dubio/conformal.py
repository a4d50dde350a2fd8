"""Conformal intervals and sets: the model's own, widened or narrowed until held-out rows fit.

A held-out row's score is the least confidence at which the model's interval or set would have
covered it. A new row is as likely as any other to have the largest score, so the k-th smallest of n
scores covers it with probability at least k / (n + 1).
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from dubio.checks import check_choice, check_finite, check_level
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.families import normal_cdf
from dubio.storage import storable

Side = Literal["both", "lower", "upper"]

# Scores are probits of the predictive CDF. Past this one they grow linearly with the outcome, so
# that a badly overconfident model still gets finite scores and its intervals can be repaired.
_REACH = 4.0
# A bound that equals a held-out outcome has to cover it, whatever the rounding.
_MARGIN = 1e-8


@storable
@dataclass(frozen=True, eq=False)
class Conformal:
    """Held-out scores and the weights of their rows.

    Scores are `[n]` for classes. For numbers they are `[n, ..., 2]`: how far down the lower bound
    must go to cover the outcome, and how far up the upper one.
    """

    scores: Tensor
    weights: Tensor

    @classmethod
    def fit(cls, predictive: Predictive, y: Any, weights: Tensor | None = None) -> Self:
        if len(predictive) == 0:
            raise ValueError("calibration needs at least one row; got none")
        if isinstance(predictive, ClassPredictive):
            scores = _class_scores(predictive).gather(-1, predictive.positions(y)[..., None])[
                ..., 0
            ]
        else:
            assert isinstance(predictive, RegressionPredictive)
            outcomes = predictive.outcomes(y)
            check_finite("y", outcomes)
            low, high = predictive.target_map.to(outcomes.device).preimage(outcomes)
            scores = torch.stack([-_probit(predictive, high), _probit(predictive, low)], -1)
        weights = torch.ones(len(scores)) if weights is None else weights
        return cls(scores.cpu(), weights.double().cpu())

    def interval(self, predictive: Predictive, level: float, side: Side = "both") -> Tensor:
        """`[N, ..., 2]`. A one-sided interval's other end is infinite, or the target's bound."""
        check_choice("side", side, ("both", "lower", "upper"))
        if not isinstance(predictive, RegressionPredictive):
            raise TypeError("this model predicts classes: use predict_set, not predict_interval")
        if side == "both":
            down = up = self._threshold(self.scores.amax(-1), level).clamp(min=0)
        else:
            needed = self._threshold(self.scores[..., int(side == "upper")], level)
            endless = torch.full_like(needed, math.inf)
            down, up = (endless, needed) if side == "upper" else (needed, endless)
        bounds = [_value_at(predictive, -down - _MARGIN), _value_at(predictive, up + _MARGIN)]
        return torch.stack(bounds, -1)

    def label_set(self, predictive: Predictive, level: float) -> Tensor:
        """`[N, K]` booleans. The likeliest class is always in."""
        if not isinstance(predictive, ClassPredictive):
            raise TypeError("this model predicts numbers: use predict_interval, not predict_set")
        scores = _class_scores(predictive)
        inside = scores <= self._threshold(self.scores, level).to(scores)[..., None] + _MARGIN
        return inside.movedim(-1, predictive.class_axis)

    def _threshold(self, scores: Tensor, level: float) -> Tensor:
        """With equal weights, the score of rank ceil((n + 1) level); infinite past n."""
        ordered, order = scores.sort(0)
        total = self.weights.sum()
        new_row = self.weights.square().sum() / total
        # Without the allowance, 10 * 0.9 = 9.000000000000002 would ask for rank 10.
        needed = check_level(level) * (total + new_row) * (1 - 1e-12)
        rank = (self.weights[order].cumsum(0) < needed).sum(0, keepdim=True)
        return torch.cat([ordered, torch.full_like(ordered[:1], math.inf)]).gather(0, rank)[0]


def _class_scores(predictive: ClassPredictive) -> Tensor:
    """-log p, but zero for the likeliest class: it is in every set, so it is always covered."""
    probs: Tensor = predictive.as_tensors().probs.movedim(predictive.class_axis, -1)
    return (-probs.log()).scatter(-1, probs.argmax(-1, keepdim=True), 0.0)


def _tail_slope(predictive: RegressionPredictive) -> Tensor:
    means, variances = predictive.mixture.moments()
    return (variances + (means - means.mean(0)).square()).mean(0).sqrt()


def _probit(predictive: RegressionPredictive, z: Tensor) -> Tensor:
    cdf = predictive.latent_cdf(z)
    probit: Tensor = torch.special.ndtri(cdf)
    for reach in z.new_tensor([-_REACH, _REACH]):
        beyond = (cdf - normal_cdf(reach)) * reach > 0
        rows = beyond[..., None].flatten(1).any(1)
        far = predictive[rows]
        extended = reach + (z[rows] - far.latent_quantile(reach)) / _tail_slope(far)
        probit[rows] = extended.where(beyond[rows], probit[rows])
    return probit


def _value_at(predictive: RegressionPredictive, probit: Tensor) -> Tensor:
    """The inverse of `_probit`, in the target's units."""
    probit = probit.to(predictive.mixture.log_weights)
    inner = probit.clamp(-_REACH, _REACH)
    z = predictive.latent_quantile(inner)
    if (probit != inner).any():
        z = z + (probit - inner) * _tail_slope(predictive)
    return predictive.target_map.to(z.device)(z)
