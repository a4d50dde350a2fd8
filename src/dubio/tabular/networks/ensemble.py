"""Trained table networks, as a core that predicts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.predictive import Predictive
from dubio.storage import storable
from dubio.tabular.networks.extrapolation import Extrapolation
from dubio.tabular.networks.neighbours import Neighbourhood
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.problem import Head


@storable("core.ensemble")
@dataclass(frozen=True, eq=False)
class Ensemble:
    """`inputs`, if given, are the only encoded inputs that the networks read."""

    head: Head
    networks: list[FrozenNetwork]
    extrapolation: Extrapolation | None
    neighbourhood: Neighbourhood | None = None
    inputs: Tensor | None = None

    def predict(self, x: Tensor) -> Predictive:
        x = x if self.inputs is None else x[:, self.inputs]
        wider = x
        if self.neighbourhood is not None:
            wider = torch.cat([x, self.neighbourhood(self.networks[0].layout.coordinates(x))], 1)
        outputs = [own(wider if own.architecture.n_extra else x) for own in self.networks]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        predictive = self.head.likelihood.predictive(joined)
        return predictive if self.extrapolation is None else self.extrapolation.widen(predictive, x)
