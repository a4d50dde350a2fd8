"""Epistemic variance beyond the training rows' range, where networks carry on alike and agree."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.chunks import needed_for_any
from dubio.likelihoods import RegressionLikelihood
from dubio.predictive import Predictive, RegressionPredictive
from dubio.predictive.base import without_lone_axis
from dubio.storage import storable
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.problem import Problem

# Each bin's slope is a mean over its rows. More bins see sharper turns, and more noise.
_ROWS, _BINS = 512, 8
_END_STEP = 0.0625  # In standard deviations.


@storable("extrapolation")
@dataclass(frozen=True, eq=False)
class Extrapolation:
    """Past either end of a number's range, its slope may turn into any that it has inside.

    `ends` is `[2, numbers]`. `slope_variance` (`[2 * numbers, targets]`) is what this adds one unit
    past each end. A straight line gains none, and no row inside the range is affected.
    """

    ends: Tensor
    slope_variance: Tensor

    @classmethod
    def fit(cls, problem: Problem, network: FrozenNetwork) -> Self | None:
        """None for classes: on real tables, this changes next to nothing."""
        numbers = problem.x[:, : problem.layout.n_numbers]
        likelihood = problem.head.likelihood
        if not isinstance(likelihood, RegressionLikelihood) or not numbers.numel():
            return None
        ends = [numbers.nan_to_num(math.inf).amin(0), numbers.nan_to_num(-math.inf).amax(0)]
        # Rounded outward, so that they are no row's own values.
        ends = [(ends[0] / _END_STEP).floor() * _END_STEP, (ends[1] / _END_STEP).ceil() * _END_STEP]
        x = problem.x[:: math.ceil(len(problem) / _ROWS)].double()
        slopes = _slopes(likelihood, network, x)[:, : numbers.shape[1]]
        order = x[:, : numbers.shape[1], None].nan_to_num().argsort(dim=0, stable=True)
        bins = slopes.gather(0, order.expand_as(slopes)).tensor_split(min(_BINS, len(x)))
        means = torch.stack([part.mean(0) for part in bins])
        slope_variance = (means - means[[0, -1], None]).square().mean(1)
        return cls(torch.stack(ends).double(), slope_variance.flatten(0, 1))

    def among(self, inputs: Tensor, n_numbers: int) -> Self:
        """The same, for rows with `n_numbers` numbers, of which it was fitted on these `inputs`."""
        own = inputs[: self.ends.shape[1]]
        ends = self.ends.new_zeros(2, n_numbers).index_copy(1, own, self.ends)
        variances = self.slope_variance.new_zeros(2 * n_numbers, self.slope_variance.shape[1])
        variances[torch.cat([own, own + n_numbers])] = self.slope_variance
        return type(self)(ends, variances)

    def widen(self, predictive: Predictive, x: Tensor) -> Predictive:
        numbers = x[:, : self.ends.shape[1]]
        beyond = torch.cat([self.ends[0] - numbers, numbers - self.ends[1]], 1)
        if not needed_for_any(beyond > 0):
            return predictive
        assert isinstance(predictive, RegressionPredictive)
        variance = beyond.where(beyond > 0, 0).square() @ self.slope_variance
        return predictive.with_epistemic_variance(without_lone_axis(variance))


def _slopes(likelihood: RegressionLikelihood, network: FrozenNetwork, x: Tensor) -> Tensor:
    """Of each target's mean, `[N, inputs, targets]`."""
    with torch.enable_grad():
        free = x.clone().requires_grad_()
        means = likelihood.mixture(network.module(free)).moments()[0].mean(0).reshape(len(x), -1)
        slopes = [torch.autograd.grad(own.sum(), free, retain_graph=True)[0] for own in means.T]
    return torch.stack(slopes, -1)
