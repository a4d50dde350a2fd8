"""Bagging a regression ensemble, so that every row both trains some members and tests the rest.

Members that train on the same few rows make the same mistakes, and agree where they should not. And
a few dozen held-out rows can neither stop a fit at the right time nor measure its noise.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.calibration import rescaling
from dubio.calibration.noise_repair import NoiseRepair, can_repair
from dubio.likelihoods import RegressionLikelihood
from dubio.model import Model
from dubio.model.opinions import mean_of
from dubio.nn.modes import in_mode
from dubio.predictive import RegressionPredictive
from dubio.training.data import Batch, Source

_HELD_SHARE = 0.4  # Of the members, for each row. More makes them differ more, and each one worse.
_MIN_MEMBERS = 4  # Two must hold out each row, to show how far members disagree on it.
_MAX_ROWS = 10_000  # Past this, a plain tenth is enough to hold out, and leaves members more rows.
_CHECKED_ROWS = 2000  # More would make the checks cost as much as the training.


@dataclass(frozen=True)
class Bags:
    members: int

    @classmethod
    def for_model(cls, model: Model, rows: Source) -> Self | None:
        if not isinstance(model.likelihood, RegressionLikelihood) or rows.n_rows > _MAX_ROWS:
            return None
        x, _, weight = next(iter(rows)).moved(model.anchor())
        with torch.no_grad(), in_mode(model, training=False):
            members = len(mean_of(model(x)))
        dealt_by_user = weight is not None and weight.ndim > 1
        return None if members < _MIN_MEMBERS or dealt_by_user else cls(members)

    @property
    def held(self) -> int:
        """How many members hold out each row."""
        return round(_HELD_SHARE * self.members)

    @property
    def trained_share(self) -> float:
        return 1 - self.held / self.members

    def dealt(self, rows: Source) -> Source:
        """The rows, each with a weight of zero for the members that hold it out."""
        ranks = torch.rand(rows.n_rows, self.members).argsort(1)
        return rows.weighted((ranks >= self.held) / self.trained_share)


class OutOfBag:
    """Scores a sample of the dealt rows by the members that never trained on them."""

    def __init__(self, bags: Bags, sample: Batch) -> None:
        assert sample.weight is not None
        counted = (sample.weight > 0).sum(1) == bags.members - bags.held
        self.x, self.y, weight = sample.take(counted.nonzero()[:_CHECKED_ROWS, 0])
        assert weight is not None
        self.bags = bags
        self.trained = weight.T > 0
        self.weight = weight.mean(1)

    def _held_out(self, output: Tensor) -> Tensor:
        """From `[draws * members, N, ...]`, the opinions that held out each row."""
        order = self.trained.byte().argsort(0)[: self.bags.held]
        rows = torch.arange(len(self.y), device=order.device)
        return output.unflatten(0, (-1, self.bags.members))[:, order, rows].flatten(0, 1)

    def loss(self, model: Model) -> float:
        output = self._held_out(mean_of(model.outputs(self.x)))
        nll = math.log(len(output)) - model.likelihood.log_prob(output, self.y).logsumexp(0)
        return float((nll * self.weight).sum() / self.weight.sum())

    def noise_repair(self, model: Model) -> NoiseRepair | None:
        """Members learn the noise from their own rows, where they err less than on new ones."""
        if model.likelihood.has_fixed_noise:
            return None
        output = mean_of(model.outputs(self.x))
        whole, held_out = model.predictive(output), model.predictive(self._held_out(output))
        assert isinstance(whole, RegressionPredictive)
        assert isinstance(held_out, RegressionPredictive)
        if not can_repair(whole):
            return None
        y = whole.outcomes(self.y)
        # The mean of a few members errs more than that of all, and their spread shows less.
        held, members = self.bags.held, self.bags.members
        disagreement = math.sqrt((1 + 1 / held - 2 / members) * held / (held - 1))
        held_out = replace(held_out, mixture=held_out.mixture.adjusted(disagreement=disagreement))
        repair = NoiseRepair.fit(held_out, y, self.weight)
        noise_share = rescaling.noise_share(whole, y, self.trained)
        repaired = repair(whole)
        # Bagged members' disagreement shows much of the shared error already.
        shown = (repaired.epistemic / repaired.total).mean(0)
        shared = (rescaling.shared_error(repaired, noise_share) - shown).clamp(min=0)
        return replace(repair, shared_error=shared.cpu())
