from torch import Tensor

from dubio._base.batches import Inputs
from dubio.detectors.base import Detector
from dubio.storage import storable


@storable("detector.max_softmax")
class MaxSoftmax(Detector):
    """One minus the largest class probability (Hendrycks and Gimpel 2017)."""

    def _score(self, x: Inputs) -> Tensor:
        return -self._logits(x).log_softmax(1).amax(1).expm1()
