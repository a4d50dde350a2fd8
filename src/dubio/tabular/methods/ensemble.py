"""The default method: deep ensembles (Lakshminarayanan et al. 2017), chosen by held-out loss.

A flexible recipe always runs. If it overfits early, a gentle one follows. If nearby rows foretell
its errors, or the table is a small one of classes, one that is shown their outcomes follows. Those
that score about as well as the best are pooled. A wide table is also tried with only the numbers
that say something alone.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubio.predictive import Predictive, RegressionPredictive
from dubio.storage import storable
from dubio.tabular.networks.crossfit import CrossFit, best_of, candidates, cross_fit
from dubio.tabular.networks.extrapolation import Extrapolation
from dubio.tabular.networks.neighbours import Neighbourhood, NeighbourSearch
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.networks.recipes import flexible_recipe
from dubio.tabular.networks.screening import screened
from dubio.tabular.problem import Head, Problem, Trained

# Nats a row. A wider margin pools more recipes, which is steadier and slower to predict with.
_MARGIN = 0.02
# Few labels rank recipes poorly, so for classes the margin grows by about a standard error.
_LOG_LOSS_STD = 0.7
# Neighbours cost one more fit, which seldom pays below this agreement or past this many labels.
_MIN_AGREEMENT, _MAX_NEIGHBOUR_LABELS = 0.2, 6000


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
        predictive = self.head.likelihood.predictive(torch.cat(outputs))
        return predictive if self.extrapolation is None else self.extrapolation.widen(predictive, x)


def train(problem: Problem) -> Trained:
    problem, inputs, fits = _fits_on_useful_inputs(problem)
    best, head = best_of(fits), problem.head
    neighbours = _neighbours_if_of_use(problem, best)
    if neighbours is not None:
        recipe = best.recipe if head.classifies else fits[0].recipe
        fits.append(cross_fit(problem, recipe, extra=neighbours[1]))
    margin = _MARGIN + _LOG_LOSS_STD / len(best.rows) ** 0.5 if head.classifies else _MARGIN
    pooled = [fit for fit in fits if fit.loss <= best_of(fits).loss + margin]
    networks = [fit.final.network for fit in pooled]
    core = Ensemble(head, networks, Extrapolation.fit(problem, best.final.network), inputs=inputs)
    if neighbours is not None and networks[-1].architecture.n_extra:
        core = replace(core, neighbourhood=neighbours[0])
    held_out = _as_if_whole(core, torch.cat([fit.outputs for fit in pooled]))
    return Trained(core, best.rows, held_out, noise_share=best_of(pooled).noise_share)


def _fits_on_useful_inputs(problem: Problem) -> tuple[Problem, Tensor | None, list[CrossFit]]:
    """On all inputs or, if that is clearly better, on those that pass screening."""
    fits = candidates(problem, flexible_recipe(problem))
    screening = screened(problem) if problem.has_time_for(best_of(fits).seconds) else None
    if screening is not None:
        narrow, inputs = screening
        rivals = candidates(narrow, flexible_recipe(narrow))
        if best_of(rivals).loss < best_of(fits).loss - _MARGIN:
            return narrow, inputs, rivals
    return problem, None, fits


def _as_if_whole(ensemble: Ensemble, outputs: Tensor) -> Predictive:
    """Held-out predictions, widened for coming from only a few members.

    The mean of G members is further from the truth than that of all M, and G members show less of
    their spread. Left alone, both errors would be put down to noise.
    """
    predictive = ensemble.head.likelihood.predictive(outputs.double())
    if not isinstance(predictive, RegressionPredictive):
        return predictive
    few, whole = len(outputs), sum(own.architecture.members for own in ensemble.networks)
    growth = (1 + 1 / few - 2 / whole) * few / (few - 1)
    return replace(predictive, mixture=predictive.mixture.adjusted(disagreement=growth**0.5))


def _neighbours_if_of_use(problem: Problem, fit: CrossFit) -> tuple[Neighbourhood, Tensor] | None:
    head = problem.head
    too_long = head.classifies and len(problem) * head.size > _MAX_NEIGHBOUR_LABELS
    search = (
        None if too_long or not problem.has_time_for(fit.seconds) else NeighbourSearch.of(problem)
    )
    if search is None:
        return None
    if not head.classifies:
        means = head.likelihood.predictive(fit.outputs).members.mean(0).reshape(len(fit.rows), -1)
        if search.agreement(fit.rows, problem.values()[fit.rows] - means) <= _MIN_AGREEMENT:
            return None
    return search.neighbourhood()
