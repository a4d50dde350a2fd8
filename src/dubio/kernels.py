"""Covariance functions. They add and multiply, and `forward` alone defines a new one.

A `lengthscale` is one number, or one for each input. A length scale or variance left as None starts
from the data, with one length scale for each input. Once fitted or loaded, a kernel has its values.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_matrix
from dubio._base.linalg import gaussian_draws
from dubio._base.randomness import private_randomness

__all__ = ["RBF", "Kernel", "Linear", "Matern", "Periodic", "RationalQuadratic", "Stationary"]

Scales = float | Sequence[float] | Tensor | None


class Kernel(nn.Module, ABC):
    """How alike a function's values are at two inputs. Kernels combine with `+` and `*`.

    A `lengthscale` is one number, or one for each input. It and the `variance` are found from the
    data if they are left as None.
    """

    _frozen: tuple[str, ...] = ()  # The parameters that `freeze` took out of training.

    @abstractmethod
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """The covariances `[..., N, M]` between rows `[..., N, d]` and `[..., M, d]`."""

    def diagonal(self, x: Tensor) -> Tensor:
        """Each row's own variance, `[N]`, from rows `[N, d]`."""
        return self(x[:, None], x[:, None])[:, 0, 0]

    def adapt(self, spread: Tensor, variance: float) -> None:
        """Start whatever was left as None: length scales at `spread`, and the variance."""

    def freeze(self) -> None:
        """Mark a fit as finished. The values then count as given, and take no gradients."""
        self._frozen += tuple(name for name, p in self.named_parameters() if p.requires_grad)
        for part in self.children():
            if isinstance(part, Kernel):
                part.freeze()
        self.requires_grad_(False)

    def trainable_copy(self) -> Self:
        """A copy for another fit, which may change whatever the last fit could."""
        copied = copy.deepcopy(self)
        for part in copied.modules():
            if isinstance(part, Kernel):
                for name in part._frozen:
                    part.get_parameter(name).requires_grad_()
                part._frozen = ()
        return copied

    def sample(self, x: TensorLike, n: int, *, seed: int | None = None) -> Tensor:
        """`n` whole functions from the prior, `[n, N]`."""
        rows = as_matrix(x).double()
        with torch.no_grad(), private_randomness(seed, rows.device):
            return gaussian_draws(self(rows, rows), n)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(self, other)


class _Pair(Kernel):
    def __init__(self, first: Kernel, second: Kernel) -> None:
        super().__init__()
        if not isinstance(second, Kernel):
            raise TypeError(
                f"a kernel combines with a kernel, not {second!r}; to scale, set variance"
            )
        self.first, self.second = first, second


class Sum(_Pair):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.first(a, b) + self.second(a, b)

    def adapt(self, spread: Tensor, variance: float) -> None:
        # Equal starts would stay equal, so later terms start finer and smaller.
        self.first.adapt(spread, variance)
        self.second.adapt(spread / 3, variance / 10)


class Product(_Pair):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.first(a, b) * self.second(a, b)

    def adapt(self, spread: Tensor, variance: float) -> None:
        self.first.adapt(spread, variance)
        self.second.adapt(spread, 1.0)


class _Scaled(Kernel):
    sized_by_data = True

    def __init__(self, lengthscale: Scales = None, variance: float | None = None) -> None:
        super().__init__()
        self.log_lengthscale = _log_parameter("lengthscale", lengthscale)
        self.log_variance = _log_parameter("variance", variance)
        given = {"log_lengthscale": lengthscale, "log_variance": variance}
        # The stand-in for each value that was left as None.
        self._starts = {name: torch.zeros(()) for name, value in given.items() if value is None}

    @property
    def lengthscale(self) -> Tensor:
        return self.log_lengthscale.exp()

    @property
    def variance(self) -> Tensor:
        return self.log_variance.exp()

    def adapt(self, spread: Tensor, variance: float) -> None:
        self._start("log_lengthscale", spread.log())
        self._start("log_variance", torch.tensor(math.log(variance), dtype=torch.float64))

    def _start(self, name: str, value: Tensor) -> None:
        """Replace a stand-in, but never a value that training, loading or the user has set."""
        parameter = self.get_parameter(name)
        start = self._starts.get(name)
        # In float32, so that a change of dtype does not count as a new value.
        if start is not None and start.to(parameter).float().equal(parameter.float()):
            parameter.data = value.to(parameter)
            self._starts[name] = parameter.detach().clone()

    def freeze(self) -> None:
        self._starts = {}
        super().freeze()

    def _divided(self, x: Tensor) -> Tensor:
        if self.log_lengthscale.numel() not in (1, x.shape[-1]):
            raise ValueError(
                f"the kernel has {self.log_lengthscale.numel()} length scales, "
                f"but the rows have {x.shape[-1]} inputs"
            )
        return x / self.lengthscale.to(x)

    def extra_repr(self) -> str:
        shown = []
        for name, logs in self.named_parameters():
            values = ", ".join(f"{value:.3g}" for value in logs.exp().flatten().tolist())
            shown.append(f"{name.removeprefix('log_')}={values}")
        return "; ".join(shown)


