"""Distributions over a layer's weights: a matrix `[rows, columns]` whose last row is the bias."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from dubio._base.checks import check_choice
from dubio.nn.context import row_noise
from dubio.nn.distributions import divergence
from dubio.nn.roles import WeightDistribution

Factory = Callable[[int], nn.Module]

_MAX_FULL = 64  # Weights. A full covariance is the most faithful, but its size is their square.
_RANK = 4  # More directions hold more correlations, and each costs one more product.
_MAX_OWN_DRAWS = 1 << 18  # Rows times weights. A draw for each row lowers the gradient's variance.
_HYPERPRIOR_WEIGHTS = 2  # More pull a learned prior's variance toward one.
_SMALL_STD, _LARGE_STD = 0.05, 0.01  # Starting noise: more widens sooner, less fits the mean first.


class WeightPosterior(WeightDistribution, ABC):
    """Its `distribution` is over the flattened matrix."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.shape = start.shape

    @abstractmethod
    def distribution(self) -> Distribution: ...

    def draw(self, count: int) -> Tensor:
        return self.distribution().rsample((count,)).reshape(count, *self.shape)

    def even_draws(self, count: int) -> Tensor:
        return self.draw(count)

    def times(self, x: Tensor) -> Tensor:
        """x @ weights, with weights drawn anew for each row where that is affordable."""
        rows = x.shape[:-1].numel()
        if rows * self.shape.numel() > _MAX_OWN_DRAWS:
            return x @ self.draw(1)[0]
        return (x[..., None] * self.draw(rows).view(*x.shape, -1)).sum(-2)


class Gaussian(WeightPosterior):
    """A mean, and a covariance whose own scales start small, so that training fits first."""

    # Left free, a wide layer's independent noise grows until it drowns the signal (Coker et al.
    # 2022). A limit narrows the family of posteriors, so the loss is still a true bound.
    max_relative_std = 0.1
    max_narrow_weights = 64
    saved_settings = ("max_relative_std", "max_narrow_weights")

    def __init__(self, start: Tensor, std: float, limited: bool = False) -> None:
        super().__init__(start)
        self.limited = limited
        self.mean = nn.Parameter(start.clone())
        # Flat, so that optimizers do not take it for a weight matrix.
        self.log_std = nn.Parameter(torch.full_like(start, math.log(std)).flatten(-2))

    def limits_noise(self) -> bool:
        return self.limited and is_wide(self.shape, self.max_narrow_weights)

    @property
    def stds(self) -> Tensor:
        return self.log_stds.exp().view_as(self.mean)

    @property
    def log_stds(self) -> Tensor:
        if not self.limits_noise():
            return self.log_std
        log_limit = math.log(self.max_relative_std / self.shape[-2] ** 0.5)
        return nn.functional.logsigmoid(self.log_std - log_limit) + log_limit

    @property
    def variances(self) -> Tensor:
        return self.stds.square()

    def half_log_determinant(self) -> Tensor:
        return self.log_stds.sum()

    def spread(self, noise: Tensor) -> Tensor:
        """`[count, noise_size]` standard normal noise, as departures from the mean."""
        return noise.view(-1, *self.shape) * self.stds

    @property
    def noise_size(self) -> int:
        return self.shape.numel()

    def draw(self, count: int) -> Tensor:
        return self.mean + self.spread(row_noise([count, self.noise_size], self.mean))

    def even_draws(self, count: int) -> Tensor:
        """Draws in mirrored pairs. Enough of them match the covariance exactly."""
        half = torch.randn(math.ceil(count / 2), self.noise_size)
        if len(half) >= 2 * self.noise_size:
            half = torch.linalg.qr(half.double())[0] * len(half) ** 0.5 * half[0].sign()
        return self.mean + self.spread(torch.cat([half, -half])[:count].to(self.mean))

    def distribution(self) -> Distribution:
        return distributions.Normal(self.mean.flatten(-2), self.log_stds.exp(), validate_args=False)

    def times(self, x: Tensor) -> Tensor:
        """Local reparameterisation (Kingma et al. 2015): draw the outputs, not the weights."""
        mean, variance = x @ self.mean, x.square() @ self.stds.square() + 1e-16
        return torch.addcmul(mean, variance.sqrt(), row_noise(mean.shape, mean))


