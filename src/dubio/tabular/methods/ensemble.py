"""The default method: every family of members is trained, and the useful ones are pooled."""

from dataclasses import replace

from torch import Tensor

from dubio.predictive import Predictive, RegressionPredictive
from dubio.tabular import pool
from dubio.tabular.members import FAMILIES, Family
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem, Trained

# Seconds. With less left, one more family would overrun the limit and learn little.
_MIN_SECONDS = 0.15
_SECONDS_FOR_TWO, _HURRIED_SHARE = 0.6, 0.5  # With this long, two families share the time.


def train(problem: Problem) -> Trained:
    families = [own for own in FAMILIES.values() if problem.keep_rows or not own.keeps_rows]
    is_hurried = problem.is_hurried
    if is_hurried:
        families.sort(key=lambda family: not family.quick)
        problem = replace(problem, folds=problem.folds.fewer())
    candidates: list[Candidate] = []
    essential: list[Candidate] = []
    for family in families:
        if candidates and not problem.has_time_for(_MIN_SECONDS):
            break
        found = family.train(problem.with_time_share(_time_share(problem, family, is_hurried)))
        candidates += found
        errors = [problem.first_fold_error(_answers(own.held_out)) for own in found]
        problem = replace(problem, error_to_beat=min([problem.error_to_beat, *errors]))
        essential += found if family.essential else []
    return pool.trained(problem, problem.folds.rows, candidates, essential)


def _answers(held_out: Predictive) -> Tensor:
    if isinstance(held_out, RegressionPredictive):
        return held_out.mixture.moments()[0].mean(0)
    return held_out.members.mean(0)


def _time_share(problem: Problem, family: Family, is_hurried: bool) -> float:
    """In a hurry there is time for two families at most, and for classes trees do most."""
    if not is_hurried:
        return family.time_share
    is_shared = (
        family.quick and not problem.head.classifies and problem.has_time_for(_SECONDS_FOR_TWO)
    )
    return _HURRIED_SHARE if is_shared else 1.0
