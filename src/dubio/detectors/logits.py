"""What the scores of a classifier's logits share. They learn nothing from training rows."""

import math
from abc import abstractmethod

from torch import Tensor, nn
from torch.nn import functional

from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.grid import Grid
from dubio._base.linalg import in_float64
from dubio.detectors.base import BaseDetector, Data
from dubio.detectors.reading.features import NO_MAP, only_tensor
from dubio.detectors.reading.padding import mean_over_positions, padding_token
from dubio.inference.probing import run
from dubio.model.logits import check_axis, check_logits


class LogitDetector(BaseDetector[None]):
    """A map's score is the mean over its positions, without any padding."""

    saved_options = ("temperature", "axis")

    def __init__(
        self, network: nn.Module | None = None, *, temperature: float = 1.0, axis: int | None = None
    ) -> None:
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be a positive number; got {temperature!r}")
        super().__init__(network)
        self.temperature = temperature
        self.axis = axis

    @abstractmethod
    def _of_logits(self, logits: Tensor) -> Tensor:
        """From tempered logits on the last axis."""

    def _fit(self, data: Data, y: TensorLike | None) -> None:
        return None

    def _reads_maps(self) -> bool:
        return True

    def _score(self, x: Inputs) -> Tensor:
        scores = self._at_each_position(x)
        if scores.ndim == 1:
            return scores
        return mean_over_positions(scores[..., None], x, padding_token(self.network, x))[:, 0]

    def _score_map(self, x: Inputs) -> Tensor:
        scores = self._at_each_position(x)
        if scores.ndim == 1:
            raise ValueError(NO_MAP)
        return scores

    def _at_each_position(self, x: Inputs) -> Tensor:
        if self.network is None:
            outputs = only_tensor(x)
        else:
            outputs = run(self.network, x)
            check_logits(self.network, x, outputs)
            if self.axis is None:
                check_axis(self.network, outputs.shape)
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        logits = in_float64(Grid.of(outputs.shape, self.axis).outputs_last(outputs))
        return self._of_logits(for_each_class(logits) / self.temperature)


def for_each_class(logits: Tensor) -> Tensor:
    """A lone logit is that of class 1 against a zero for class 0."""
    return functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
