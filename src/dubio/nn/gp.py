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

_POINT_UNIT = 4  # In gaps between inducing points: larger lets them move faster, and less finely.
_START_VARIANCE = 2.0  # Of the kernel: wide enough for logits, yet not saturating them.
_START_LOG_NOISE = -2  # Low, so that the search first tries to explain the targets as signal.
_SCALE_LOG_STD = -2  # The outputs for the noise's scale start nearly certain, lest it swing.
_HYPERPRIOR_PRECISION = 0.3  # Higher holds the kernel nearer its start, and underfits more.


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
        self.register_buffer("centre", torch.zeros(n_in, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(n_in, dtype=torch.float64))
        self.register_buffer("level", torch.zeros(n_out, dtype=torch.float64))
        self.register_buffer("gain", torch.ones(n_out, dtype=torch.float64))
        self.register_buffer("started", torch.tensor(False))
        self._checked = False

    def forward(self, x: Tensor) -> Latent:
        n_in = len(self.centre)
        if x.ndim != 2 or x.shape[1] != n_in:
            raise ValueError(f"the layer takes rows of {n_in} inputs; got {list(x.shape)}")
        if self.training and not self._checked:
            self.start(x, None)
        rows, points = x.double(), self.inducing_points
        prior_root = sparse.whitener(self.kernel, points, self.jitter)
        whitened = solve_lower(prior_root, self.kernel(points, rows))
        # The variance is the inducing values' own, and the residual that they do not determine.
        root = self.factor.double().mT @ whitened
        residual = (self.kernel.diagonal(rows) - whitened.square().sum(0)).clamp(min=0)
        mean = self.level + self.gain * (self.offset + (self.mean.double() @ whitened).T)
        std = self.gain * (residual + root.square().sum(1) + 1e-20).sqrt().T

        def sample_joint(n: int) -> Tensor:
            covariance = self.kernel(rows, rows) - whitened.T @ whitened + root.mT @ root
            return (mean + self.gain * gaussian_draws(covariance, n).mT).to(x)

        return Latent(mean.to(x), std.to(x), sample_joint=sample_joint)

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

    @torch.no_grad()
    def start(self, x: Tensor, y: Tensor | None) -> Tensor | None:
        """Fit the layer roughly to its first rows, once. Returns the noise left in each target.

        `y` (`[N, D]`) is given if the first D outputs are the targets' means.
        """
        self._checked = True
        if self.started:
            return None
        x = x.double()
        self.started.fill_(True)
        self.centre.copy_(x.mean(0))
        self.spread.copy_(spread_of(x) / len(self.points) ** (1 / x.shape[1]) * _POINT_UNIT)
        self.kernel.adapt(spread_of(x), _START_VARIANCE)
        if y is not None:
            return self._regress(x, y.double())
        self._place_points(x)
        return None

    def _place_points(self, x: Tensor) -> Tensor:
        points = sparse.inducing_points(x, len(self.points))
        self.points.copy_((points - self.centre) / self.spread)
        return points

    def start_scales(self, raw: Tensor, noise: Tensor) -> None:
        self.level[len(noise) :] = raw
        self.gain[len(noise) :] = noise.clamp(min=1)

    def _regress(self, x: Tensor, y: Tensor) -> Tensor:
        """The kernel by the collapsed bound (Titsias 2009), and the optimal inducing values."""
        n_targets = y.shape[1]
        std = y.std(0, correction=0)
        self.level[:n_targets] = y.mean(0)
        self.gain[:n_targets] = std.where(std > 0, 1)
        y = (y - self.level[:n_targets]) / self.gain[:n_targets]
        even = torch.ones_like(y[:, 0])
        prior = Prior(x, y[:, 0], self.kernel, "zero")
        prior.scale.fill_(1)
        prior.log_noise.fill_(_START_LOG_NOISE)
        count = len(self.points)
        sparse.fit_prior(prior, x, y[:, 0], even, count, prior_precision=_HYPERPRIOR_PRECISION)
        self.kernel.load_state_dict(prior.kernel.state_dict())
        points = self._place_points(x)
        self.log_std[n_targets:] = _SCALE_LOG_STD
        for target, values in enumerate(y.T):
            _, mean, covariance, _ = sparse.whitened_posterior(prior, points, x, values, even)
            factor = torch.linalg.cholesky(covariance)
            self.mean[target] = mean
            self.log_std[target] = factor.diagonal().log()
            self.lower[target] = (factor / factor.diagonal()).tril(-1)
        return prior.noise_variance.sqrt() * self.gain[:n_targets]
