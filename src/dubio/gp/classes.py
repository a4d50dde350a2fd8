"""GP classification: Laplace's method, expectation propagation and elliptical slice sampling.

Each of C latent functions has labels `signs` of +1 or -1, `[C, n]`, and a zero prior mean. The
approximations replace each label by a Gaussian site (Rasmussen and Williams 2006, chapter 3).
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dubio._base import lazy_scipy as scipy
from dubio._base.linalg import cholesky, eye_like, log_diagonal, solve_lower, solve_transposed
from dubio.gp.posterior import site_factor

_MAX_SWEEPS = 100
_DAMPING = 0.75  # The share of each EP update that is taken. More is quicker, but can oscillate.
# Changes of the posterior at which iteration stops. Less costs more factorisations.
_NEWTON_TOLERANCE = 1e-7
_EP_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Sites:
    """Site precisions, the weights K^-1 mean, the log evidence, and its gradient in K."""

    precisions: Tensor
    weights: Tensor
    log_evidence: float
    gradient: Tensor


def log_link(z: Tensor, link: str) -> Tensor:
    return logsigmoid(z) if link == "logit" else torch.special.log_ndtr(z)


def laplace(covariance: Tensor, signs: Tensor, link: str, last: Sites | None = None) -> Sites:
    """A Gaussian at the mode, by Newton's method from where the `last` call ended."""

    def objective(weights: Tensor) -> Tensor:
        f = weights @ covariance
        return log_link(signs * f, link).sum(1) - (weights * f).sum(1) / 2

    weights = torch.zeros_like(signs)
    if last is not None and last.weights.shape == signs.shape:
        weights = last.weights.where((objective(last.weights) > objective(weights))[:, None], 0)
    for _ in range(_MAX_SWEEPS):
        f = weights @ covariance
        slope, precisions, third = _derivatives(f, signs, link)
        factor = site_factor(covariance, precisions)
        step = _weights(covariance, factor, precisions, precisions * f + slope) - weights
        if (step @ covariance).abs().max() < _NEWTON_TOLERANCE:
            break
        before = objective(weights)
        for _ in range(30):
            worse = objective(weights + step) < before - 1e-9
            if not worse.any():
                break
            step = torch.where(worse[:, None], step / 2, step)
        weights = weights + step
    roots = precisions.sqrt()
    inverse = torch.cholesky_inverse(factor)
    variances = _variances(covariance, roots, inverse)
    inverse = inverse.mul_(roots[..., None]).mul_(roots[:, None])
    # The mode moves with K, which changes the determinant through the third derivative.
    moved = variances * third / 2
    moved = moved - (inverse @ (moved @ covariance)[..., None])[..., 0]
    outer = (weights / 4 + moved / 2).T @ weights
    value = objective(weights).sum() - log_diagonal(factor)
    return Sites(precisions, weights, float(value), outer + outer.T - inverse.sum(0) / 2)


def propagate(covariance: Tensor, signs: Tensor, link: str, last: Sites | None = None) -> Sites:
    """Expectation propagation (Minka 2001), updating all sites at once with damping."""
    precisions = torch.full_like(signs, 0.1)
    shifts = signs * 0.2
    if last is not None and last.weights.shape == signs.shape:
        precisions = last.precisions
        shifts = last.weights + last.precisions * (last.weights @ covariance)
    for sweep in range(_MAX_SWEEPS):
        factor = site_factor(covariance, precisions)
        roots = precisions.sqrt()
        inverse = torch.cholesky_inverse(factor)
        weights = _weights(covariance, factor, precisions, shifts)
        means, variances = weights @ covariance, _variances(covariance, roots, inverse)
        cavity_variances = variances / inverse.diagonal(0, 1, 2)
        cavity_means = means - cavity_variances * weights
        log_mass, slope, curvature = _tilted(cavity_means, cavity_variances, signs, link)
        kept = (1 - curvature * cavity_variances).clamp(min=1e-12)
        new_precisions = (curvature / kept).clamp(min=1e-12)
        new_shifts = (slope + curvature * cavity_means) / kept
        change = (new_precisions - precisions) * variances, (new_shifts - shifts) * variances.sqrt()
        if max(part.abs().max() for part in change) < _EP_TOLERANCE or sweep == _MAX_SWEEPS - 1:
            break
        precisions = precisions.lerp(new_precisions, _DAMPING)
        shifts = shifts.lerp(new_shifts, _DAMPING)
    sites = log_mass + (cavity_variances / variances).log() / 2 - cavity_means * weights / 2
    value = sites.sum() - log_diagonal(factor)
    inverse = inverse.mul_(roots[..., None]).mul_(roots[:, None])
    return Sites(precisions, weights, float(value), (weights.T @ weights - inverse.sum(0)) / 2)


