"""Repairing the noise that an ensemble predicts, from rows that its members held out."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.calibration import rescaling
from dubio.predictive import RegressionPredictive
from dubio.predictive.families import LocationScale
from dubio.storage import storable

_POWERS = (0.0, 0.33, 0.67, 1.0)  # A finer grid would cost time, and few rows cannot resolve it.


@storable("noise_repair")
@dataclass(frozen=True, eq=False)
class NoiseRepair:
    """A row's noise becomes `factor` times the members' geometric mean of it to the `power`.

    On few rows, much of the noise's variation between members and rows is chance, and a power under
    one takes that out. `shared_error` is the share of the result that is epistemic. Each holds one
    number for each target.
    """

    power: Tensor
    factor: Tensor
    shared_error: Tensor

    @classmethod
    def fit(cls, held_out: RegressionPredictive, y: Tensor, weights: Tensor) -> Self:
        """The power and factor under which `y` is likeliest, with no shared error."""
        spans = torch.stack([y, y], -1)
        claimed = _log_stds(held_out).mean((0, 1)).exp()
        # The search starts from the errors' size, since the claim can be wrong by any factor.
        errors = (held_out.mixture.moments()[0].mean(0) - y).abs().mean(0)
        factors, scores = [], []
        for power in _POWERS:
            start = errors.where(errors > 0, claimed) / claimed**power
            flatter = _with_noise(held_out, y.new_tensor(power), start)
            factor = rescaling.fit_noise(flatter, spans, weights)
            log_probs = rescaling.with_noise(flatter, factor).mixture.log_prob(y).logsumexp(0)
            factors.append(start * factor)
            scores.append(torch.tensordot(weights.to(y), log_probs, 1))
        best = torch.stack(scores).argmax(0)
        factor = torch.stack(factors).gather(0, best[None])[0].cpu()
        return cls(factor.new_tensor(_POWERS)[best.cpu()], factor, torch.zeros_like(factor))

    def __call__(self, predictive: RegressionPredictive) -> RegressionPredictive:
        like = predictive.mixture.log_weights
        repaired = _with_noise(predictive, self.power.to(like), self.factor.to(like))
        return rescaling.with_shared_error(repaired, self.shared_error.to(like))


def can_repair(predictive: RegressionPredictive) -> bool:
    """Whether its noise can be rescaled, and it has a few targets rather than an image of them."""
    is_plain = len(predictive.shape) <= 2 and not predictive.is_map
    return is_plain and isinstance(predictive.mixture.components, LocationScale)


def _log_stds(predictive: RegressionPredictive) -> Tensor:
    """Of each opinion's noise, `[S, N, ...]`."""
    return predictive.mixture.moments()[1].log() / 2


def _with_noise(
    predictive: RegressionPredictive, power: Tensor, factor: Tensor
) -> RegressionPredictive:
    log_stds = _log_stds(predictive)
    change = factor * (power * log_stds.mean(0) - log_stds).exp()
    return replace(predictive, mixture=predictive.mixture.adjusted(noise=change[:, None]))
