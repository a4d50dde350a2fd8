"""How unlike the training rows a row is, by distance. Members can agree far from the data."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.neighbours import fewest_apart, nearest, nearest_apart
from dubio.storage import storable

# More points and held-out rows give finer ranks, a larger file and a slower search.
_MAX_POINTS, _MAX_HELD_OUT = 20_000, 4000
# Added to each direction's variance, so that whitening does not blow up a nearly constant one.
_RIDGE = 0.1


@storable("novelty")
@dataclass(frozen=True, eq=False)
class Novelty:
    """The distance to the nearest training row, whitened by the steps between neighbours.

    A move in a direction along which neighbours seldom differ then counts for more.
    """

    centre: Tensor
    whitening: Tensor
    points: Tensor
    held_out_distances: Tensor
    unseen_margin: float = 1.0

    @classmethod
    def fit(cls, x: Tensor, parts: Tensor) -> Self:
        """A held-out row is compared with no row of its own part."""
        chosen = torch.randperm(len(x))[:_MAX_POINTS]
        x, parts = x[chosen].double().nan_to_num(), parts[chosen]
        centre = x.mean(0)
        x = x - centre
        some = slice(_MAX_HELD_OUT)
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

    def distance(self, x: Tensor, n_unseen: Tensor) -> Tensor:
        """Each value of a kind never seen puts a row past any held-out one, by `unseen_margin`."""
        queries = (x.nan_to_num() - self.centre) @ self.whitening
        squares = nearest(queries, self.points, 1)[0][:, 0]
        past_all = self.held_out_distances[-1].square() + self.unseen_margin
        return (squares + n_unseen * past_all).sqrt()

    def rank(self, distance: Tensor) -> Tensor:
        """The share of held-out rows at a smaller distance."""
        # The allowance covers the rounding of the stored points, which must not break a tie.
        n_nearer = torch.searchsorted(self.held_out_distances, distance - 1e-5)
        return n_nearer.double() / len(self.held_out_distances)
