"""Exact regression (Rasmussen and Williams 2006, chapters 2 and 5)."""

import math

import torch
from torch import Tensor

from dubio._base.linalg import cholesky, log_diagonal, solve_lower, solve_transposed
from dubio.gp.posterior import Posterior
from dubio.gp.prior import Prior


def condition(prior: Prior, x: Tensor, y: Tensor, noise_factors: Tensor) -> tuple[Posterior, float]:
    """The posterior and the log evidence. Each row's noise variance is multiplied by its factor."""
    with torch.no_grad():
        noise = prior.noise_variance * noise_factors
        _, weights, value = _solve(prior.covariance(x), noise, y - prior.mean(x))
    return Posterior(prior, x, weights[None, None], 1 / noise[None]), value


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
