"""Telling that a frozen model was trained on the rows that are meant to test it."""

from torch import Tensor

from dubio.tabular.problem import Problem


def check_unseen(problem: Problem, answers: Tensor, kind: str) -> None:
    pass
