from torch import Tensor

from dubio._base.batches import Inputs
from dubio.detectors.logits import LogitDetector
from dubio.storage import storable


@storable("detector.max_softmax")
class MaxSoftmax(LogitDetector):
    """One minus the largest class probability (Hendrycks and Gimpel 2017). It needs no `fit`.

    The logits are divided by `temperature` first.
    """

    def _score(self, x: Inputs) -> Tensor:
        return -self._tempered_logits(x).log_softmax(1).amax(1).expm1()
