"""Sparse regression through inducing points (Titsias 2009). Time is linear in the rows."""

import math

import torch
from torch import Tensor

from dubio._base.linalg import cholesky, eye_like, log_diagonal, solve_lower, solve_transposed
from dubio._base.neighbours import nearest
from dubio.gp.posterior import Posterior
from dubio.gp.prior import Prior
from dubio.gp.search import search, spread_of
from dubio.kernels import Kernel

JITTER = 1e-7  # Of the prior variance. More bears closer points, but acts as noise.
# Caps on the work of the search and of clustering. Larger ones are slower and a little closer.
_SEARCH_ROWS = 4000
_SEARCH_POINTS = 400
_CLUSTERED_ROWS = 20_000
_SEARCH_TOLERANCE = 0.5  # In nats. A sample's bound does not repay a finer search.
_CHUNK = 2048  # Rows in one pass. More hide Python's overhead, and take more memory.


def inducing_points(x: Tensor, count: int, lengthscale: Tensor | None = None) -> Tensor:
    """`count` points that cover `x`: rows far from each other, moved by a few steps of k-means."""
    centre = x.mean(0)
    unit = spread_of(x) if lengthscale is None else lengthscale
    rows = ((x - centre) / unit)[torch.randperm(len(x))[:_CLUSTERED_ROWS]]
    candidates = rows[: 4 * count]
    squares = torch.cdist(candidates, candidates).square()
    chosen = [0]
    gaps = squares[0]
    for _ in range(count - 1):
        chosen.append(int(gaps.argmax()))
        gaps = gaps.minimum(squares[chosen[-1]])
    points = candidates[chosen]
    for _ in range(4):
        owner = nearest(rows, points, 1)[1][:, 0]
        sizes = owner.bincount(minlength=count)[:, None]
        means = torch.zeros_like(points).index_add_(0, owner, rows) / sizes
        # Points that own no row are copies of others, and are scattered.
        points = means.where(sizes > 0, points + 0.1 * torch.randn_like(points))
    return points * unit + centre


def whitener(kernel: Kernel, points: Tensor, jitter: float = JITTER) -> Tensor:
    """The factor L of the points' covariance. Under the prior, L^-1 u is standard normal."""
    covariance = kernel(points, points)
    return cholesky(covariance + jitter * covariance.diagonal().mean() * eye_like(covariance))


def fit_prior(
    prior: Prior,
    x: Tensor,
    y: Tensor,
    noise_factors: Tensor,
    count: int,
    prior_precision: float = 0.0,
    deadline: float = math.inf,
) -> None:
    """Hyperparameters that suit about `count` inducing points, from a sample of the rows."""
    some = torch.randperm(len(x))[:_SEARCH_ROWS]
    x, y, noise_factors = x[some], y[some], noise_factors[some]
    points = inducing_points(x, min(count, _SEARCH_POINTS))

    def bound(rows: Tensor) -> float:
        value = _collapse(prior, points, x[rows], y[rows], noise_factors[rows])[3]
        value.backward()
        return float(value.detach())

    search(prior, bound, x, float(prior.scale), prior_precision, deadline, _SEARCH_TOLERANCE)


def whitened_posterior(
    prior: Prior, points: Tensor, x: Tensor, y: Tensor, noise_factors: Tensor
) -> tuple[Tensor, Tensor, Tensor, float]:
    """L; the best mean and covariance of L^-1 u; and the bound on the log evidence."""
    with torch.no_grad():
        factor, inner, projected, value = _collapse(prior, points, x, y, noise_factors)
    mean = solve_transposed(inner, projected)[:, 0]
    return factor, mean, torch.cholesky_inverse(inner), float(value)


def condition(
    prior: Prior, points: Tensor, x: Tensor, y: Tensor, noise_factors: Tensor
) -> tuple[Posterior, float]:
    factor, mean, covariance, value = whitened_posterior(prior, points, x, y, noise_factors)
    return from_whitened(prior, points, factor, mean[None], covariance[None]), value


def from_whitened(
    prior: Prior, points: Tensor, factor: Tensor, means: Tensor, covariances: Tensor
) -> Posterior:
    """`means` is `[C, m]` and `covariances` is `[C, m, m]`."""
    inverse = solve_lower(factor, eye_like(factor))
    values, vectors = torch.linalg.eigh(eye_like(factor) - covariances)
    root = (vectors * values.clamp(min=0).sqrt()[:, None]).mT @ inverse
    return Posterior(prior, points, (means @ inverse)[None], root=root)


def _collapse(
    prior: Prior, points: Tensor, x: Tensor, y: Tensor, noise_factors: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    factor = whitener(prior.kernel, points)
    roots = (prior.noise_variance * noise_factors).rsqrt()
    residuals = (y - prior.mean(x)) * roots
    gram = torch.zeros_like(factor)
    moment = torch.zeros_like(factor[:, :1])
    for rows, root, residual in zip(*(t.split(_CHUNK) for t in (x, roots, residuals)), strict=True):
        features = solve_lower(factor, prior.kernel(rows, points).mT) * root
        gram = gram.addmm(features, features.mT)
        moment = moment + features @ residual[:, None]
    inner = cholesky(gram + eye_like(gram))
    projected = solve_lower(inner, moment)
    missed = prior.kernel.diagonal(x) @ roots.square() - gram.trace()
    misfit = residuals @ residuals - projected.square().sum() + len(x) * math.log(math.tau)
    return factor, inner, projected, roots.log().sum() - log_diagonal(inner) - (misfit + missed) / 2
