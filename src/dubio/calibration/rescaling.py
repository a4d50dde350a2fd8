"""One-number repairs of a model's confidence, fitted to rows that it never trained on."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dubio.predictive import ClassPredictive, RegressionPredictive

_GOLDEN = (math.sqrt(5) - 1) / 2
_MAX_ROWS = 8000  # More would cost time, and hardly move one number.
_PROBES = 14  # Each costs a pass over the rows, and narrows the search by the golden ratio.
# Wider limits repair worse models, but are searched more coarsely.
_MAX_TEMPERATURE = 20
_MAX_NOISE_FACTOR = 8


def fit_temperature(predictive: ClassPredictive, positions: Tensor, weights: Tensor) -> float:
    """What to divide the logits by (Guo et al. 2017). It is finite even if every row is right."""
    rows = _thinned(len(predictive))
    logits = predictive.logits[:, rows].double()
    weights = weights[rows] / weights[rows].sum()
    # n rows cannot show an error rate much under 1 / n (Platt 1999).
    smoothing = 1 / (len(weights) + 2)

    def loss(temperature: Tensor) -> Tensor:
        log_probs = (logits / temperature).log_softmax(-1).logsumexp(0)
        observed = log_probs.gather(-1, positions[rows, ..., None])[..., 0]
        smoothed = torch.lerp(observed, log_probs.mean(-1), smoothing)
        return -weights.to(smoothed) @ smoothed.reshape(len(weights), -1).mean(1)

    return float(_minimise(loss, logits.new_zeros(()), _MAX_TEMPERATURE))


def fit_noise(predictive: RegressionPredictive, spans: Tensor, weights: Tensor) -> Tensor:
    """What to multiply each target's noise by, so that the total variance explains the errors.

    `spans` (`[N, ..., 2]`) hold the outcomes on the latent scale, as `TargetMap.preimage` does.
    """
    rows = _thinned(len(predictive))
    predictive = predictive[rows]
    low, high = spans[rows].double().unbind(-1)

    def loss(noise: Tensor) -> Tensor:
        log_probs = with_noise(predictive, noise).mixture.log_prob(low, high).logsumexp(0)
        return -torch.tensordot(weights[rows].to(log_probs), log_probs, 1)

    return _minimise(loss, low.new_zeros(low.shape[1:]), _MAX_NOISE_FACTOR)


def with_noise(predictive: RegressionPredictive, noise: Tensor) -> RegressionPredictive:
    """The aleatoric spread times `noise`, and the epistemic spread as it was."""
    share = predictive.epistemic_share
    if share is not None:
        growth = share + (1 - share) * noise.square()
        noise = growth.sqrt()
        share = share / growth
    mixture = predictive.mixture.adjusted(noise=noise)
    return replace(predictive, mixture=mixture, epistemic_share=share)


def _thinned(n_rows: int) -> slice:
    return slice(None, None, math.ceil(n_rows / _MAX_ROWS))


def _minimise(loss: Callable[[Tensor], Tensor], like: Tensor, limit: float) -> Tensor:
    """Golden-section search from 1 / limit to limit, for each element of `like` at once."""
    far, near = like - math.log(limit), like + math.log(limit)
    best = torch.lerp(far, near, _GOLDEN)
    least = loss(best.exp())
    for _ in range(_PROBES):
        probe = far + near - best
        value = loss(probe.exp())
        better = value < least
        far, near = far.where(better, near), best.where(better, probe)
        best, least = probe.where(better, best), value.where(better, least)
    return best.exp()