def slice_sample(
    covariance: Tensor, signs: Tensor, link: str, sites: Sites, chains: int, sweeps: int
) -> Tensor:
    """The last state of each chain, `[chains, C, n]`, by elliptical slices (Murray et al. 2010).

    The ellipses come from the Gaussian approximation and not from the prior, so steps are long.
    The target is still the exact posterior.
    """
    scaled = sites.precisions.sqrt()[..., None] * covariance
    explained = solve_lower(site_factor(covariance, sites.precisions), scaled)
    factor = cholesky(covariance - explained.mT @ explained)
    mean = sites.weights @ covariance

    def draw() -> Tensor:
        return (factor @ torch.randn(*signs.shape, chains).to(mean)).movedim(-1, 0)

    def excess(offset: Tensor) -> Tensor:
        """The log of the exact posterior over the approximation."""
        site = offset * (sites.weights - sites.precisions * offset / 2)
        return (log_link(signs * (mean + offset), link) - site).sum(-1, keepdim=True)

    offset = draw()
    for _ in range(sweeps):
        start, other = offset, draw()
        level = excess(offset)
        level = level + torch.rand_like(level).log()
        angle = high = torch.rand_like(level) * math.tau
        low = high - math.tau
        searching = torch.ones_like(level, dtype=torch.bool)
        while searching.any():
            proposal = start * angle.cos() + other * angle.sin()
            accepted = searching & (excess(proposal) >= level)
            offset = proposal.where(accepted, offset)
            searching &= ~accepted
            low, high = angle.where(angle < 0, low), angle.where(angle >= 0, high)
            angle = low.lerp(high, torch.rand_like(low))
    return mean + offset


def _weights(covariance: Tensor, factor: Tensor, precisions: Tensor, shifts: Tensor) -> Tensor:
    """K^-1 times the posterior mean, where `shifts` are the sites' precisions times their means."""
    roots = precisions.sqrt()
    half = solve_lower(factor, (roots * (shifts @ covariance))[..., None])
    return shifts - roots * solve_transposed(factor, half)[..., 0]


def _variances(covariance: Tensor, roots: Tensor, inverse: Tensor) -> Tensor:
    """The diagonal of (K^-1 + W)^-1, which is K W^1/2 B^-1 W^-1/2."""
    return ((inverse * covariance) @ roots[..., None])[..., 0].div(roots).clamp(min=1e-300)


def _derivatives(f: Tensor, signs: Tensor, link: str) -> tuple[Tensor, Tensor, Tensor]:
    """The log-likelihood's first derivative, minus its second, and its third."""
    z = signs * f
    if link == "logit":
        slope = torch.sigmoid(-z)
        curvature = slope * torch.sigmoid(z)
        third = curvature * (1 - 2 * slope)
    else:
        slope = _hazard(z)
        curvature = slope * (slope + z)
        third = curvature * (2 * slope + z) - slope
    return signs * slope, curvature.clamp(min=1e-12), signs * third


def _hazard(z: Tensor) -> Tensor:
    return (z.square() / -2 - math.log(math.tau) / 2 - torch.special.log_ndtr(z)).exp()


def _tilted(mean: Tensor, variance: Tensor, signs: Tensor, link: str) -> tuple[Tensor, ...]:
    """The log of the likelihood's mean under a Gaussian, its slope, and its curvature."""
    scales, log_shares = (part.to(mean)[:, None, None] for part in _as_probits(link))
    spread = (scales.square() + variance).sqrt()
    z = signs * mean / spread
    parts = log_shares + torch.special.log_ndtr(z)
    ratio = parts.softmax(0) * _hazard(z) / spread
    slope = ratio.sum(0)
    return parts.logsumexp(0), signs * slope, slope.square() + (ratio * z / spread).sum(0)


@cache
def _as_probits(link: str) -> tuple[Tensor, Tensor]:
    """The link as a mixture of Phi(z / scale), for which the integrals are closed."""
    if link == "probit":
        return torch.ones(1), torch.zeros(1)
    scales = torch.linspace(0.6, 6, 19, dtype=torch.float64)
    z = torch.linspace(-20, 0, 200, dtype=torch.float64)[:, None]
    basis = torch.special.log_ndtr(z / scales).exp() / z.sigmoid().sqrt()
    target = z[:, 0].sigmoid().sqrt()
    shares = torch.tensor(scipy.optimize.nnls(basis.numpy(), target.numpy(), maxiter=9999)[0])
    return scales[shares > 0], (shares[shares > 0] / shares.sum()).log()


def sampled_weights(covariance: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and precisions that condition on the latent values `draws` as nearly exact."""
    jitter = 1e-8 * covariance.diagonal().mean()
    factor = cholesky(covariance + jitter * eye_like(covariance))
    weights = torch.cholesky_solve(draws.flatten(0, 1).T, factor).T.reshape(draws.shape)
    return weights, (1 / jitter).expand(1, len(covariance)).clone()
