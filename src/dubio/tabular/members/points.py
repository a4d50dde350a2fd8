"""Members made of models that give one answer for a row: a number, or each class's logit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.storage import storable
from dubio.tabular.members.anchored import Anchored
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem, Rows

# Times the best squared error so far, plus an allowance for a small fold's luck.
_HOPELESS, _LUCK = 1.6, 10.0


class PointModel(Protocol):
    """It is `@storable`."""

    def __call__(self, rows: Rows) -> Tensor:
        """`[N, targets]` on the latent scale, or `[N, classes]`. Two classes may share a logit."""


@storable("member.points")
@dataclass(frozen=True, eq=False)
class Points:
    """For classes, each model is an opinion. For numbers, `noise` surrounds their mean.

    The models' disagreement is part of that noise, and up to `max_epistemic_share` of it is
    counted as epistemic.
    """

    models: list[PointModel]
    noise: Anchored | None
    max_epistemic_share: float = 0.9

    def predict(self, rows: Rows) -> Predictive:
        answers = torch.stack([model(rows) for model in self.models])
        if self.noise is None:
            return as_classes(answers)
        mean = answers.mean(0)
        predictive = self.noise.around(mean, rows.x)
        assert isinstance(predictive, RegressionPredictive)
        within = predictive.mixture.moments()[1].mean(0)
        share = (answers - mean).square().mean(0).reshape(within.shape) / within
        return replace(predictive, epistemic_share=share.clamp(max=self.max_epistemic_share))


def held_out_answers(problem: Problem, by_fold: Sequence[PointModel]) -> Tensor:
    """For each of `Folds.rows`, from the model that never saw it."""
    scored = problem.folds.scored
    return torch.cat([model(problem.rows(scored(fold))) for fold, model in enumerate(by_fold)])


def candidate(
    name: str, problem: Problem, by_fold: Sequence[PointModel], final: Sequence[PointModel]
) -> Candidate:
    """The `final` models predict. They differ from those `by_fold` only in time order."""
    held_out, models = held_out_answers(problem, by_fold), list(final)
    if problem.head.classifies:
        return Candidate(name, Points(models, None), as_classes(held_out[None]))
    noise, predictive = Anchored.fit(problem, problem.folds.rows, held_out)
    return Candidate(name, Points(models, noise), predictive)


def is_hopeless(problem: Problem, first: PointModel) -> bool:
    """Whether the first fold's model is so far behind that the others can be spared."""
    answers = first(problem.rows(problem.folds.scored(0)))
    answers = as_classes(answers[None]).probs if problem.head.classifies else answers
    margin = _HOPELESS + _LUCK / len(answers) ** 0.5
    return problem.first_fold_error(answers) > margin * problem.error_to_beat


def varies_in_every_fold(problem: Problem) -> bool:
    """Whether each fold trains on differing inputs, and on every class or on differing numbers."""
    for fold in range(problem.folds.count):
        rows = problem.folds.trained(fold)
        x, y = problem.x[rows[:10_000]].nan_to_num(), problem.y[rows]
        if (x == x[0]).all() or (y == y[0]).all(0).any():
            return False
        if problem.head.classifies and len(y.unique()) < problem.head.size:
            return False
    return True


def as_classes(logits: Tensor) -> ClassPredictive:
    is_lone = logits.shape[-1] == 1
    return ClassPredictive(torch.cat([logits * 0, logits], -1) if is_lone else logits)
