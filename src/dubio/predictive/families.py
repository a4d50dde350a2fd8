"""Distributions of one number, with what mixtures and calibration need of them.

`torch.distributions` lacks the Student-t and Poisson CDFs and cannot be sliced by row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy


@dataclass(frozen=True, eq=False)
class Family(ABC):
    """A batch of distributions. Every tensor field has the batch's full shape."""

    mean: Tensor
    discrete: ClassVar[bool] = False

    @property
    @abstractmethod
    def variance(self) -> Tensor: ...

    @abstractmethod
    def log_prob(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def at_probit(self, probit: Tensor) -> Tensor:
        """The quantile at the level Phi(probit). Tails keep their precision on this scale."""

    @abstractmethod
    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        """log P(low < Z <= high)."""

    def cdf_and_density(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.cdf(z), self.log_prob(z).exp()

    def apply(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The same family, with every tensor sliced, cast or reshaped alike."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: change(value) for name, value in tensors.items()})


@dataclass(frozen=True, eq=False)
class LocationScale(Family):
    """A shape, moved to `mean` and stretched to the standard deviation `std`."""

    std: Tensor

    @property
    def variance(self) -> Tensor:
        return self.std * self.std  # Quicker than square().

    def widened(self, variance: Tensor) -> Self:
        return replace(self, std=(self.variance + variance).sqrt())


@dataclass(frozen=True, eq=False)
class Symmetric(LocationScale):
    """One fixed, symmetric shape."""

    @abstractmethod
    def _standard_log_cdf(self, t: Tensor) -> Tensor: ...

    def cdf(self, z: Tensor) -> Tensor:
        return self._standard_log_cdf((z - self.mean) / self.std).exp()

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        # Reflect the interval into the left tail, where the CDF does not round to one. Infinite
        # ends become finite first, or their gradients would be NaN.
        low = (low.clamp(-1e12, 1e12).double() - self.mean) / self.std
        high = (high.clamp(-1e12, 1e12).double() - self.mean) / self.std
        near = torch.minimum(high, -low)
        far = torch.minimum(low, -high).maximum(near.detach().clamp(max=0) - 1e4)
        log_near, log_far = self._standard_log_cdf(near), self._standard_log_cdf(far)
        share = -torch.expm1(log_far - log_near)
        return (log_near + share.clamp(min=1e-30).log()).to(self.mean.dtype)


class Normal(Symmetric):
    def log_prob(self, z: Tensor) -> Tensor:
        log_height = self.std.log() + math.log(2 * math.pi) / 2
        return ((z - self.mean) / self.std).square() / -2 - log_height

    def cdf(self, z: Tensor) -> Tensor:
        return torch.erfc((self.mean - z) / (self.std * math.sqrt(2))) / 2

    def cdf_and_density(self, z: Tensor) -> tuple[Tensor, Tensor]:
        rate = 0.5**0.5 / self.std
        t = (self.mean - z).mul_(rate)
        below = t.erfc().mul_(0.5)
        return below, t.square_().neg_().clamp_(min=-200).exp_().mul_(rate / math.pi**0.5)

    def at_probit(self, probit: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.std, probit)

    def _standard_log_cdf(self, t: Tensor) -> Tensor:
        return torch.special.log_ndtr(t)


@dataclass(frozen=True, eq=False)
class StudentT(Symmetric):
    """Student's t with `df` > 2 degrees of freedom, so that its variance is finite."""

    df: float

    @property
    def _scale_per_std(self) -> float:
        return math.sqrt(1 - 2 / self.df)

    def _standard_log_prob(self, t: Tensor) -> Tensor:
        half = (self.df + 1) / 2
        constant = math.lgamma(half) - math.lgamma(half - 0.5)
        constant -= math.log((self.df - 2) * math.pi) / 2
        return constant - half * (t.square() / (self.df - 2)).log1p()

    def _standard_log_cdf(self, t: Tensor) -> Tensor:
        value = _in_numpy(scipy.special.stdtr, self.df, t / self._scale_per_std)
        if t.requires_grad:  # SciPy gives the value and the density gives its gradient.
            value = value + self._standard_log_prob(t.detach()).exp() * (t - t.detach())
        return value.clamp(min=1e-300).log()

    def log_prob(self, z: Tensor) -> Tensor:
        return self._standard_log_prob((z - self.mean) / self.std) - self.std.log()

    def at_probit(self, probit: Tensor) -> Tensor:
        left = _in_numpy(scipy.special.stdtrit, self.df, normal_cdf(-probit.abs()))
        return self.mean - self.std * self._scale_per_std * left * probit.sign()


class Laplace(Symmetric):
    def log_prob(self, z: Tensor) -> Tensor:
        return -math.sqrt(2) * (z - self.mean).abs() / self.std - (math.sqrt(2) * self.std).log()

    def _standard_log_cdf(self, t: Tensor) -> Tensor:
        log_tail = -math.sqrt(2) * t.abs() - math.log(2)
        return log_tail.where(t < 0, (-log_tail.exp()).log1p())

    def at_probit(self, probit: Tensor) -> Tensor:
        log_tail = torch.special.log_ndtr(-probit.abs()) + math.log(2)
        return self.mean - self.std * probit.sign() * log_tail / math.sqrt(2)


@dataclass(frozen=True, eq=False)
class LogNormal(Family):
    """The log of the value is Normal, with mean `centre` and standard deviation `spread`."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, centre: Tensor, spread: Tensor) -> Self:
        return cls((centre + spread.square() / 2).exp(), centre, spread)

    @property
    def variance(self) -> Tensor:
        return self.mean.square() * self.spread.square().expm1()

    def log_prob(self, z: Tensor) -> Tensor:
        logs = z.where(z > 0, 1).log()
        return (Normal(self.centre, self.spread).log_prob(logs) - logs).where(z > 0, -math.inf)

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        of_log = Normal(self.centre, self.spread)
        return of_log.log_mass(low.clamp(min=0).log(), high.clamp(min=0).log())

    def cdf(self, z: Tensor) -> Tensor:
        return Normal(self.centre, self.spread).cdf(z.clamp(min=0).log())

    def at_probit(self, probit: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.spread, probit).exp()


class Counts(Family):
    discrete = True

    @abstractmethod
    def _log_prob(self, count: Tensor) -> Tensor: ...

    @abstractmethod
    def _cdf(self, count: Tensor) -> Tensor: ...

    def log_prob(self, z: Tensor) -> Tensor:
        return self._log_prob(z.clamp(min=0)).where((z >= 0) & (z == z.round()), -math.inf)

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        """Counts are asked about one at a time."""
        return self.log_prob(high.floor()).where(high > low, -math.inf)

    def cdf(self, z: Tensor) -> Tensor:
        return self._cdf(z.floor().clamp(0, 1e15)).where(z >= 0, 0)


class Poisson(Counts):
    @property
    def variance(self) -> Tensor:
        return self.mean

    def _log_prob(self, count: Tensor) -> Tensor:
        return torch.xlogy(count, self.mean) - self.mean - torch.lgamma(count + 1)

    def _cdf(self, count: Tensor) -> Tensor:
        return torch.special.gammaincc(count + 1, self.mean)

    def at_probit(self, probit: Tensor) -> Tensor:
        return _in_numpy(scipy.stats.poisson.ppf, normal_cdf(probit.clamp(-8, 8)), self.mean)


@dataclass(frozen=True, eq=False)
class NegativeBinomial(Counts):
    """Counts with variance mean + mean^2 / size."""

    size: Tensor

    @property
    def variance(self) -> Tensor:
        return self.mean + self.mean.square() / self.size

    def _log_prob(self, count: Tensor) -> Tensor:
        size, mean = self.size.double(), self.mean.double()  # The gamma functions nearly cancel.
        ways = (count + size).lgamma() - size.lgamma() - (count + 1).lgamma()
        odds = torch.xlogy(count, mean / (mean + size)) - size * (mean / size).log1p()
        return (ways + odds).to(self.mean.dtype)

    def _cdf(self, count: Tensor) -> Tensor:
        return _in_numpy(
            scipy.special.betainc, self.size, count + 1, self.size / (self.size + self.mean)
        )

    def at_probit(self, probit: Tensor) -> Tensor:
        level = normal_cdf(probit.clamp(-8, 8))
        return _in_numpy(
            scipy.stats.nbinom.ppf, level, self.size, self.size / (self.size + self.mean)
        )


def normal_cdf(probit: Tensor) -> Tensor:
    """Phi. Unlike `torch.special.ndtr` it stays precise in the left tail."""
    return torch.erfc(probit / -math.sqrt(2)) / 2


def _in_numpy(function: Callable[..., object], *arguments: Tensor | float) -> Tensor:
    """The result has the dtype and device of the last argument."""
    arrays = (a.detach().cpu().numpy() if isinstance(a, Tensor) else a for a in arguments)
    return torch.from_numpy(np.asarray(function(*arrays))).to(torch.as_tensor(arguments[-1]))
