"""The one place where a model's working scale becomes the target's units."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dubio.predictive.families import Family
from dubio.storage import storable

# An even grid integrates the kink at a bound better than Gauss-Hermite nodes do.
_PROBITS = torch.linspace(-6, 6, 33, dtype=torch.float64)
_WINDOW = 16  # Whole numbers over which moments are summed exactly. Each costs a pass of the CDF.


@storable("target_map")
@dataclass(frozen=True, eq=False)
class TargetMap:
    """An increasing map from a latent value z to a target y. Fields hold one value a target.

        v = shift + scale * z
        y = centre + width * sinh(v)    between v = warp_start and warp_stop, straight on beyond
        y is then rounded if `whole`, and clipped to [lower, upper]

    With no room between them, the map is linear. The straight tails keep every moment finite.
    """

    shift: Tensor
    scale: Tensor
    centre: Tensor
    width: Tensor
    warp_start: Tensor
    warp_stop: Tensor
    lower: Tensor
    upper: Tensor
    whole: Tensor

    @classmethod
    def build(cls, **given: float) -> Self:
        """A map for one target: the identity, but for the fields given."""
        linear = {"shift": 0, "scale": 1, "centre": 0, "width": 1, "warp_start": 0, "warp_stop": 0}
        values = linear | {"lower": -math.inf, "upper": math.inf, "whole": 0} | given
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
        return cls(**tensors | {"whole": tensors["whole"].bool()})

    @classmethod
    def stack(cls, maps: list[Self]) -> Self:
        if len(maps) == 1:
            return maps[0]
        return cls(**{f.name: torch.stack([getattr(m, f.name) for m in maps]) for f in fields(cls)})

    def to(self, device: torch.device) -> Self:
        if self.shift.device == device:
            return self
        return replace(self, **{f.name: getattr(self, f.name).to(device) for f in fields(self)})

    @cached_property
    def warps(self) -> bool:
        return bool((self.warp_stop > self.warp_start).any())

    @cached_property
    def _clips(self) -> bool:
        return bool(self.lower.isfinite().any() or self.upper.isfinite().any())

    @cached_property
    def _rounds(self) -> bool:
        return bool(self.whole.any())

    def __call__(self, z: Tensor) -> Tensor:
        y = self.unrounded(z)
        return y.round().where(self.whole, y).clamp(self.lower, self.upper) + 0.0  # never -0.0

    def unrounded(self, z: Tensor) -> Tensor:
        v = torch.addcmul(self.shift, self.scale, z)
        if self.warps:
            inner = v.clamp(self.warp_start, self.warp_stop)
            grown = inner.exp()  # one exponential is far quicker than sinh and cosh
            shrunk = grown.reciprocal()
            v = torch.addcmul(grown - shrunk, grown + shrunk, v - inner) / 2
        return torch.addcmul(self.centre, self.width, v)

    def invert(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """z before rounding and clipping, and log dz/dy there."""
        u = (y - self.centre) / self.width
        inner = u.clamp(self.warp_start.sinh(), self.warp_stop.sinh())
        slope = (1 + inner.square()).rsqrt()
        z = (inner.asinh() + (u - inner) * slope - self.shift) / self.scale
        return z, (slope / (self.width * self.scale)).log()

    def preimage(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The z beneath which the map falls short of y, and the z above which it exceeds y.

        They differ where y has a probability of its own: at a whole number, or on a bound.
        """
        low = self.invert((y.ceil() - 0.5).where(self.whole, y))[0]
        high = self.invert((y.floor() + 0.5).where(self.whole, y))[0]
        low = low.where(y > self.lower, -math.inf).where(y <= self.upper, math.inf)
        high = high.where(y >= self.lower, -math.inf).where(y < self.upper, math.inf)
        return low, high

    def can_give(self, y: Tensor) -> Tensor:
        return (y >= self.lower) & (y <= self.upper) & (~self.whole | (y == y.round()))

    def moments(self, family: Family) -> tuple[Tensor, Tensor]:
        """The mean and variance of y, where z follows `family`."""
        if family.discrete:
            return family.mean, family.variance
        if self.warps or self._clips:
            probits = _leading(_PROBITS, family.mean)
            weights = (probits.square() / -2).softmax(0)
            y = self.unrounded(family.at_probit(probits)).clamp(self.lower, self.upper)
            mean, variance = _weighted_moments(y, weights)
        else:
            mean = self.unrounded(family.mean)
            variance = family.variance * (self.width * self.scale).square()
        if not self._rounds:
            return mean, variance
        # Rounding a wide distribution adds Sheppard's 1/12. A narrow one is summed exactly.
        first, last = self(family.at_probit(_leading(torch.tensor([-4.5, 4.5]), family.mean)))
        values = (first + _leading(torch.arange(_WINDOW), first)).clamp(max=self.upper)
        below = family.cdf(self.preimage(values[:-1])[1])
        ends = torch.ones_like(below[:1])
        exact = _weighted_moments(values, below.diff(dim=0, prepend=ends * 0, append=ends))
        narrow = self.whole & (last - first < _WINDOW)
        return exact[0].where(narrow, mean), exact[1].where(narrow, variance + self.whole / 12)


def _leading(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like).reshape(-1, *(1,) * like.ndim)


def _weighted_moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = (weights * values).sum(0)
    return mean, (weights * (values - mean).square()).sum(0).clamp(min=0)
