"""A GP conditioned on data, as a network. Exact, sparse and approximate inference all end here."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_matrix
from dubio._base.linalg import cholesky, eye_like, gaussian_draws, solve_lower
from dubio.gp.prior import Prior
from dubio.predictive.latent import Latent

MAX_EXACT_ROWS = 10_000  # Memory grows with the square of the rows, and time with the cube.
_CHUNK = 512  # Rows predicted at once. More hide Python's overhead, and take more memory.


class Posterior(nn.Module):
    """For each of C latent functions, with k the covariances to `points`:

        mean = prior mean + weights . k        variance = prior variance - |R k|^2

    `weights` is `[S, C, n]`. R is given as `root`, `[C, n, n]`, or follows from the `precisions`,
    `[C, n]`, of one Gaussian observation at each point.
    """

    points: Tensor
    weights: Tensor
    precisions: Tensor
    root: Tensor
    sized_by_data = True

    def __init__(
        self,
        prior: Prior,
        points: Tensor,
        weights: Tensor,
        precisions: Tensor | None = None,
        root: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.prior = prior
        self.register_buffer("points", points.contiguous())
        self.register_buffer("weights", weights.contiguous())
        for name, values in {"precisions": precisions, "root": root}.items():
            kept = points.new_empty(0) if values is None else values.contiguous()
            self.register_buffer(name, kept)
        # In an object of its own, so that the replica on which a prediction runs fills it too.
        self._cache = SimpleNamespace(factor=factor)

    def forward(self, x: Tensor) -> Latent:
        x = self.as_rows(x)
        kernel = self.prior.kernel
        cross = self._cross(x)
        mean = (self.prior.mean(x) + self.weights @ cross).mT
        explained = self.explained(cross)
        variance = kernel.diagonal(x) - explained.square().sum(1)
        # The root of zero would have an infinite gradient.
        variance = variance.clamp(min=torch.finfo(variance.dtype).tiny)

        def sample_joint(n: int) -> Tensor:
            draws = gaussian_draws(kernel(x, x) - explained.mT @ explained, n)
            return mean[torch.randint(len(mean), (n,))] + draws.mT

        return Latent(mean, variance.sqrt().T.expand_as(mean), sample_joint=sample_joint)

    def at(self, x: Tensor) -> Latent:
        """The same, a few rows at a time, and so without joint draws."""
        return Latent.cat([self(rows) for rows in x.split(_CHUNK)])

    def covariance(self, x: Tensor) -> Tensor:
        """`[C, N, N]`, between the latent values at these rows."""
        x = self.as_rows(x)
        explained = self.explained(self._cross(x))
        prior = self.prior.kernel(x, x)
        # A row's computed distance from itself need not be zero, and a rough kernel shows it.
        prior = prior.diagonal_scatter(self.prior.kernel.diagonal(x))
        covariance = prior - explained.mT @ explained
        return (covariance + covariance.mT) / 2

    def as_rows(self, x: TensorLike) -> Tensor:
        """`[N, d]`, with the points' dtype and device."""
        rows = as_matrix(x).to(self.points)
        if rows.shape[1] != self.points.shape[1]:
            raise ValueError(
                f"the GP has {self.points.shape[1]} inputs; got {rows.shape[1]}. "
                "Pass [N, inputs], or x[None] for one row"
            )
        return rows

    def _cross(self, x: Tensor) -> Tensor:
        return self.prior.kernel(self.points, x) if len(x) else x.new_empty(len(self.points), 0)

    def explained(self, cross: Tensor) -> Tensor:
        """R k, `[C, n, N]`, from the covariances `cross` between the points and some rows."""
        if self.root.numel():
            return self.root @ cross
        return solve_lower(self.factor(), self.precisions.sqrt()[..., None] * cross)

    def factor(self) -> Tensor:
        """Built on first use, so that a file holds n numbers for it and not n^2."""
        factor: Tensor | None = self._cache.factor
        if factor is None or factor.device != self.points.device:
            with torch.inference_mode(False):  # A later call may need gradients through it.
                factor = site_factor(self.prior.covariance(self.points), self.precisions)
            self._cache.factor = factor
        return factor


def site_factor(covariance: Tensor, precisions: Tensor) -> Tensor:
    """The factor of I + W^1/2 K W^1/2, whose eigenvalues are all at least one."""
    roots = precisions.sqrt()
    scaled = (roots[..., None] * covariance).mul_(roots[..., None, :])
    return cholesky(scaled.add_(eye_like(covariance)))


def check_exact_size(n_rows: int, n_functions: int = 1) -> None:
    if n_functions * n_rows**2 > MAX_EXACT_ROWS**2:
        gigabytes = 8 * (1 + 4 * n_functions) * n_rows**2 / 1e9
        limit = int(MAX_EXACT_ROWS / n_functions**0.5)
        raise ValueError(
            f"an exact GP on {n_rows:,} rows needs about {gigabytes:,.0f} GB of memory, and the "
            f"limit is {limit:,} rows; use a sparse one, such as method='gp' or the "
            "VariationalGaussianProcess layer"
        )
