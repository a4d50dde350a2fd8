"""What the scores of a classifier's logits share. They learn nothing from training rows."""

import math

from torch import Tensor, nn
from torch.nn import functional

from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.linalg import in_float64
from dubio.detectors.base import BaseDetector, Data
from dubio.detectors.reading.features import as_rows, only_tensor
from dubio.inference.probing import run
from dubio.model.logits import check_logits


class LogitDetector(BaseDetector[None]):
    saved_options = ("temperature",)

    def __init__(self, network: nn.Module | None = None, *, temperature: float = 1.0) -> None:
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be a positive number; got {temperature!r}")
        super().__init__(network)
        self.temperature = temperature

    def _fit(self, data: Data, y: TensorLike | None) -> None:
        return None

    def _tempered_logits(self, x: Inputs) -> Tensor:
        if self.network is None:
            outputs = only_tensor(x)
        else:
            outputs = run(self.network, x)
            check_logits(self.network, x, outputs)
        logits = in_float64(as_rows(outputs))
        return for_each_class(logits) / self.temperature


def for_each_class(logits: Tensor) -> Tensor:
    """A lone logit is that of class 1 against a zero for class 0."""
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
