from torch import Tensor

from dubio.detectors.logits import LogitDetector
from dubio.storage import storable


@storable("detector.energy")
class Energy(LogitDetector):
    """-T log sum exp(logits / T), at `temperature` T (Liu et al. 2020). It needs no `fit`."""

    def _of_logits(self, logits: Tensor) -> Tensor:
        return -self.temperature * logits.logsumexp(-1)
