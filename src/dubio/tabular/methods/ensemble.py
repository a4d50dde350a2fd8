"""The default method: deep ensembles, with the recipe chosen by held-out likelihood.

A flexible recipe always runs. If it overfits early, a gentle one follows. If nearby rows foretell
its errors, or the table is a small one of classes, one that is shown their outcomes follows. Those
that score about as well as the best are pooled. A wide table is also tried with only the numbers
that say something alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.likelihoods import Likelihood
from dubio.predictive import Predictive, RegressionPredictive
from dubio.storage import storable
from dubio.tabular.networks.crossfit import CrossFit, Recipe, cross_fit
from dubio.tabular.networks.extrapolation import Edges
from dubio.tabular.networks.neighbours import Neighbourhood, Survey
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.networks.screening import screened
from dubio.tabular.problem import Head, Problem, Trained

_EARLY_PEAK = 0.35
_WORTH_A_LOOK = 0.2
_ABOUT_AS_GOOD = 0.02
_MAX_LOCAL_LABELS = 6000


@storable
@dataclass(frozen=True, eq=False)
class Ensemble:
    """`inputs`, if given, are the only encoded inputs that the networks read."""

    head: Head
    networks: list[FrozenNetwork]
    neighbourhood: Neighbourhood | None
    inputs: Tensor | None = None
    edges: Edges | None = None

    def predict(self, x: Tensor) -> Predictive:
        wider = x = x if self.inputs is None else x[:, self.inputs]
        if self.neighbourhood is not None:
            wider = torch.cat([x, self.neighbourhood(self.networks[0].layout.places(x))], 1)
        outputs = [network(wider if network.shape.n_extra else x) for network in self.networks]
        predictive = self._likelihood.predictive(torch.cat(outputs))
        return predictive if self.edges is None else self.edges.widen(predictive, x)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return self.head.likelihood()


def flexible_recipe(problem: Problem) -> Recipe:
    rows, head = len(problem), problem.head
    hurried = not problem.has_time_for(rows**0.5 / 10)
    width = 64 if rows < 20_000 or hurried else 96
    return Recipe(
        width=min(max(width, 6 * head.size), 192),
        waves=min(6, 256 // max(problem.layout.n_numbers, 1)),
        frequency=1.5,
        steps=int(min(max(640 * (rows / 1000) ** 0.35, 200), 5000)),
        batch_size=128 if rows < 4000 else 256 if rows < 150_000 else 1024,
        lr=0.01 if head.classifies else 0.02,
        weight_decay=0.2 if head.classifies else 0.01,
    )


def gentle_recipe(problem: Problem, flexible: Recipe, peak: float) -> Recipe:
    steps = max(int(flexible.steps * min(3 * peak, 0.7)), 150)
    if problem.head.classifies:
        return replace(flexible, steps=steps, lr=0.003, dropout=0.3, gating=30)
    smooth = replace(flexible, frequency=0.2, waves=min(flexible.waves, 3), gating=12)
    # Strong decay suits few rows. Over many steps it would erase what they teach.
    return replace(smooth, steps=steps, lr=0.01, weight_decay=(150 / steps) ** 2)


def candidates(problem: Problem, recipe: Recipe) -> list[CrossFit]:
    first = cross_fit(problem, recipe)
    if first.peak > _EARLY_PEAK or not problem.has_time_for(first.seconds / 2):
        return [first]
    return [first, cross_fit(problem, gentle_recipe(problem, recipe, first.peak))]


def best_single(problem: Problem, **changes: Any) -> CrossFit:
    """The better recipe, with one member for each fold. The other network methods start here."""
    recipe = replace(flexible_recipe(problem), per_fold=1, **changes)
    return min(candidates(problem, recipe), key=lambda fit: fit.loss)


def train(problem: Problem) -> Trained:
    recipe, margin = flexible_recipe(problem), _ABOUT_AS_GOOD
    fits = candidates(problem, recipe)
    best, inputs = min(fits, key=lambda fit: fit.loss), None
    if problem.has_time_for(best.seconds) and (narrow := screened(problem)) is not None:
        rivals = candidates(narrow[0], flexible_recipe(narrow[0]))
        if (rival := min(rivals, key=lambda fit: fit.loss)).loss < best.loss - margin:
            (problem, inputs), fits, best, recipe = narrow, rivals, rival, rivals[0].recipe
    if problem.head.classifies:
        # Few labels rank recipes poorly, so more of them are pooled.
        recipe, margin = best.recipe, margin + 0.7 / len(best.rows) ** 0.5
    local = _neighbours_if_of_use(problem, best) if problem.has_time_for(best.seconds) else None
    if local is not None:
        fits.append(cross_fit(problem, recipe, extra=local[1]))
    least = min(fit.loss for fit in fits)
    fits = [fit for fit in fits if fit.loss <= least + margin]
    networks = [fit.network for fit in fits]
    neighbourhood = local[0] if local is not None and networks[-1].shape.n_extra else None
    held_out = as_if_whole(problem.head, torch.cat([fit.outputs for fit in fits]), networks)
    core = Ensemble(problem.head, networks, neighbourhood, inputs, Edges.fit(problem, best.network))
    return Trained(
        core, best.rows, held_out, noise_share=min(fits, key=lambda fit: fit.loss).noise_share
    )


def as_if_whole(head: Head, outputs: Tensor, networks: list[FrozenNetwork]) -> Predictive:
    """Held-out predictions, widened for coming from only a few members.

    The mean of G members is further from the truth than that of all M, and G members show less of
    their spread. Left alone, both errors would be put down to noise.
    """
    predictive = head.likelihood().predictive(outputs.double())
    if not isinstance(predictive, RegressionPredictive):
        return predictive
    few, whole = len(outputs), sum(network.shape.members for network in networks)
    growth = (1 + 1 / few - 2 / whole) * few / (few - 1)
    return replace(predictive, mixture=predictive.mixture.adjusted(disagreement=growth**0.5))


def _neighbours_if_of_use(problem: Problem, fit: CrossFit) -> tuple[Neighbourhood, Tensor] | None:
    head = problem.head
    if head.classifies and len(problem) * head.size > _MAX_LOCAL_LABELS:
        return None
    if (survey := Survey.of(problem)) is None:
        return None
    if head.classifies:
        return survey.finish()
    fitted = head.likelihood().predictive(fit.outputs).members.mean(0).reshape(len(fit.rows), -1)
    explained = survey.explained(fit.rows, problem.values()[fit.rows] - fitted)
    return survey.finish() if explained > _WORTH_A_LOOK else None
