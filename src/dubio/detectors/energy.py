from torch import Tensor

from dubio._base.batches import Inputs
from dubio.detectors.logits import LogitDetector
from dubio.storage import storable


@storable("detector.energy")
class Energy(LogitDetector):
    """-T log sum exp(logits / T), at `temperature` T (Liu et al. 2020). It needs no `fit`."""

    def _score(self, x: Inputs) -> Tensor:
        return -self.temperature * self._tempered_logits(x).logsumexp(1)
