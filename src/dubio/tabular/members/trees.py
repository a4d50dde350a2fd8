"""Boosted trees, with one opinion for each fold."""

import torch

from dubio.tabular.members import boosting, points
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem

_MIN_ROWS = 50
_BOOSTING_SHARE = 0.6  # Of the time. For numbers, the rest goes to their noise.
_MIN_NOISE_SECONDS = 0.5  # With less, networks alone do better than trees and their noise.


def train(problem: Problem) -> list[Candidate]:
    classifies = problem.head.classifies
    own = problem if classifies else problem.with_time_share(_BOOSTING_SHARE)
    planned = boosting.plan(own)
    if planned is None or len(problem) < _MIN_ROWS or not points.varies_in_every_fold(problem):
        return []
    if not (classifies or problem.has_time_for(_MIN_NOISE_SECONDS)):
        return []
    scoring, final = boosting.boosted_folds(own, planned)
    folds = problem.folds
    parts = [forest(problem.rows(folds.scored(fold))) for fold, forest in enumerate(scoring)]
    return [points.candidate("boosted trees", problem, list(final), torch.cat(parts))]
