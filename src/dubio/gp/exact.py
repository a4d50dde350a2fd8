"""Exact regression (Rasmussen and Williams 2006, chapters 2 and 5)."""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dubio._base.linalg import cholesky, log_diagonal, solve_lower, solve_transposed
from dubio.gp.posterior import Posterior
from dubio.gp.prior import Prior

_ROUNDING_MARGIN = 10  # More is steadier on noiseless rows, and follows them less closely.


def condition(prior: Prior, x: Tensor, y: Tensor, noise_factors: Tensor) -> tuple[Posterior, float]:
    """The posterior and the log evidence. Each row's noise variance is multiplied by its factor."""
    with torch.no_grad():
        noise = prior.noise_variance * noise_factors
        _, weights, value = _solve(prior.covariance(x), noise, y - prior.mean(x))
    return Posterior(prior, x, weights[None, None], 1 / noise[None]), value


def extend(posterior: Posterior, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Posterior, float]:
    """The posterior given more rows with these noise variances, and their log predictive density.

    The factor gains a block of rows, so m rows join n in O(n^2 m + m^3).
    """
    prior, old_factor = posterior.prior, posterior.factor()[0]
    explained = posterior.explained(prior.kernel(posterior.points, x))[0]
    covariance = prior.covariance(x) - explained.T @ explained
    noise = noise.maximum(_rounding_error(covariance, prior.kernel.diagonal(x), len(old_factor)))
    corner, weights, value = _solve(covariance, noise, y - posterior(x).mean.flatten())
    # The old rows give up what the new ones now explain.
    ceded = solve_transposed(old_factor, explained @ weights[:, None])[:, 0]
    old_weights = posterior.weights[0, 0] - posterior.precisions[0].sqrt() * ceded
    new_rows = torch.cat([explained.T, corner], 1) * noise.rsqrt()[:, None]
    factor = torch.cat([pad(old_factor, (0, len(x))), new_rows])
    extended = Posterior(
        copy.deepcopy(prior),
        torch.cat([posterior.points, x]),
        torch.cat([old_weights, weights])[None, None],
        torch.cat([posterior.precisions, 1 / noise[None]], 1),
        factor=factor[None],
    )
    return extended, value


def _rounding_error(covariance: Tensor, prior_variances: Tensor, n_old: int) -> Tensor:
    """A bound on it in each posterior variance. Less noise would let near copies amplify it."""
    expected = (n_old + len(covariance)) * torch.finfo(covariance.dtype).eps * prior_variances
    seen = -torch.linalg.eigvalsh(covariance)[0]
    return _ROUNDING_MARGIN * expected.maximum(seen)


def evidence(prior: Prior, x: Tensor, y: Tensor, noise_factors: Tensor) -> float:
    """The log evidence. Its gradient in K is (a a^T - K^-1) / 2, so no factorisation is traced."""
    noise = prior.noise_variance * noise_factors
    residuals = y - prior.mean(x)
    with torch.no_grad():
        factor, weights, value = _solve(prior.covariance(x), noise, residuals)
        gradient = torch.cholesky_inverse(factor).mT.addr_(weights, weights, beta=-0.5, alpha=0.5)
    prior.backward(x, gradient)
    rest = gradient.diagonal() @ noise - weights @ residuals
    if rest.requires_grad:
        rest.backward()
    return value


def held_out(posterior: Posterior, y: Tensor, parts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's posterior mean and variance given every part but its own, without refitting."""
    noise = 1 / posterior.precisions[0]
    inverse = torch.cholesky_inverse(posterior.factor()[0] * noise.sqrt()[:, None])
    mean, variance = torch.empty_like(y), torch.empty_like(y)
    for part in parts.unique():
        rows = (parts == part).nonzero()[:, 0]
        covariance = torch.cholesky_inverse(cholesky(inverse[rows[:, None], rows]))
        mean[rows] = y[rows] - covariance @ posterior.weights[0, 0, rows]
        variance[rows] = covariance.diagonal() - noise[rows]
    return mean, variance.clamp(min=0)


def _solve(covariance: Tensor, noise: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor, float]:
    covariance.diagonal().add_(noise)
    factor = cholesky(covariance.mT)  # LAPACK's column order, which saves a transposing copy
    half = solve_lower(factor, residuals[:, None])
    value = -half.square().sum() / 2 - log_diagonal(factor) - len(noise) * math.log(math.tau) / 2
    return factor, solve_transposed(factor, half)[:, 0], float(value)
