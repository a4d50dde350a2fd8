from torch import Tensor

from dubio.detectors.logits import LogitDetector
from dubio.storage import storable


@storable("detector.max_softmax")
class MaxSoftmax(LogitDetector):
    """One minus the largest class probability (Hendrycks and Gimpel 2017). It needs no `fit`.

    The logits are divided by `temperature` first. `axis` is that of a map's logits.
    """

    def _of_logits(self, logits: Tensor) -> Tensor:
        return -logits.log_softmax(-1).amax(-1).expm1()
