"""Class probabilities from a Gaussian belief about a trained network's logits.

Averaging the softmax over that belief goes wrong when the training rows can be separated. They
then have next to no curvature, so the Gaussian is as wide as the prior, and puts most of its mass
on weights that would get those very rows wrong. The more classes, the more of them win by chance.

The probabilities therefore come from a closed form, MacKay's (1992) moderated outputs, which keeps
the network's class. The Gaussian says how the opinions spread about those probabilities.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dubio._base.distributed import summed
from dubio.predictive.latent import Latent

# sigmoid(z) is close to Phi(z sqrt(pi / 8)), whose mean under a Gaussian is closed.
LOGIT_SLOPE = math.pi / 8
# The share by which moderation may raise the loss. More softens rows sooner as they grow unusual.
_TOLERANCE = 0.005
# The same for maps, whose many doubtful pixels along each edge would otherwise all be softened.
_MAP_TOLERANCE = 0.0002
_LOG_FLOOR = -30  # Smaller probabilities would underflow when they are multiplied.
_CANDIDATES = [0.0, *(2 ** (step / 2) for step in range(-10, 41))]


def margin_variance(latent: Latent) -> Tensor:
    """The variance of the gap between two classes' logits, over the likely pairs, `[1, N, 1]`."""
    if latent.mean.shape[-1] == 1:
        return latent.variance
    logits = latent.mean[0].T.contiguous()
    # The floor keeps the pairs' weights from vanishing where one class is certain.
    probs = (logits - logits.amax(0)).clamp(min=-20).softmax(0)
    pairs = (probs[1:] * probs[:-1].cumsum(0)).sum(0)
    return ((probs * _lead_variance(latent, probs)).sum(0) / pairs)[None, :, None]


def mutual_information(latent: Latent, log_probs: Tensor) -> Tensor:
    """Between the class and the logits, `[N]`, from the mean opinion's `log_probs`, `[K, N]`.

    For a narrow belief it is half the mean of `_lead_variance`, and for a wide one the entropy.
    Each class's term bends from the one limit to the other, as a Gaussian's probit does.
    """
    probs = log_probs.exp()
    surprise = (-log_probs).clamp(min=1e-30)
    if latent.mean.shape[-1] == 1:
        variance = probs.flip(0).square() * latent.variance[0].T
    else:
        variance = _lead_variance(latent, probs)
    root = (1 + (variance / surprise).clamp(max=1e30)).sqrt()
    return (probs * variance.minimum(1e30 * surprise) / (root * (root + 1))).sum(0)


def _lead_variance(latent: Latent, probs: Tensor) -> Tensor:
    """Of each logit less their mean under `probs`. Both are `[K, N]`, which is quick for few K."""
    std, mixing = latent.std[0].T, latent.mixing
    if mixing is not None and mixing.ndim > 2:
        roots = mixing.reshape(-1, *mixing.shape[-2:]).permute(1, 2, 0) * std
        return (roots - (probs[:, None] * roots).sum(0)).square().sum(1)
    mixing = torch.eye(len(std)).to(std) if mixing is None else mixing
    # What moves all logits alike is often by far the widest, and would drown the rest in rounding.
    mixing = mixing - mixing.mean(0)
    variance, mean = std.square(), mixing.T @ probs
    found = mixing.square() @ variance - 2 * mixing @ (variance * mean)
    found = (found + (variance * mean.square()).sum(0)).clamp(min=0)
    # A class that is nearly certain is nearly the mean. This bound replaces its rounding error.
    return found.minimum(4 * (1 - probs).square() * found.amax(0))


def softening(variance: Tensor, absorbed: float) -> Tensor:
    """What divides a row's logits. The network's own confidence allows for `absorbed` already."""
    return ((1 + variance) / (1 + absorbed)).clamp(min=1).sqrt()


def least_absorbed(losses_at: Callable[[float], Tensor], of_maps: bool) -> float:
    """The least absorbed variance at which some rows' summed loss is about as low as it gets."""
    losses = summed(torch.stack([losses_at(absorbed) for absorbed in _CANDIDATES]))
    harmless = losses <= losses.min() * (1 + (_MAP_TOLERANCE if of_maps else _TOLERANCE))
    return _CANDIDATES[int(harmless.nonzero()[0])]


def with_mean(logits: Tensor, log_probs: Tensor, sweeps: int) -> Tensor:
    """Opinions `[S, N, K]`, moved a little so that they average exactly to `log_probs`, `[N, K]`.

    Sinkhorn's scaling comes close, and the rounding of Altschuler et al. (2017) closes the gap.
    """
    # As `[N, K, S]`, since sums over a short last axis are slow.
    logits = (
        logits.permute(1, 2, 0).to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    )
    log_probs = log_probs[..., None].to(logits)
    wanted = log_probs.clamp(min=_LOG_FLOOR).exp()
    opinions = (logits - logits.amax(1, True)).clamp_(min=_LOG_FLOOR).exp_()
    scales = torch.ones_like(wanted)
    for _ in range(sweeps):
        totals = (opinions * scales).sum(1, True)
        scales = wanted / (opinions / totals).sum(2, True)
        scales /= scales.amax(1, True)
    opinions *= scales
    opinions /= opinions.sum(1, True)
    means = opinions.mean(2, True)
    opinions *= (wanted / means).clamp(max=1)
    spare = (1 - opinions.sum(1, True)).clamp(min=1e-12)
    opinions.addcmul_(spare / spare.mean(2, True), (wanted - means).clamp(min=0))
    return opinions.div_(wanted).clamp_(min=1e-30).log_().add_(log_probs).permute(2, 0, 1)
