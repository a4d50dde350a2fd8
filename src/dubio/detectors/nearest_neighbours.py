"""The distance from a network's features to those of nearby training rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.batches import Inputs
from dubio._base.checks import check_finite
from dubio._base.neighbours import nearest
from dubio.detectors.base import check_count
from dubio.detectors.gaussians import check_width
from dubio.detectors.of_features import FeatureDetector
from dubio.detectors.reading.features import Layers, Reader
from dubio.detectors.reading.training_rows import Batch, Reservoir
from dubio.storage import storable

_NEIGHBOURS_OF_POSITIONS = 4000


@storable("stored_rows")
@dataclass(frozen=True, eq=False)
class StoredRows:
    """`points` are centred, so that float32 holds them well."""

    centre: Tensor
    points: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        check_finite("the features", rows)
        centre = rows.mean(0)
        return cls(centre, (rows - centre).float())

    def distance(self, queries: Tensor, k: int) -> Tensor:
        """To the `k`-th nearest row, or to the furthest if there are fewer."""
        check_width(queries, len(self.centre))
        centred = queries - self.centre.to(queries)
        points = self.points.to(queries.device)
        return nearest(centred, points, min(k, len(points)))[0][:, -1].sqrt()


@storable("fitted_neighbours")
@dataclass(frozen=True, eq=False)
class FittedNeighbours:
    reader: Reader
    rows: StoredRows


@storable("detector.nearest_neighbours")
class NearestNeighbours(FeatureDetector[FittedNeighbours]):
    """The distance to the `k`-th nearest of `max_rows` training features (Sun et al. 2022).

    The features are the last linear layer's input, or the outputs of the named `layers`. Under
    `torchrun`, each process keeps its own rows.
    """

    saved_options = ("layers", "k", "normalise", "max_rows")
    reads_early_layer = False

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: Layers = None,
        k: int = 10,
        normalise: bool = True,
        max_rows: int = 50_000,
    ) -> None:
        super().__init__(network, layers)
        self.k = check_count("k", k)
        self.normalise = normalise
        self.max_rows = check_count("max_rows", max_rows)

    def _for_positions(self) -> "NearestNeighbours":
        max_rows = min(self.max_rows, _NEIGHBOURS_OF_POSITIONS)
        return NearestNeighbours(k=self.k, normalise=self.normalise, max_rows=max_rows)

    def _fit_batches(self, batches: Iterator[Batch]) -> FittedNeighbours:
        reservoir = Reservoir(self.max_rows)
        for batch in batches:
            reservoir.add([self._joined(batch.features)])
        (rows,) = reservoir.sample()
        return FittedNeighbours(batch.reader, StoredRows.of(rows))

    def _score(self, x: Inputs) -> Tensor:
        fitted = self._learned()
        features, _ = fitted.reader.read(self.network, x)
        return fitted.rows.distance(self._joined(features), self.k)

    def _joined(self, features: list[Tensor]) -> Tensor:
        parts = [functional.normalize(part) for part in features] if self.normalise else features
        return torch.cat(parts, 1)
