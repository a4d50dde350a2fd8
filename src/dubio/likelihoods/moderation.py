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
_LOG_FLOOR = -30  # Smaller probabilities would underflow when they are multiplied.
_CANDIDATES = [0.0, *(2 ** (step / 2) for step in range(-10, 41))]


def margin_variance(latent: Latent) -> Tensor:
    """The variance of the gap between two classes' logits, over the likely pairs, `[1, N, 1]`."""
    variance = latent.variance
    if variance.shape[-1] == 1:
        return variance
    # The floor keeps the pairs' weights from vanishing where one class is certain.
    probs = (latent.mean - latent.mean.amax(-1, True)).clamp(min=-20).softmax(-1)
    own = (probs * variance).sum(-1, True)
    spread = (own - latent.variance_of(probs)[..., None]).clamp(min=0)
    return 2 * spread / (1 - probs.square().sum(-1, True))


def softening(variance: Tensor, absorbed: float) -> Tensor:
    """What divides a row's logits. The network's own confidence allows for `absorbed` already."""
    return ((1 + variance) / (1 + absorbed)).clamp(min=1).sqrt()


def least_absorbed(losses_at: Callable[[float], Tensor]) -> float:
    """The least absorbed variance at which some rows' summed loss is about as low as it gets."""
    losses = summed(torch.stack([losses_at(absorbed) for absorbed in _CANDIDATES]))
    harmless = losses <= losses.min() * (1 + _TOLERANCE)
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
