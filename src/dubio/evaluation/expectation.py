"""The scores to expect on rows whose outcomes are not known, by the model's own belief.

They hold if only the inputs have shifted. Their intervals allow for the luck of the outcomes, for
that of the rows that calibrated the model, and for what it says that it does not know.
"""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive

# Shifted rows gather where training had only a share of its rows, so that share calibrates them.
_NEARBY_SHARE = 0.15
_SQUARE_SPREAD = 2.0  # The standard deviation of a squared error, over its mean.
_IGNORANCE_ERROR = 0.75  # As a share of itself.
_CHANGE_ERROR = 0.15  # Likewise, of how far the learned noise is from its average, in logs.


def expected_scores(
    predictive: Predictive, held_out: float, n_calibration: int, level: float
) -> dict[str, float]:
    """The accuracy or the RMSE, which was `held_out` in training, with an interval's two ends."""
    predictive = predictive.as_tensors()
    radius = NormalDist().inv_cdf((1 + level) / 2)
    luck = math.sqrt(1 / len(predictive) + 1 / (_NEARBY_SHARE * n_calibration))
    if isinstance(predictive, ClassPredictive):
        name, ends = "accuracy", _accuracy(predictive, luck, radius)
    else:
        assert isinstance(predictive, RegressionPredictive)
        name, ends = "rmse", _rmse(predictive, held_out, luck, radius)
    keys = (f"expected_{name}{ending}" for ending in ("_lower", "", "_upper"))
    found = dict(zip(keys, ends.tolist(), strict=True))
    return dict(sorted(found.items()))


def _accuracy(predictive: ClassPredictive, luck: float, radius: float) -> Tensor:
    right = predictive.probs.amax(-1)
    doubt = (predictive.epistemic / predictive.total.clamp(min=1e-12) * (1 - right)).mean()
    errors = (1 - right).mean().clamp(min=luck**2)
    spread = (
        (right * (1 - right)).mean().clamp(min=luck**2) * luck**2 + (_IGNORANCE_ERROR * doubt) ** 2
    ).sqrt()
    # On this scale the interval reaches further toward more errors, and stays within bounds.
    moves = torch.tensor([radius, 0, -radius]) * spread / (errors * (1 - errors))
    return 1 - (errors.logit() + moves).sigmoid()


def _rmse(predictive: RegressionPredictive, held_out: float, luck: float, radius: float) -> Tensor:
    total = predictive.total
    unevenness = total.square().mean().sqrt() / total.mean()
    doubt = _IGNORANCE_ERROR * predictive.epistemic.mean() / total.mean()
    change = _CHANGE_ERROR * (total.mean() / max(held_out**2, 1e-300)).log().clamp(-3, 3)
    spread = ((_SQUARE_SPREAD * unevenness * luck) ** 2 + doubt**2 + change**2).sqrt()
    return (total.mean() * (torch.tensor([-radius, 0, radius]) * spread).exp()).sqrt()
