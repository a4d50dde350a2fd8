"""Conformal scores: the least confidence at which a model's interval or set covers an outcome."""

import math
from typing import Literal

import torch
from torch import Tensor

from dubio._base.chunks import needed_for_any
from dubio.predictive import ClassPredictive, RegressionPredictive
from dubio.predictive.base import Values
from dubio.predictive.families import normal_cdf

Side = Literal["both", "lower", "upper"]
SIDES = ("both", "lower", "upper")
# Scores are probits of the predictive CDF. Past this one they grow linearly with the outcome, so
# that a badly overconfident model still gets finite scores and its intervals can be repaired.
MAX_PROBIT = 4.0


def number_scores(predictive: RegressionPredictive[Values], outcomes: Tensor) -> Tensor:
    """`[N, ..., 2]`: how far down the lower bound must go to cover each, and the upper one up."""
    low, high = predictive.target_map.to(outcomes.device).preimage(outcomes)
    return torch.stack([-probit_of(predictive, high), probit_of(predictive, low)], -1)


def bounds_at(
    predictive: RegressionPredictive[Values],
    scores: Tensor,
    side: Side,
    max_probit: float,
    *,
    rough: bool = False,
) -> Tensor:
    """The intervals, `[N, ..., 2]`, that cover the outcomes up to these scores."""
    down, up = -scores, scores
    if side == "upper":
        down = torch.full_like(scores, -math.inf)
    elif side == "lower":
        up = torch.full_like(scores, math.inf)
    return value_at(predictive, torch.stack([down, up]), max_probit, rough=rough).movedim(0, -1)


def by_side(scores: Tensor) -> Tensor:
    """With a last axis for the `SIDES`."""
    return torch.cat([scores.amax(-1, keepdim=True).clamp(min=0), scores], -1)


def class_scores(predictive: ClassPredictive[Values]) -> Tensor:
    """-log p (Sadinle et al. 2019), but zero for the likeliest class, which is in every set."""
    probs = predictive.as_tensors().probs.movedim(predictive.class_axis, -1)
    return (-probs.log()).scatter(-1, probs.argmax(-1, keepdim=True), 0.0)


def likelier(probs: Tensor) -> Tensor:
    """For each class, the probability of those that are likelier."""
    ordered, order = probs.sort(-1, descending=True)
    return torch.zeros_like(ordered).scatter(-1, order, ordered.cumsum(-1) - ordered)


def _tail_slope(predictive: RegressionPredictive[Values]) -> Tensor:
    return predictive.mixture.variance().sqrt()


def probit_of(predictive: RegressionPredictive[Values], z: Tensor) -> Tensor:
    """Of the CDF at the latent values `z`."""
    cdf = predictive.latent_cdf(z)
    probit: Tensor = torch.special.ndtri(cdf)
    for limit in z.new_tensor([-MAX_PROBIT, MAX_PROBIT]):
        beyond = (cdf - normal_cdf(limit)) * limit > 0
        rows = beyond[..., None].flatten(1).any(1)
        if not rows.any():
            continue
        far = predictive[rows]
        extended = limit + (z[rows] - far.latent_quantiles(limit[None])[0]) / _tail_slope(far)
        probit[rows] = extended.where(beyond[rows], probit[rows])
    return probit


def value_at(
    predictive: RegressionPredictive[Values],
    probits: Tensor,
    max_probit: float,
    *,
    rough: bool = False,
) -> Tensor:
    """The inverse of `probit_of`, in the target's units, for probits `[Q, N, ...]`."""
    inner = probits.clamp(-max_probit, max_probit)
    z = predictive.latent_quantiles(inner, rough=rough)
    if needed_for_any(probits != inner):
        z = z + (probits - inner) * _tail_slope(predictive)
    return predictive.target_map.to(z.device)(z)
