"""What the scores of a network's features share: one pass over its rows, and maps."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio.detectors.base import BaseDetector, Data
from dubio.detectors.reading.features import NO_MAP, Layers, Reader, layer_names
from dubio.detectors.reading.training_rows import Batch, Reservoir, read_batches

_MAX_POSITIONS = 20_000
_POSITIONS_PER_PASS = 8192


class _HasReader(Protocol):
    @property
    def reader(self) -> Reader: ...


Fitted = TypeVar("Fitted", bound=_HasReader)


class FeatureDetector(BaseDetector[Fitted]):
    """For maps, a second detector of the same kind is fitted on single positions' features."""

    reads_early_layer: ClassVar[bool] = True

    def __init__(self, network: nn.Module | None, layers: Layers) -> None:
        super().__init__(network)
        self.layers = layer_names(network, layers)

    @abstractmethod
    def _fit_batches(self, batches: Iterator[Batch]) -> Fitted: ...

    @abstractmethod
    def _for_positions(self) -> BaseDetector[Fitted]:
        """A detector that takes features. Each pixel is a query, so it must be quick."""

    def _fit(self, data: Data, y: TensorLike | None) -> Fitted:
        positions = Reservoir(_MAX_POSITIONS)
        early = self.reads_early_layer
        fitted = self._fit_batches(
            read_batches(self.network, self.layers, data, y, early=early, positions=positions)
        )
        has_maps = positions.n_seen > 2
        self._of_positions = self._for_positions().fit(*positions.sample()) if has_maps else None
        return fitted

    def _reads_maps(self) -> bool:
        return self._learned().reader.head is not None

    def _score_map(self, x: Inputs) -> Tensor:
        positions = self._learned().reader.attach(self.network, x)(x).positions
        if positions is None or self._of_positions is None:
            raise ValueError(NO_MAP)
        features = positions.features.flatten(0, -2).split(_POSITIONS_PER_PASS)
        scores = torch.cat([self._of_positions._score(part) for part in features])
        return scores[positions.nearest().to(scores.device)].view(positions.output.shape[:-1])
