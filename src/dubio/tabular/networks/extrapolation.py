"""Epistemic variance beyond the training rows' range, as files of format 1 hold it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio._base.chunks import needed_for_any
from dubio.predictive import Predictive, RegressionPredictive
from dubio.predictive.base import without_lone_axis
from dubio.storage import storable


@storable("extrapolation")
@dataclass(frozen=True, eq=False)
class Extrapolation:
    """Past either end of a number's range, its slope may turn into any that it has inside.

    `ends` is `[2, numbers]`. `slope_variance` (`[2 * numbers, targets]`) is what this adds one unit
    past each end. A straight line gains none, and no row inside the range is affected.
    """

    ends: Tensor
    slope_variance: Tensor

    def widen(self, predictive: Predictive, x: Tensor) -> Predictive:
        numbers = x[:, : self.ends.shape[1]]
        beyond = torch.cat([self.ends[0] - numbers, numbers - self.ends[1]], 1)
        if not needed_for_any(beyond > 0):
            return predictive
        assert isinstance(predictive, RegressionPredictive)
        variance = beyond.where(beyond > 0, 0).square() @ self.slope_variance
        return predictive.with_epistemic_variance(without_lone_axis(variance))
