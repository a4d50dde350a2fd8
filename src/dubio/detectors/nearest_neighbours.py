from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base import batches
from dubio._base.neighbours import nearest
from dubio._base.randomness import new_generator
from dubio.detectors.base import Detector
from dubio.storage import storable


@storable("detector.nearest_neighbours")
class NearestNeighbours(Detector):
    """The distance to the `k`-th nearest of `max_rows` training features (Sun et al. 2022)."""

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: Any = None,
        k: int = 10,
        normalise: bool = True,
        max_rows: int = 50_000,
    ) -> None:
        super().__init__(network, layers=layers, k=k, normalise=normalise, max_rows=max_rows)

    def _joined(self, features: list[Tensor]) -> Tensor:
        unit = self.options["normalise"]
        return torch.cat(
            [functional.normalize(f.double()) if unit else f.double() for f in features], 1
        )

    def fit(self, data: Any, y: Any = None) -> Self:
        generator, limit = new_generator(0), self.options["max_rows"]
        rows: list[Tensor] = []
        lots: list[Tensor] = []

        def thin() -> None:
            best = torch.cat(lots).topk(min(limit, sum(map(len, lots))))
            rows[:], lots[:] = [torch.cat(rows)[best.indices]], [best.values]

        for features, _ in self._batches(data, y):
            rows.append(self._joined(features))
            lots.append(torch.rand(len(rows[-1]), generator=generator))
            if sum(map(len, lots)) > 2 * limit:
                thin()
        thin()
        centre = rows[0].mean(0)
        self.state |= {"centre": centre, "points": (rows[0] - centre).float()}
        return self

    def _score(self, x: batches.Inputs) -> Tensor:
        points, queries = self._learned("points"), self._joined(self._features(x))
        queries, k = queries - self.state["centre"].to(queries), min(self.options["k"], len(points))
        return nearest(queries, points.to(queries.device), k)[0][:, -1].sqrt()
