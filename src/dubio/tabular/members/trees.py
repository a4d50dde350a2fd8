"""Boosted trees, with one opinion for each fold."""

from dubio.tabular.members import boosting, points
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem

_MIN_ROWS = 50
_BOOSTING_SHARE = 0.65  # Of the time. For numbers, the rest goes to their noise.


def train(problem: Problem) -> list[Candidate]:
    classifies = problem.head.classifies
    own = problem if classifies else problem.with_time_share(_BOOSTING_SHARE)
    planned = boosting.plan(own)
    if planned is None or len(problem) < _MIN_ROWS or not points.varies_in_every_fold(problem):
        return []
    by_fold, final = boosting.boosted_folds(own, planned)
    return [points.candidate("boosted trees", problem, by_fold, final)] if final else []
