"""Small networks that turn another model's answer into a distribution.

They see the answer and the row. They start out at the answer, and learn its noise and any bias
from rows on which it was held out.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.calibration.rescaling import fit_temperature
from dubio.likelihoods.base import raw_scale
from dubio.predictive import ClassPredictive, Predictive
from dubio.storage import storable
from dubio.tabular.networks.crossfit import cross_fit
from dubio.tabular.networks.network import Anchoring, FrozenNetwork
from dubio.tabular.networks.recipes import anchored_recipe
from dubio.tabular.problem import Head, Problem

_MIN_ERROR = 1e-4  # On the latent scale, where the targets' spread is one.


@storable("anchored")
@dataclass(frozen=True, eq=False)
class Anchored:
    """The networks see each answer times `input_scale`."""

    head: Head
    network: FrozenNetwork
    input_scale: float

    @classmethod
    def fit(cls, problem: Problem, rows: Tensor, answers: Tensor) -> tuple[Self, Predictive]:
        """From held-out `answers` for these `rows`. It also gives its own held-out predictions."""
        own, head = problem.of_rows(rows), problem.head
        input_scale = 0.25 if head.classifies else 1.0  # Logits are several times as spread.
        anchoring = _anchoring(own, answers.float(), input_scale)
        fit = cross_fit(own, anchored_recipe(own), answers.float() * input_scale, anchoring)
        in_order = replace(fit, outputs=fit.outputs[:, fit.rows.argsort()])
        return cls(head, fit.final.network, input_scale), in_order.as_if_whole(head)

    def around(self, answers: Tensor, x: Tensor) -> Predictive:
        outputs = self.network(torch.cat([x, (answers * self.input_scale).to(x)], 1))
        return self.head.likelihood.predictive(outputs)


def _anchoring(problem: Problem, answers: Tensor, input_scale: float) -> Anchoring:
    head = problem.head
    identity = torch.eye(head.size)
    if head.classifies:
        temperature = fit_temperature(ClassPredictive(answers[None]), problem.y, problem.weight)
        return Anchoring(
            identity / (input_scale * temperature), torch.zeros(head.size), torch.ones(head.size)
        )
    errors = (problem.values() - answers).abs().mean(0).clamp(min=_MIN_ERROR)
    # A mixture's outputs are its components' logits, means and scales. Others lack the logits.
    n_components = max(head.n_outputs // head.size // 3, 1)
    n_logits = head.n_outputs - 2 * n_components * head.size
    means = slice(n_logits, n_logits + n_components * head.size)
    passing = torch.zeros(head.size, head.n_outputs)
    passing[:, means] = identity.tile(n_components)
    level, gain = torch.zeros(head.n_outputs), torch.ones(head.n_outputs)
    level[means.stop :] = raw_scale(errors, 0).tile(n_components)
    gain[means] = errors.tile(n_components)
    return Anchoring(passing, level, gain)
