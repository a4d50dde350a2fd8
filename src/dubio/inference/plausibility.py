"""Degrees of support for each class (Senge et al. 2014), which split the two uncertainties.

With r(h) the likelihood of hypothesis h over the best one's, and h(x) its probability of a class,

    support = sup over h of min(r(h), 2 h(x) - 1)

Past two classes, each class is set against the rest.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dubio._base.arrays import Floats
from dubio._base.linalg import eye_like
from dubio.predictive import ClassPredictive
from dubio.predictive.base import Values, average
from dubio.predictive.mixture import bisect

_MAX_ITERATIONS = 200
_HALVINGS = 48  # Each costs a pass. These leave an error near float64's rounding.
_CELLS_PER_PASS = 1 << 20  # More hide Python's overhead, and fewer stay in cache.


@dataclass(frozen=True, eq=False)
class Plausibility:
    """`support` is `[N, K]`. The two uncertainties and the preferences of a row sum to one."""

    support: Floats
    approximate: bool = False

    @property
    def epistemic(self) -> Floats:
        """The second largest support, `[N]`: how far two classes are both plausible."""
        return np.sort(self.support, 1)[:, -2]

    @property
    def aleatoric(self) -> Floats:
        """One minus the largest support, `[N]`: how far no class is."""
        return 1 - self.support.max(1)

    @property
    def preference(self) -> Floats:
        """`[N, K]`. What the uncertainties leave over goes to the best supported class."""
        return (self.support - self.epistemic[:, None]).clip(min=0)


def support_from_counts(own: Tensor, others: Tensor) -> Tensor:
    """For a class seen `own` times among `own + others` rows."""
    best = (own / (own + others)).nan_to_num(0.5)

    def too_low(chance: Tensor) -> Tensor:
        at = torch.xlogy(own, chance) + torch.xlogy(others, 1 - chance)
        log_ratio = at - torch.xlogy(own, best) - torch.xlogy(others, 1 - best)
        return log_ratio - (2 * chance - 1).log() >= 0

    return 2 * bisect(too_low, best.clamp(min=0.5), torch.ones_like(best), _HALVINGS)[0] - 1


def approximate_plausibility(predictive: ClassPredictive[Values]) -> Plausibility:
    """From any model's opinions, such as a GP's or a Laplace network's.

    The predictive is of N rows and K classes, and the support is `[N, K]`.

    It is an approximation: a Gaussian belief about each class's log-odds stands in for r(h).
    """
    if not isinstance(predictive, ClassPredictive) or predictive.logits.ndim != 3:
        raise TypeError("plausibility needs a predictive with one class for each row")
    logs = predictive.logits.double().log_softmax(-1).clamp(min=-700).cpu()
    rest = [logs.index_fill(-1, k, -torch.inf).logsumexp(-1) for k in torch.arange(logs.shape[-1])]
    odds, weights = logs - torch.stack(rest, -1), predictive.opinion_weights
    mean = average(odds, weights)
    variance = average((odds - mean).square(), weights)
    log_odds = _best_log_odds(mean, variance.clamp(min=1e-24), torch.zeros_like(mean))
    return Plausibility((log_odds / 2).tanh().numpy(), approximate=True)


def most_likely(design: Tensor, signs: Tensor, ridge: float) -> Tensor:
    """The weights of logistic regression, for labels of +1 and -1."""
    likelihood = _Logistic(design, signs, ridge)
    weights = design.new_zeros(1, design.shape[1])
    for _ in range(_MAX_ITERATIONS):
        value, slope, curvature = likelihood.expand(weights)
        step = torch.linalg.solve(curvature, slope)
        if (step * slope).sum() < 1e-14:
            break
        weights = likelihood.climb(weights, step, value, torch.zeros_like(weights))
    return weights[0]


def logistic_support(
    design: Tensor, signs: Tensor, best: Tensor, queries: Tensor, ridge: float
) -> Tensor:
    """The support for +1 at each query, on the profile likelihood. For -1, negate the query."""
    likelihood = _Logistic(design, signs, ridge)
    size = max(_CELLS_PER_PASS // max(len(design), design.shape[1] ** 2), 16)
    return torch.cat([_profile(likelihood, best, rows) for rows in queries.split(size)])


def _profile(likelihood: "_Logistic", best: Tensor, queries: Tensor) -> Tensor:
    """Each round solves the problem under the likelihood's quadratic model, and steps that way."""
    peak = likelihood.value(best[None])
    weights = best[None]
    rows = torch.arange(len(queries))
    support = queries.new_zeros(len(queries))
    for _ in range(_MAX_ITERATIONS):
        value, slope, curvature = likelihood.expand(weights)
        x = queries[rows]
        factor = torch.linalg.cholesky_ex(curvature)[0]
        sides = torch.stack([slope.expand_as(x), x], -1)
        newton, along = torch.cholesky_solve(sides, factor).unbind(-1)
        mean, variance = ((weights + newton) * x).sum(1), (along * x).sum(1)
        height = value - peak + (newton * slope).sum(1) / 2
        log_odds = _best_log_odds(mean, variance, height)
        multiplier = ((log_odds - mean) / variance)[:, None]
        step = newton + multiplier * along
        support[rows] = (log_odds / 2).tanh()
        # Once the step would change the likelihood by almost nothing, the model is exact.
        going = (step * (slope + multiplier * x)).sum(1) > 1e-5
        going &= ((value - peak).exp() + support[rows] > 1e-9) | (len(weights) == 1)
        if not going.any():
            break
        start = weights.expand_as(x)[going]
        before = value.expand(len(x))[going]
        weights = likelihood.climb(start, step[going], before, (multiplier * x)[going])
        rows = rows[going]
    return support


