"""A sparse Gaussian process as a layer (Hensman et al. 2015)."""

import torch
from torch import Tensor, nn

from dubio._base.linalg import gaussian_draws, solve_lower
from dubio.gp import sparse
from dubio.gp.prior import Prior
from dubio.gp.search import spread_of
from dubio.kernels import RBF, Kernel
from dubio.nn.roles import StartsFromData
from dubio.predictive.latent import Latent


class VariationalGaussianProcess(StartsFromData):
    """`[N, n_in]` to a Gaussian belief about `[N, n_out]` outputs. It ends a network.

    The values at the inducing points are whitened, with a full covariance for each output. The
    first rows that the layer trains on place the points and start the kernel.
    """

    centre: Tensor
    spread: Tensor
    level: Tensor
    gain: Tensor
    started: Tensor
    jitter = sparse.JITTER
    saved_settings = ("jitter",)

    def __init__(
        self, n_in: int, n_out: int = 1, *, inducing: int = 64, kernel: Kernel | None = None
    ) -> None:
        super().__init__()
        self.kernel = RBF() if kernel is None else kernel
        self.kernel.adapt(torch.ones(n_in), 1.0)
        self.points = nn.Parameter(torch.randn(inducing, n_in))
        self.mean = nn.Parameter(torch.zeros(n_out, inducing))
        self.offset = nn.Parameter(torch.zeros(n_out))
        # The factor is (I + lower) diag(exp(log_std)), so steps shrink along with the covariance.
        self.lower = nn.Parameter(torch.zeros(n_out, inducing, inducing))
        self.log_std = nn.Parameter(torch.full((n_out, inducing), -1.0))
        # The data's units live in buffers, so that every parameter is of order one.
        for name, size, value in [
            ("centre", n_in, 0),
            ("spread", n_in, 1),
            ("level", n_out, 0),
            ("gain", n_out, 1),
        ]:
            self.register_buffer(name, torch.full((size,), value, dtype=torch.float64))
        self.register_buffer("started", torch.tensor(False))
        self._checked = False

    def forward(self, x: Tensor) -> Latent:
        if x.ndim != 2 or x.shape[1] != len(self.centre):
            raise ValueError(
                f"the layer takes rows of {len(self.centre)} inputs; got {list(x.shape)}"
            )
        if self.training and not self._checked:
            self.start(x, None)
        rows, points = x.double(), self.inducing_points
        whitened = solve_lower(
            sparse.whitener(self.kernel, points, self.jitter), self.kernel(points, rows)
        )
        doubted = self.factor.double().mT @ whitened
        missed = (self.kernel.diagonal(rows) - whitened.square().sum(0)).clamp(min=0)
        mean = self.level + self.gain * (self.offset + (self.mean.double() @ whitened).T)
        std = self.gain * (missed + doubted.square().sum(1) + 1e-20).sqrt().T

        def jointly(n: int) -> Tensor:
            covariance = self.kernel(rows, rows) - whitened.T @ whitened + doubted.mT @ doubted
            return (mean + self.gain * gaussian_draws(covariance, n).mT).to(x)

        return Latent(mean.to(x), std.to(x), jointly=jointly)

    @property
    def inducing_points(self) -> Tensor:
        return self.centre + self.spread * self.points.double()

    @property
    def factor(self) -> Tensor:
        stds = self.log_std.exp()
        return torch.diag_embed(stds) + self.lower.tril(-1) * stds[:, None]

    def kl(self) -> Tensor:
        squares = self.factor.square().sum() + self.mean.square().sum()
        return (squares - self.mean.numel()) / 2 - self.log_std.sum()

    def start(self, x: Tensor, y: Tensor | None) -> Tensor | None:
        """Fit the layer roughly to its first rows, once. Returns the noise left in each target.

        `y` (`[N, D]`) is given if the first D outputs are the targets' means.
        """
        self._checked = True
        if self.started:
            return None
        with torch.no_grad():
            x, count = x.double(), len(self.points)
            self.started.fill_(True)
            self.centre.copy_(x.mean(0))
            self.spread.copy_(spread_of(x) / count ** (1 / x.shape[1]) * 4)
            self.kernel.adapt(spread_of(x), 2.0)
            noise = None if y is None else self._regress(x, y.double())
            if noise is None:
                self.points.copy_((sparse.inducing_points(x, count) - self.centre) / self.spread)
            return noise

    def start_scales(self, raw: Tensor, noise: Tensor) -> None:
        self.level[len(noise) :] = raw
        self.gain[len(noise) :] = noise.clamp(min=1)

    def _regress(self, x: Tensor, y: Tensor) -> Tensor:
        """Hyperparameters by the collapsed bound, and the inducing values at their optimum."""
        n_targets, std = y.shape[1], y.std(0, correction=0)
        self.level[:n_targets], self.gain[:n_targets] = y.mean(0), std.where(std > 0, 1)
        y, even = (y - self.level[:n_targets]) / self.gain[:n_targets], torch.ones_like(y[:, 0])
        prior = Prior(x, y[:, 0], self.kernel, "zero")
        prior.scale.fill_(1)
        prior.log_noise.fill_(-2)
        sparse.fit_prior(prior, x, y[:, 0], even, len(self.points), prior_precision=0.3)
        self.kernel.load_state_dict(prior.kernel.state_dict())
        points = sparse.inducing_points(x, len(self.points))
        self.points.copy_((points - self.centre) / self.spread)
        self.log_std[n_targets:] = -2
        for target, values in enumerate(y.T):
            _, mean, covariance, _ = sparse.whitened_posterior(prior, points, x, values, even)
            factor = torch.linalg.cholesky(covariance)
            self.mean[target], self.log_std[target] = mean, factor.diagonal().log()
            self.lower[target] = (factor / factor.diagonal()).tril(-1)
        return prior.noise_variance.sqrt() * self.gain[:n_targets]
