from torch import Tensor

from dubio._base.batches import Inputs
from dubio.detectors.base import Detector
from dubio.storage import storable


@storable("detector.energy")
class Energy(Detector):
    """Minus the log-sum-exp of the logits (Liu et al. 2020)."""

    def _score(self, x: Inputs) -> Tensor:
        return -self._logits(x).logsumexp(1)