class _Logistic:
    """The log-likelihood of many weight vectors `[R, d]` at once."""

    def __init__(self, design: Tensor, signs: Tensor, ridge: float) -> None:
        self.ridge = ridge
        self.signed = design * signs[:, None]
        self.upper = tuple(torch.triu_indices(design.shape[1], design.shape[1]))
        small = len(design) * len(self.upper[0]) <= 64 * _CELLS_PER_PASS
        self.products = design[:, self.upper[0]] * design[:, self.upper[1]] if small else None

    def value(self, weights: Tensor) -> Tensor:
        return logsigmoid(weights @ self.signed.T).sum(1) - self.ridge * weights.square().sum(1) / 2

    def expand(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The value, the slope, and minus the second derivative."""
        missed = (weights @ -self.signed.T).sigmoid_()
        variances = torch.addcmul(missed, missed, missed, value=-1)
        if self.products is None:
            curvature = torch.stack([(self.signed.T * row) @ self.signed for row in variances])
        else:
            curvature = weights.new_empty(*weights.shape, weights.shape[1])
            curvature[:, *self.upper] = curvature[:, *self.upper[::-1]] = variances @ self.products
        slope = missed @ self.signed - self.ridge * weights
        return self.value(weights), slope, curvature + self.ridge * eye_like(curvature)

    def climb(self, weights: Tensor, step: Tensor, value: Tensor, tilt: Tensor) -> Tensor:
        """Halve each step until it raises the value plus tilt . weights."""
        step = step.clone()
        rows = torch.arange(len(weights))
        for _ in range(60):
            reached = self.value(weights[rows] + step[rows]) + (tilt[rows] * step[rows]).sum(1)
            rows = rows[reached < value[rows]]
            if not len(rows):
                break
            step[rows] /= 2
        return weights + step


def _best_log_odds(mean: Tensor, variance: Tensor, height: Tensor) -> Tensor:
    """Where 2 h(x) - 1 meets log r = height - (log-odds - mean)^2 / (2 variance), past its peak."""

    def too_low(t: Tensor) -> Tensor:
        return height - (t - mean).square() / (2 * variance) - (t / 2).tanh().log() >= 0

    low = mean.clamp(min=0)
    return bisect(too_low, low, low + 40, _HALVINGS)[0]
