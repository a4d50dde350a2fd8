"""The likelihood of a network that ends in a `DistributionLambda`."""

import torch
from torch import Tensor, distributions

from dubio._base.checks import match_targets
from dubio._base.grid import Grid
from dubio.likelihoods.base import Likelihood, per_row
from dubio.nn.roles import DistributionLayer
from dubio.predictive import ClassPredictive, Predictive
from dubio.predictive.foreign import ForeignPredictive, bounds_of, support_of, unwrapped


class FromLayer(Likelihood):
    # For a distribution without a CDF. Quantiles err by about one over the root of this.
    quantile_draws = 4000
    saved_settings = (*Likelihood.saved_settings, "quantile_draws")

    def __init__(self, layer: DistributionLayer) -> None:
        super().__init__()
        self._layer = (layer,)  # The network owns the layer's parameters.

    @property
    def layer(self) -> DistributionLayer:
        return self._layer[0]

    def grid(self, output: Tensor) -> Grid:
        """The layer alone knows what its input's axes mean."""
        return Grid((output.shape[1],))

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        made = self.layer.distribution(output.flatten(0, 1))
        lead = output.shape[:2]
        shape = made.batch_shape + made.event_shape
        if isinstance(made, distributions.OneHotCategorical) and y.shape[1:] != shape[1:]:
            y = torch.nn.functional.one_hot(y.long(), shape[-1])
        y = match_targets(y.to(output.dtype), (lead[1], *shape[1:]))
        return per_row(made.log_prob(y.expand(lead[0], *y.shape).reshape(shape)).unflatten(0, lead))

    def predictive(self, output: Tensor) -> Predictive:
        made = unwrapped(self.layer.distribution(output.flatten(0, 1)))
        if isinstance(made, distributions.Categorical | distributions.OneHotCategorical):
            logits = made.logits
        elif isinstance(made, distributions.Bernoulli):
            odds = made.logits.squeeze(-1) if made.logits.ndim > 1 else made.logits
            logits = torch.stack([torch.zeros_like(odds), odds], -1)
        else:
            return ForeignPredictive.of(output, self.layer.distribution, self.quantile_draws)
        return ClassPredictive(logits.unflatten(0, output.shape[:2]), dtype=output.dtype)

    def check_support(self, output: Tensor, y: Tensor) -> None:
        made = unwrapped(self.layer.distribution(output[0, :1]))
        support = support_of(made)
        if made.event_shape or any(isinstance(bound, Tensor) for bound in bounds_of(support)):
            return
        bad = y[~support.check(y)]
        if len(bad):
            raise ValueError(f"y holds {bad[0].item()}, which a {type(made).__name__} cannot give")
