"""From a training set to a calibrated model of it, by one of the methods or the user's model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

from torch import Tensor

from dubio.calibration.conformal import Conformal
from dubio.evaluation.scores import held_out_scores
from dubio.predictive import Predictive
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.training_set import TrainingSet
from dubio.tabular.ignorance.measuring import Variations, measure
from dubio.tabular.members.own import given
from dubio.tabular.methods import METHODS
from dubio.tabular.problem import MemberScore, Problem, Rows, Trained


@dataclass(frozen=True, eq=False)
class Learner:
    """With the user's `estimator`, `asking` says how to ask it. `final` is it, trained on all."""

    method: str
    estimator: given.Estimator = None
    asking: given.GivenModel | None = None
    final: given.Estimator = None


@dataclass(frozen=True, eq=False)
class Learned(Generic[Targets]):
    """`held_out` is the calibrated prediction of the training `rows`, as if they were new.

    `cells` are those of every training row.
    """

    fitted: Fitted[Targets]
    rows: Tensor
    held_out: Predictive
    learner: Learner
    cells: Tensor


def learn(learner: Learner, data: TrainingSet[Targets], problem: Problem) -> Learned[Targets]:
    if learner.asking is None:
        trained = METHODS[learner.method].train(problem)
    else:
        observed = data.targets.observed(data.outcomes)
        trained, asking, final = given.train(
            problem, learner.asking, learner.estimator, data.inputs, observed, learner.final
        )
        learner = replace(learner, asking=asking, final=final)
    targets = data.targets.calibrated(problem, trained)
    held_out = targets.finish(trained.held_out)
    fitted = _fitted(learner, replace(data, targets=targets), problem, trained, held_out)
    ask = partial(_asked, fitted, data, learner.final)
    distances = fitted.novelty.held_out_distances
    reads_cells = learner.asking is None
    ignorance = measure(problem, data.encoder, data.cells, ask, distances, reads_cells=reads_cells)
    return Learned(
        replace(fitted, ignorance=ignorance), trained.rows, held_out, learner, data.cells
    )


def _fitted(
    learner: Learner,
    data: TrainingSet[Targets],
    problem: Problem,
    trained: Trained,
    held_out: Predictive,
) -> Fitted[Targets]:
    rows, observed, usual = trained.rows, data.targets.observed(data.outcomes), ~data.outliers
    conformal = Conformal.fit(held_out, observed[rows.numpy()], data.weight[rows]).unlinked()
    novelty = Novelty.fit(data.layout.coordinates(data.x)[usual], problem.folds.blocks[usual])
    scores = held_out_scores(held_out, conformal, observed, rows, data.weight)
    score = scores["log loss" if problem.head.classifies else "CRPS"][0]
    return Fitted(
        encoder=data.encoder,
        layout=data.layout,
        core=trained.core,
        targets=data.targets,
        conformal=conformal,
        novelty=novelty,
        held_out=scores,
        rows={"used": len(problem), "left out": int((~data.kept).sum()), "held out": len(rows)},
        notes=trained.notes,
        profiles=data.profiles,
        members=trained.members or [MemberScore(learner.method, 1.0, score)],
        holds_rows=trained.holds_rows,
        given=learner.asking,
    )


def _asked(
    fitted: Fitted[Targets],
    data: TrainingSet[Targets],
    estimator: given.Estimator,
    asked: Variations,
) -> Predictive:
    """About variations of the training rows, whose words stay as they were."""
    answers = None
    if fitted.given is not None:
        names = list(data.table.frame.columns)
        inputs = given.varied(data.inputs, names, asked.rows, asked.columns, asked.donors)
        answers = fitted.given.answers(estimator, inputs)
    words = None if data.words is None else data.words[asked.rows.numpy()]
    return fitted.believed(Rows(fitted.encoder.encode(asked.cells), words, answers))
