"""One-number repairs of a model's confidence, fitted to rows that it never trained on."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dubio.predictive import ClassPredictive, RegressionPredictive
from dubio.predictive.base import log_average

_GOLDEN = (math.sqrt(5) - 1) / 2
_MAX_ROWS = 8000  # More would cost time, and hardly move one number.
_PROBES = 14  # Each costs a pass over the rows, and narrows the search by the golden ratio.
# Wider limits repair worse models, but are searched more coarsely.
_MAX_TEMPERATURE = 20
_MAX_NOISE_FACTOR = 8
_MAX_ERROR = 5  # In standard deviations. Larger errors would decide a slope alone.
_MAX_SHARED_ERROR = 0.75  # It is a noisy estimate, so it may not claim nearly all of the noise.


def fit_temperature(
    predictive: ClassPredictive, positions: Tensor, weights: Tensor, max_rows: int = _MAX_ROWS
) -> float:
    """What to divide the logits by (Guo et al. 2017). It is finite even if every row is right."""
    rows = _thinned(len(predictive), max_rows)
    logits = predictive.logits[:, rows].double()
    weights = weights[rows] / weights[rows].sum()
    # n outcomes cannot show an error rate much under 1 / n (Platt 1999).
    smoothing = 1 / (positions[rows].numel() + 2)

    def loss(temperature: Tensor) -> Tensor:
        log_probs = log_average((logits / temperature).log_softmax(-1), predictive.opinion_weights)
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
        mixture = with_noise(predictive, noise).mixture
        log_probs = mixture.log_average(mixture.log_prob(low, high))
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


def noise_share(predictive: RegressionPredictive, y: Tensor, trained: Tensor) -> Tensor:
    """How much of the held-out error variance is noise, for each target.

    Members that absorb a share h of a row's noise err by (1 - h) times as much on it as members
    that hold it out, whose variance is 1 / (1 - h) of the noise's. The slope of the one error on
    the other is therefore the answer, and what members get wrong independently drops out of it.

    `trained` (`[members, N]`) says which members trained on each row.
    """
    means, variances = (part.cpu() for part in predictive.mixture.moments())
    errors = (means - y.cpu()) / variances.mean(0).sqrt()
    errors = errors.clamp(-_MAX_ERROR, _MAX_ERROR).unflatten(0, (-1, len(trained))).mean(0)
    trained = trained.to(errors)
    inside, outside = (
        torch.einsum("mn,mn...->n...", own / own.sum(0), errors) for own in (trained, 1 - trained)
    )
    return ((inside * outside).sum(0) / outside.square().sum(0)).nan_to_num(1)


def shared_error(predictive: RegressionPredictive, true_noise_share: Tensor) -> Tensor:
    """The share of the claimed noise that is an error common to all opinions, for each target."""
    predictive = predictive.as_tensors()
    claimed = (predictive.aleatoric / predictive.total).mean(0)
    return (1 - true_noise_share.to(claimed.device) / claimed).clamp(0, _MAX_SHARED_ERROR)


def with_shared_error(predictive: RegressionPredictive, share: Tensor) -> RegressionPredictive:
    """The same distribution, with this share of its noise counted as epistemic."""
    share, known = share.expand(predictive.shape), predictive.epistemic_share
    return replace(
        predictive, epistemic_share=share if known is None else share + (1 - share) * known
    )


def _thinned(n_rows: int, max_rows: int = _MAX_ROWS) -> slice:
    return slice(None, None, math.ceil(n_rows / max_rows))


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
