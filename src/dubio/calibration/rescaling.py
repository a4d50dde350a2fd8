"""One-number repairs of a model's confidence, fitted to rows that it never trained on."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dubio.predictive import ClassPredictive, RegressionPredictive

_GOLDEN = (math.sqrt(5) - 1) / 2
_MAX_ROWS = 8000


def fit_temperature(predictive: ClassPredictive, positions: Tensor, weights: Tensor) -> float:
    """What to divide the logits by. It stays finite even if every row is right, or none is."""
    rows = _thinned(len(predictive))
    logits, weights = predictive.logits[:, rows].double(), weights[rows] / weights[rows].sum()
    # n rows cannot show an error rate much under 1 / n (Platt 1999).
    doubt = 1 / (len(weights) + 2)

    def loss(temperature: Tensor) -> Tensor:
        log_probs = (logits / temperature).log_softmax(-1).logsumexp(0)
        observed = log_probs.gather(-1, positions[rows, ..., None])[..., 0]
        smoothed = torch.lerp(observed, log_probs.mean(-1), doubt)
        return -weights.to(smoothed) @ smoothed.reshape(len(weights), -1).mean(1)

    return float(_minimise(loss, logits.new_zeros(()), reach=20))


def fit_noise(predictive: RegressionPredictive, spans: Tensor, weights: Tensor) -> Tensor:
    """What to multiply each target's noise by, so that noise and ignorance explain the errors.

    `spans` (`[N, ..., 2]`) hold the outcomes on the latent scale, as `TargetMap.preimage` does.
    """
    rows = _thinned(len(predictive))
    predictive, (low, high) = predictive[rows], spans[rows].double().unbind(-1)

    def loss(noise: Tensor) -> Tensor:
        log_probs = with_noise(predictive, noise).mixture.log_prob(low, high).logsumexp(0)
        return -torch.tensordot(weights[rows].to(log_probs), log_probs, 1)

    return _minimise(loss, low.new_zeros(low.shape[1:]), reach=8)


def with_noise(predictive: RegressionPredictive, noise: Tensor) -> RegressionPredictive:
    """The aleatoric spread times `noise`, and the epistemic spread as it was."""
    share = predictive.epistemic_share
    if share is not None:
        growth = share + (1 - share) * noise.square()
        noise, share = growth.sqrt(), share / growth
    return replace(
        predictive, mixture=predictive.mixture.adjusted(noise=noise), epistemic_share=share
    )


def _thinned(n_rows: int) -> slice:
    return slice(None, None, math.ceil(n_rows / _MAX_ROWS))


def _minimise(loss: Callable[[Tensor], Tensor], like: Tensor, reach: float) -> Tensor:
    """Golden-section search from 1 / reach to reach, for each element of `like` at once."""
    far, near = like - math.log(reach), like + math.log(reach)
    best = torch.lerp(far, near, _GOLDEN)
    least = loss(best.exp())
    for _ in range(14):
        probe = far + near - best
        value = loss(probe.exp())
        better = value < least
        far, near = far.where(better, near), best.where(better, probe)
        best, least = probe.where(better, best), value.where(better, least)
    return best.exp()
