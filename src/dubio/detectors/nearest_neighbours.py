from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.neighbours import nearest
from dubio._base.randomness import new_generator
from dubio.detectors.base import Data, Detector, Layers
from dubio.storage import storable


@storable("detector.nearest_neighbours")
class NearestNeighbours(Detector):
    """The distance to the `k`-th nearest of `max_rows` training features (Sun et al. 2022)."""

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: Layers = None,
        k: int = 10,
        normalise: bool = True,
        max_rows: int = 50_000,
    ) -> None:
        super().__init__(network, layers=layers, k=k, normalise=normalise, max_rows=max_rows)

    def _joined(self, features: list[Tensor]) -> Tensor:
        parts = [part.double() for part in features]
        unit = self.options["normalise"]
        return torch.cat([functional.normalize(part) if unit else part for part in parts], 1)

    def fit(self, data: Data, y: TensorLike | None = None) -> Self:
        """Keeps the rows of highest random priority: a uniform sample, in one pass."""
        generator = new_generator(0)
        limit = self.options["max_rows"]
        rows: list[Tensor] = []
        priorities: list[Tensor] = []

        def thin() -> None:
            best = torch.cat(priorities).topk(min(limit, sum(map(len, rows))))
            rows[:] = [torch.cat(rows)[best.indices]]
            priorities[:] = [best.values]

        for features, _ in self._batches(data, y):
            rows.append(self._joined(features))
            priorities.append(torch.rand(len(rows[-1]), generator=generator))
            if sum(map(len, rows)) > 2 * limit:
                thin()
        thin()
        centre = rows[0].mean(0)
        self.state |= {"centre": centre, "points": (rows[0] - centre).float()}
        return self

    def _score(self, x: Inputs) -> Tensor:
        points = self._learned("points")
        queries = self._joined(self._features(x))
        queries = queries - self.state["centre"].to(queries)
        k = min(self.options["k"], len(points))
        return nearest(queries, points.to(queries.device), k)[0][:, -1].sqrt()
