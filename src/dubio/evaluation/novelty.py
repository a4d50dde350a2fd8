"""How unlike the training rows a row is, by distance. Members can agree far from the data."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio.neighbours import fewest_apart, nearest, nearest_apart
from dubio.storage import storable

_MAX_POINTS = 20_000
_MAX_HELD_OUT = 4000
_NEIGHBOURS = 2
# Added to each direction's variance, so that whitening does not blow up a nearly constant one.
_RIDGE = 0.1


@storable
@dataclass(frozen=True, eq=False)
class Novelty:
    """The mean distance to the nearest training rows, once the columns are decorrelated.

    Decorrelating makes a row strange if its values are each usual but do not belong together.
    """

    centre: Tensor
    whitening: Tensor
    points: Tensor
    neighbours: int
    held_out: Tensor

    @classmethod
    def fit(cls, x: Tensor, parts: Tensor) -> Self:
        """A held-out row is compared with no row of its own part."""
        chosen = torch.randperm(len(x))[:_MAX_POINTS]
        x, parts = x[chosen].double().nan_to_num(), parts[chosen]
        centre = x.mean(0)
        variances, axes = torch.linalg.eigh((x - centre).T @ (x - centre) / len(x))
        whitening = axes * (variances + _RIDGE).rsqrt()
        points = ((x - centre) @ whitening).float()
        k, some = min(_NEIGHBOURS, fewest_apart(parts)), slice(_MAX_HELD_OUT)
        squares = nearest_apart(points[some].double(), parts[some], points, parts, k)[0]
        return cls(centre, whitening, points, k, squares.sqrt().mean(1).sort().values)

    def distance(self, x: Tensor, surprises: Tensor | None = None) -> Tensor:
        """Each of a row's `surprises`, values of a kind never seen, puts it past any usual row."""
        queries = (x.nan_to_num() - self.centre) @ self.whitening
        squares = nearest(queries, self.points, self.neighbours)[0]
        if surprises is not None:
            squares = squares + surprises[:, None] * (self.held_out[-1].square() + 1)
        return squares.sqrt().mean(1)

    def rank(self, distance: Tensor) -> Tensor:
        """The share of held-out rows at a smaller distance."""
        # The allowance covers the rounding of the stored points, which must not break a tie.
        return torch.searchsorted(self.held_out, distance - 1e-5).double() / len(self.held_out)