class LowRank(Gaussian):
    """Covariance D (I + U U^T) D, with D diagonal."""

    sized_by_data = True  # A file says what the rank is.

    def __init__(self, start: Tensor, std: float) -> None:
        super().__init__(start, std)
        size = start.numel()
        self.directions = nn.Parameter(torch.randn(_RANK, size).to(start) / size**0.5)

    @property
    def _scaled(self) -> Tensor:
        return self.directions.view(-1, *self.shape) * self.stds

    @property
    def variances(self) -> Tensor:
        return super().variances + self._scaled.square().sum(0)

    @property
    def noise_size(self) -> int:
        return sum(self.directions.shape)

    def half_log_determinant(self) -> Tensor:
        inner = self.directions @ self.directions.T
        inner = inner + torch.eye(len(inner)).to(inner)
        return self.log_std.sum() + torch.linalg.cholesky_ex(inner)[0].diagonal().log().sum()

    def spread(self, noise: Tensor) -> Tensor:
        shared, own = noise.split(list(self.directions.shape), 1)
        return super().spread(torch.addmm(own, shared, self.directions))

    def distribution(self) -> Distribution:
        parts = self.mean.flatten(), self._scaled.flatten(1).T, self.stds.flatten().square()
        return distributions.LowRankMultivariateNormal(*parts, validate_args=False)

    def times(self, x: Tensor) -> Tensor:
        along = torch.einsum("...i,rio->...ro", x, self._scaled)
        return super().times(x) + (along * row_noise([*along.shape[:-1], 1], along)).sum(-2)


class Full(Gaussian):
    """Covariance L L^T, where L = D (I + lower)."""

    def __init__(self, start: Tensor, std: float) -> None:
        super().__init__(start, std)
        self.lower = nn.Parameter(start.new_zeros(start.numel(), start.numel()))

    @property
    def factor(self) -> Tensor:
        stds = self.log_std.exp()
        return torch.addcmul(stds.diag(), stds[:, None], self.lower.tril(-1))

    @property
    def variances(self) -> Tensor:
        return self.factor.square().sum(1).view(self.shape)

    def spread(self, noise: Tensor) -> Tensor:
        return (noise @ self.factor.T).view(-1, *self.shape)

    def distribution(self) -> Distribution:
        mean = self.mean.flatten()
        return distributions.MultivariateNormal(mean, scale_tril=self.factor, validate_args=False)

    times = WeightPosterior.times


class Custom(WeightPosterior):
    def __init__(self, start: Tensor, factory: Factory) -> None:
        super().__init__(start)
        self.layers = factory(start.numel())
        made = self.distribution()
        if (made.batch_shape + made.event_shape).numel() != start.numel():
            raise ValueError(f"the posterior must be over {start.numel()} weights; got {made!r}")

    def distribution(self) -> Distribution:
        return self.layers(None)


def is_wide(shape: torch.Size, max_narrow_weights: int) -> bool:
    """Whether the layer is of the hidden kind, with many weights and more than two outputs."""
    return shape[-2:].numel() > max_narrow_weights and shape[-1] > 2


def posterior_from(kind: str | Factory, start: Tensor, limited: bool) -> WeightPosterior:
    if not isinstance(kind, str):
        return Custom(start, kind)
    check_choice("posterior, unless a factory,", kind, ("auto", "mean_field", "low_rank", "full"))
    small = start.numel() <= _MAX_FULL
    if kind == "auto":
        kind = "full" if small and start.ndim == 2 else "mean_field"
    std = (_SMALL_STD if small else _LARGE_STD) / start.shape[-2] ** 0.5
    if kind == "mean_field":
        return Gaussian(start, std, limited)
    return (LowRank if kind == "low_rank" else Full)(start, std)


class WeightPrior(WeightDistribution):
    """A zero-mean Normal with a given or a "learned" standard deviation; or a factory's."""

    def __init__(self, kind: str | float | Factory, size: int) -> None:
        super().__init__()
        if isinstance(kind, str):
            check_choice("prior, unless a number or a factory,", kind, ("auto", "learned"))
        elif not callable(kind) and not 0 < kind < math.inf:
            raise ValueError(f"a prior's standard deviation must be positive; got {kind!r}")
        self.layers = kind(size) if callable(kind) else None
        self.std = kind if isinstance(kind, int | float) else None

    def divergence_of(self, posterior: WeightPosterior) -> Tensor:
        if self.layers is not None:
            return divergence(posterior.distribution(), self.layers(None))
        size = posterior.shape.numel()
        if isinstance(posterior, Gaussian):
            squares = torch.addcmul(posterior.variances, posterior.mean, posterior.mean)
            entropy = posterior.half_log_determinant() + size / 2
        else:
            made = posterior.distribution()
            squares = (made.variance + made.mean.square()).reshape(posterior.shape)
            entropy = made.entropy().sum() - size * math.log(math.tau) / 2
        if self.std is not None:
            return squares.sum() / (2 * self.std**2) + size * math.log(self.std) - entropy
        # The best variance has a closed form. A few imagined weights of size one keep a small
        # layer from choosing zero, which would claim certainty.
        count = posterior.shape[-2:].numel() + _HYPERPRIOR_WEIGHTS
        variance = (squares.sum((-2, -1)) + _HYPERPRIOR_WEIGHTS) / count
        return count * variance.log().sum() / 2 + size / 2 - entropy
