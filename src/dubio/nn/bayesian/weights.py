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
_IMAGINED_WEIGHTS = 2  # More hold a learned prior's variance nearer to its typical size.
_HIDDEN_GAIN = 1.5  # A larger prior allows sharper functions, and fits more of the noise.
USUAL_WIDTH = 50  # The defaults are stated for a layer of this many units, and scaled for others.
# Logits are larger than a standardised target. Narrower priors make a classifier timid.
_CLASSIFIER_GAIN, _LOGIT_SIZE = 4.0, 7.0
_BIAS_STD = 3.0  # In standard units or logits, it is wide enough for any usual offset.
# Starting noise: more widens sooner, and less fits the mean first. Large layers learn more slowly.
_SMALL_STD, _LARGE_STD = 0.05, 0.15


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
    """A mean, and a covariance whose own scales start small, so that training fits first.

    If it is `limited`, those scales stay under `max_std`.
    """

    max_std: Tensor

    def __init__(self, start: Tensor, std: float, limited: bool) -> None:
        super().__init__(start)
        self.limited = limited
        self.mean = nn.Parameter(start.clone())
        # Flat, so that optimizers do not take it for a weight matrix.
        self.log_std = nn.Parameter(torch.full_like(start, math.log(std)).flatten(-2))
        self.register_buffer("max_std", torch.full_like(self.log_std[..., :1], math.inf))

    def start_noise(self, noise: float) -> None:
        """Start from scales that add this much noise to a unit whose inputs are of size one."""
        self.log_std.detach().fill_(math.log(noise / self.shape[-2] ** 0.5))

    def limit_noise(self, noise: float) -> None:
        self.limited = True
        self.max_std.fill_(noise / self.shape[-2] ** 0.5)

    @property
    def stds(self) -> Tensor:
        return self.log_stds.exp().view_as(self.mean)

    @property
    def log_stds(self) -> Tensor:
        if not self.limited:
            return self.log_std
        return self.log_std - nn.functional.softplus(self.log_std - self.max_std.log())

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

    def __init__(self, start: Tensor, std: float, limited: bool) -> None:
        super().__init__(start, std, limited)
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
        return self.log_stds.sum() + torch.linalg.cholesky_ex(inner)[0].diagonal().log().sum()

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

    def __init__(self, start: Tensor, std: float, limited: bool) -> None:
        super().__init__(start, std, limited)
        self.lower = nn.Parameter(start.new_zeros(start.numel(), start.numel()))

    @property
    def factor(self) -> Tensor:
        stds = self.log_stds.exp()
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


def posterior_from(kind: str | Factory, start: Tensor, limited: bool) -> WeightPosterior:
    if not isinstance(kind, str):
        return Custom(start, kind)
    check_choice("posterior, unless a factory,", kind, ("auto", "mean_field", "low_rank", "full"))
    small = start.numel() <= _MAX_FULL
    if kind == "auto":
        kind = "full" if small and start.ndim == 2 else "mean_field"
    std = (_SMALL_STD if small else _LARGE_STD) / start.shape[-2] ** 0.5
    return {"mean_field": Gaussian, "low_rank": LowRank, "full": Full}[kind](start, std, limited)


class WeightPrior(WeightDistribution):
    """A zero-mean Normal with a given or a "learned" standard deviation, or a factory's.

    Under "auto", a hidden layer's is centred on the layer's first weights. Random features then
    cost nothing, as in the exact posterior, where a zero mean would shrink a large layer away. An
    output layer's is learned for each output, so that the noise can be constant while the mean is
    not.
    """

    centre: Tensor | None

    def __init__(self, kind: str | float | Factory, start: Tensor, has_bias: bool) -> None:
        super().__init__()
        if isinstance(kind, str):
            check_choice("prior, unless a number or a factory,", kind, ("auto", "learned"))
        elif not callable(kind) and not 0 < kind < math.inf:
            raise ValueError(f"a prior's standard deviation must be positive; got {kind!r}")
        self.layers = kind(start.numel()) if callable(kind) else None
        self.kind = None if callable(kind) else kind
        self.has_bias = has_bias
        self.is_hidden = False
        self.classifies = False
        self.register_buffer("centre", start.clone() if kind == "auto" else None)

    def divergence_of(self, posterior: WeightPosterior) -> Tensor:
        if self.layers is not None:
            return divergence(posterior.distribution(), self.layers(None))
        size = posterior.shape.numel()
        mean: Tensor
        if isinstance(posterior, Gaussian):
            mean, variances = posterior.mean, posterior.variances
            entropy = posterior.half_log_determinant() + size / 2
        else:
            made = posterior.distribution()
            mean, variances = (part.reshape(posterior.shape) for part in (made.mean, made.variance))
            entropy = made.entropy().sum() - size * math.log(math.tau) / 2
        if self.is_hidden and self.centre is not None:
            mean = mean - self.centre
        return self._cross_entropy(torch.addcmul(variances, mean, mean)) - entropy

    def _cross_entropy(self, squares: Tensor) -> Tensor:
        """From each weight's mean square, and without the constant that the entropy lacks too."""
        fan_in = squares.shape[-2] - self.has_bias
        if isinstance(self.kind, int | float):
            return _fixed(squares, self.kind)
        if self.kind == "learned":
            return _learned(squares.flatten(-2)[..., None], 1.0)
        if self.is_hidden:
            gain = _CLASSIFIER_GAIN if self.classifies else _HIDDEN_GAIN
            return _fixed(squares, gain / fan_in**0.5)
        weights, biases = squares.tensor_split([fan_in], -2)
        imagined = _IMAGINED_WEIGHTS * max(fan_in / USUAL_WIDTH, 1)
        size = _LOGIT_SIZE if self.classifies else 1
        total = _learned(weights, size * fan_in**-0.5, imagined)
        return total + _learned(biases, _BIAS_STD) if self.has_bias else total


def _fixed(squares: Tensor, std: float) -> Tensor:
    return squares.sum() / (2 * std**2) + squares.numel() * math.log(std)


def _learned(squares: Tensor, typical_std: float, imagined: float = _IMAGINED_WEIGHTS) -> Tensor:
    """With each column's best variance, which has a closed form (empirical Bayes).

    A few imagined weights of a typical size keep it from being zero, which would claim certainty.
    """
    count = squares.shape[-2] + imagined
    variances = (squares.sum(-2) + imagined * typical_std**2) / count
    # The imagined weights' own term is measured from their size, so that it is never negative.
    offset = imagined * variances.numel() * math.log(typical_std)
    return count * variances.log().sum() / 2 + squares.numel() / 2 - offset
