"""The default method: every family of members is trained, and the useful ones are pooled."""

from dubio.tabular import pool
from dubio.tabular.members import FAMILIES
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem, Trained

# Seconds. With less left, one more family would overrun the limit and learn little.
_MIN_SECONDS = 0.15


def train(problem: Problem) -> Trained:
    families = [own for own in FAMILIES.values() if problem.keep_rows or not own.keeps_rows]
    if problem.is_hurried:
        families.sort(key=lambda family: not family.quick)
    candidates: list[Candidate] = []
    essential: list[Candidate] = []
    for family in families:
        if candidates and not problem.has_time_for(_MIN_SECONDS):
            break
        is_last = problem.is_hurried and not family.quick
        found = family.train(problem if is_last else problem.with_time_share(family.time_share))
        candidates += found
        essential += found if family.essential else []
    return pool.trained(problem, problem.folds.rows, candidates, essential)