class Stationary(_Scaled):
    """variance * correlation(r^2), with r the distance in length scales."""

    @abstractmethod
    def correlation(self, squares: Tensor) -> Tensor:
        """From squared distances of any shape, to correlations of the same shape."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        # Centring first keeps the difference of two large numbers out of the product.
        centre = b.detach().mean(-2, keepdim=True)
        squares = _squared_distances(self._divided(a - centre), self._divided(b - centre))
        return self.variance.to(a) * self.correlation(squares)

    def diagonal(self, x: Tensor) -> Tensor:
        return self.variance.to(x).expand(len(x))


class RBF(Stationary):
    """exp(-r^2 / 2): infinitely smooth functions."""

    def correlation(self, squares: Tensor) -> Tensor:
        return (squares * -0.5).exp()


class Matern(Stationary):
    """Functions with no (`nu` = 0.5), one (1.5) or two (2.5) derivatives."""

    def __init__(
        self, lengthscale: Scales = None, variance: float | None = None, *, nu: float = 2.5
    ) -> None:
        if nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5; got {nu!r}")
        super().__init__(lengthscale, variance)
        self.nu = nu

    def correlation(self, squares: Tensor) -> Tensor:
        squares = 2 * self.nu * squares.clamp(min=1e-30)
        r = squares.sqrt()
        if self.nu == 0.5:
            return (-r).exp()
        return (1 + r if self.nu == 1.5 else 1 + r.add(squares, alpha=1 / 3)) * (-r).exp()


class RationalQuadratic(Stationary):
    """(1 + r^2 / 2 alpha)^-alpha: a blend of RBFs of every length scale."""

    def __init__(
        self, lengthscale: Scales = None, variance: float | None = None, *, alpha: float = 1.0
    ) -> None:
        super().__init__(lengthscale, variance)
        self.log_alpha = _log_parameter("alpha", alpha)

    def correlation(self, squares: Tensor) -> Tensor:
        alpha = self.log_alpha.exp().to(squares)
        return (-alpha * (squares / (2 * alpha)).log1p()).exp()


class Periodic(_Scaled):
    """variance * exp(-2 sum sin^2(pi (a - b) / period) / lengthscale^2)."""

    def __init__(
        self, period: Scales, lengthscale: Scales = 1.0, variance: float | None = None
    ) -> None:
        super().__init__(1.0 if lengthscale is None else lengthscale, variance)
        self.log_period = _log_parameter("period", period)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        centre = b.detach().mean(-2, keepdim=True)
        rate = math.tau / self.log_period.exp().to(a)

        def on_circles(x: Tensor) -> Tensor:
            angles = (x - centre) * rate
            return torch.cat([self._divided(angles.cos()), self._divided(angles.sin())], -1)

        return self.variance.to(a) * (_squared_distances(on_circles(a), on_circles(b)) / -2).exp()


class Linear(_Scaled):
    """variance * a . b / lengthscale^2: Bayesian linear regression through the origin."""

    def __init__(self, lengthscale: Scales = None, variance: float | None = None) -> None:
        given = lengthscale is None and variance is not None
        super().__init__(1.0 if given else lengthscale, variance)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.variance.to(a) * self._divided(a) @ self._divided(b).mT


def _log_parameter(name: str, value: Scales) -> nn.Parameter:
    values = torch.as_tensor(1.0 if value is None else value, dtype=torch.float64).detach()
    if not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"{name} must be positive and finite; got {value!r}")
    return nn.Parameter(values.log())


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """One product: the norms ride along as two more columns."""
    norms_a, norms_b = (x.square().sum(-1, keepdim=True) for x in (a, b))
    left = torch.cat([-2 * a, norms_a, torch.ones_like(norms_a)], -1)
    return left @ torch.cat([b, torch.ones_like(norms_b), norms_b], -1).mT
