"""A distribution whose quantiles need no solver: they are piecewise linear in the probit."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dubio.predictive.base import leading
from dubio.predictive.families import LocationScale, Normal, normal_cdf


class Pieces(NamedTuple):
    """Where each piece starts and stops, and the moments of a standard Normal clamped to each.

    Work is laid out one piece after another, since a short last axis is slow.
    """

    starts: Tensor
    stops: Tensor
    means: Tensor
    covariance: Tensor

    def at(self, probit: Tensor) -> Tensor:
        """What each piece's slope multiplies, on a new last axis."""
        starts, stops, means = (leading(own, probit[None]) for own in self[:3])
        return (probit.clamp(starts, stops) - means).movedim(0, -1)

    def std(self, slopes: Tensor) -> Tensor:
        by_piece = slopes.movedim(-1, 0).reshape(slopes.shape[-1], -1)
        return (self.covariance @ by_piece * by_piece).sum(0).sqrt().view(slopes.shape[:-1])


@cache
def pieces(knots: tuple[float, ...]) -> Pieces:
    edges = torch.tensor([-math.inf, *knots, math.inf], dtype=torch.float64)
    probits = torch.linspace(-8, 8, 16_001, dtype=torch.float64)
    weights = (probits.square() / -2).softmax(0)
    clamped = probits[:, None].clamp(edges[:-1], edges[1:])
    means = weights @ clamped
    covariance = (clamped - means).T @ ((clamped - means) * weights[:, None])
    return Pieces(edges[:-1], edges[1:], means, covariance)


@dataclass(frozen=True, eq=False)
class PiecewiseNormal(LocationScale):
    """A standard Normal, stretched by one of the `slopes` (the last axis) between each two `knots`.

    The slopes give a variance of one. Unequal ones make it skewed, heavy-tailed or two-peaked.
    """

    slopes: Tensor
    knots: tuple[float, ...]

    @classmethod
    def of(cls, mean: Tensor, slopes: Tensor, knots: tuple[float, ...]) -> Self:
        """From slopes in the mean's units."""
        std = pieces(knots).std(slopes)
        return cls(mean, std, slopes / std[..., None], knots)

    def widened(self, variance: Tensor) -> Self:
        """What is added is Normal, so the shape moves toward that."""
        slopes = ((self.slopes * self.std[..., None]).square() + variance[..., None]).sqrt()
        shaped = self.of(self.mean, slopes, self.knots)
        return replace(shaped, std=(self.variance + variance).sqrt())

    def at_probit(self, probit: Tensor) -> Tensor:
        standard = (self.slopes * pieces(self.knots).at(probit)).sum(-1)
        return torch.addcmul(self.mean, self.std, standard)

    def _probit(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `at_probit`, and the slope there."""
        own = pieces(self.knots)
        knots = own.starts[1:]
        heights = self.slopes @ own.at(knots).T
        standard = ((z - self.mean) / self.std)[..., None]
        piece = (standard > heights).sum(-1, keepdim=True)
        nearest = (piece - 1).clamp(min=0)
        slope = self.slopes.expand(*piece.shape[:-1], -1).gather(-1, piece)
        height = heights.expand(*piece.shape[:-1], -1).gather(-1, nearest)
        return (knots[nearest] + (standard - height) / slope)[..., 0], slope[..., 0]

    @property
    def _standard(self) -> Normal:
        return Normal(self.mean.new_zeros(()), self.mean.new_ones(()))

    def cdf(self, z: Tensor) -> Tensor:
        return normal_cdf(self._probit(z)[0])

    def log_prob(self, z: Tensor) -> Tensor:
        probit, slope = self._probit(z)
        return self._standard.log_prob(probit) - (slope * self.std).log()

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return self._standard.log_mass(self._probit(low)[0], self._probit(high)[0])
