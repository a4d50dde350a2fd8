"""How unlike the training rows a row is, by distance. Members can agree far from the data."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.neighbours import fewest_apart, nearest, nearest_apart
from dubio.storage import storable

_MAX_POINTS = 20_000
_MAX_HELD_OUT = 4000
# Added to each direction's variance, so that whitening does not blow up a nearly constant one.
_RIDGE = 0.1


@storable
@dataclass(frozen=True, eq=False)
class Novelty:
    """The distance to the nearest training row, whitened by the steps between neighbours.

    A move in a direction along which neighbours seldom differ then counts for more.
    """

    centre: Tensor
    whitening: Tensor
    points: Tensor
    held_out: Tensor

    @classmethod
    def fit(cls, x: Tensor, parts: Tensor) -> Self:
        """A held-out row is compared with no row of its own part."""
        chosen = torch.randperm(len(x))[:_MAX_POINTS]
        x, parts = x[chosen].double().nan_to_num(), parts[chosen]
        centre, some = x.mean(0), slice(_MAX_HELD_OUT)
        x = x - centre
        # Typical steps need no fine division of the rows, and each part costs a search.
        coarse = parts.unique(return_inverse=True)[1] % 5
        found = nearest_apart(x[some], coarse[some], x, coarse, min(5, fewest_apart(coarse)))[1]
        steps = (x[found] - x[some, None]).flatten(0, 1)
        variances, axes = torch.linalg.eigh(steps.T @ steps / len(steps))
        typical = variances.mean() if steps.any() else 1
        whitening = axes * (variances / typical + _RIDGE).rsqrt()
        points = (x @ whitening).float()
        squares = nearest_apart(points[some].double(), parts[some], points, parts, 1)[0]
        return cls(centre, whitening, points, squares[:, 0].sqrt().sort().values)

    def distance(self, x: Tensor, surprises: Tensor | None = None) -> Tensor:
        """Each of a row's `surprises`, values of a kind never seen, puts it past any usual row."""
        queries = (x.nan_to_num() - self.centre) @ self.whitening
        squares = nearest(queries, self.points, 1)[0][:, 0]
        if surprises is not None:
            squares = squares + surprises * (self.held_out[-1].square() + 1)
        return squares.sqrt()

    def rank(self, distance: Tensor) -> Tensor:
        """The share of held-out rows at a smaller distance."""
        # The allowance covers the rounding of the stored points, which must not break a tie.
        return torch.searchsorted(self.held_out, distance - 1e-5).double() / len(self.held_out)
