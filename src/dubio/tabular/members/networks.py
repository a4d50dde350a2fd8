"""Deep ensembles (Lakshminarayanan et al. 2017), with one candidate for each recipe.

A flexible recipe always runs, and a gentle one follows if that overfits early. A wide table is also
tried with only the numbers that say something alone. Where rows may be kept, a network that is
shown the nearest rows' outcomes follows if those are likely to help.
"""

from dataclasses import replace

from torch import Tensor

from dubio.tabular.members.base import Candidate, CoreMember
from dubio.tabular.networks.crossfit import CrossFit, best_of, candidates, cross_fit
from dubio.tabular.networks.ensemble import Ensemble
from dubio.tabular.networks.neighbours import Neighbourhood, NeighbourSearch
from dubio.tabular.networks.recipes import flexible_recipe
from dubio.tabular.networks.screening import screened
from dubio.tabular.problem import Problem

# Nats a row. Screening has seen the held-out rows, so it must win clearly.
_SCREENING_MARGIN = 0.02
# Neighbours cost one more fit, which seldom pays below this agreement or past this many labels.
_MIN_AGREEMENT, _MAX_NEIGHBOUR_LABELS = 0.2, 6000


def train(problem: Problem) -> list[Candidate]:
    problem, inputs, fits = _fits_on_useful_inputs(problem)
    best = best_of(fits)

    def candidate(name: str, fit: CrossFit, near: Neighbourhood | None = None) -> Candidate:
        core = Ensemble(problem.head, [fit.final.network], None, near, inputs)
        held_out = fit.as_if_whole(problem.head)
        return Candidate(name, CoreMember(core), held_out, fit.noise_share)

    found = list(map(candidate, ("flexible networks", "gentle networks"), fits))
    if problem.keep_rows and (neighbours := _neighbours_if_of_use(problem, best)):
        recipe = best.recipe if problem.head.classifies else fits[0].recipe
        fit = cross_fit(problem, recipe, extra=neighbours[1])
        with_neighbours = candidate("networks with neighbours", fit, neighbours[0])
        found.append(replace(with_neighbours, holds_rows=True))
    return found


def _fits_on_useful_inputs(problem: Problem) -> tuple[Problem, Tensor | None, list[CrossFit]]:
    """On all inputs or, if that is clearly better, on those that pass screening."""
    fits = candidates(problem, flexible_recipe(problem))
    screening = screened(problem) if problem.has_time_for(best_of(fits).seconds) else None
    if screening is not None:
        narrow, inputs = screening
        rivals = candidates(narrow, flexible_recipe(narrow))
        if best_of(rivals).loss < best_of(fits).loss - _SCREENING_MARGIN:
            return narrow, inputs, rivals
    return problem, None, fits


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
