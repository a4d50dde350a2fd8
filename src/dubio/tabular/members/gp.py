"""An exact Gaussian process, which often wins on a small table. It holds the rows."""

import torch

from dubio.likelihoods import StudentT
from dubio.tabular import processes
from dubio.tabular.members.base import Candidate, CoreMember
from dubio.tabular.problem import Problem

# Its time grows as the cube of the rows, and classes take several passes each.
_MIN_ROWS, _MAX_ROWS, _MAX_LABELS, _MAX_INPUTS = 20, 2000, 1500, 100


def train(problem: Problem) -> list[Candidate]:
    head = problem.head
    size, limit = len(problem) * head.size, _MAX_LABELS if head.classifies else _MAX_ROWS
    is_small = len(problem) >= _MIN_ROWS and size <= limit and problem.x.shape[1] <= _MAX_INPUTS
    is_weighted = head.classifies and (problem.weight != problem.weight[0]).any()
    if not is_small or is_weighted or head.kind is StudentT:
        return []
    trained = processes.train(problem)
    positions = torch.empty(len(problem), dtype=torch.long)
    positions[trained.rows] = torch.arange(len(trained.rows))
    held_out = trained.held_out[positions[problem.folds.rows]]
    return [Candidate("Gaussian process", CoreMember(trained.core), held_out, holds_rows=True)]  # type: ignore[arg-type]
