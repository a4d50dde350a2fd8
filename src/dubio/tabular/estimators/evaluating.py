"""`dubio.evaluate`: a fitted estimator, judged on a table."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from dubio._base.arrays import Positions
from dubio._base.checks import check_level
from dubio.evaluation import accuracy, classes, over_time, report, verdicts
from dubio.evaluation.constant import Constant
from dubio.evaluation.expectation import expected_scores
from dubio.evaluation.profile import ProfiledColumn
from dubio.evaluation.scores import Assessment, Outcomes, overall_scores
from dubio.files.table import Table, TableLike, as_table, check_same_order, spelled_as
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.regressor import Regressor
from dubio.tabular.explaining.explanation import cost_of_a_row
from dubio.tabular.features.columns import Ignored
from dubio.tabular.fitting.labels import FittedLabels

_SHOWN_INPUTS = 12
_EXPLAINED_ROWS, _EXPLAINING_PREDICTIONS = 60, 8000
_LATER_SHARE = 0.05  # With more rows than this after training, the table is one of forecasts.


def evaluate(
    model: Classifier | Regressor,
    X: TableLike,
    y: TableLike | None = None,
    *,
    level: float = 0.9,
    show: Sequence[str] = (),
    per_class: bool | None = None,
) -> report.Report:
    """Say whether a model can be trusted on these rows, which it should not have trained on.

    `X` is `[N, columns]`, and `y` is as in `fit`. The report prints its `verdicts`, holds its
    `scores`, and can `save` itself as a page.

    Without `y`, it reports drift and the scores to expect. Rows with no outcome are left out.

    Args:
        level: The share of outcomes that intervals and sets should cover.
        show: Columns to add to the rows that the report shows, such as an id.
        per_class: Which sets to judge, as in `predict_set`.
    """
    if not isinstance(model, Classifier | Regressor):
        raise TypeError(f"evaluate takes a Regressor or a Classifier; got {type(model).__name__}")
    check_level(level)
    _check_one_target(model)
    table, outcomes = as_table(X), None
    if y is not None:
        check_same_order(X, y, "y")
        kept, outcomes = model.read_outcomes(len(table.frame), y)
        table = table.holding(table.frame[kept])
    if table.frame.empty:
        raise ValueError("there are no rows to evaluate")
    predictive = model.predict_dist(table).as_tensors()
    answers = model.predict_frame(table, level, per_class=per_class)
    novelty, times = answers.iloc[:, -1].to_numpy(), _times_of_forecasts(model, table)
    columns = _profiled_columns(model, table, with_time=times is None)
    n_reference = len(model.fitted_.novelty.held_out_distances)
    drift = verdicts.drift(columns, novelty, n_reference, are_forecasts=times is not None)
    shown = table.frame[_shown_columns(model, table.frame.columns, show)]
    if outcomes is None:
        held_out = model.held_out_["accuracy" if isinstance(model, Classifier) else "RMSE"][0]
        scores = expected_scores(predictive, held_out, model.rows_["held out"], level)
        judged = _Judged([verdicts.expectation(scores, level)], scores)
    else:
        groups, calibration = model.groups_of(table), model.fitted_.calibration
        assessment = Assessment(predictive, outcomes, calibration, level, groups, per_class)
        judged = _judged(model, table, assessment, columns, times)
        shown = _with_outcomes(shown, model.target_names_, outcomes)
    least_known = report.least_known_rows(predictive)
    return report.Report(
        verdicts=[
            *judged.verdicts,
            drift,
            verdicts.more_data(predictive),
            *_sources(model, table, least_known),
        ],
        scores=judged.scores,
        least_known=report.least_known(least_known, answers, shown),
        drawings=judged.drawings | report.drawings_of_inputs(predictive, novelty),
        targets=model.target_names_,
        n_rows=len(shown),
        baseline=judged.baseline,
        classes=judged.classes,
    )


@dataclass(frozen=True, eq=False)
class _Judged:
    verdicts: list[verdicts.Verdict]
    scores: dict[str, float]
    drawings: report.Drawings = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    classes: pd.DataFrame | None = None


def _judged(
    model: Classifier | Regressor,
    table: Table,
    assessment: Assessment,
    columns: list[ProfiledColumn],
    times: NDArray[np.generic] | None,
) -> _Judged:
    """What the outcomes show."""
    y, outcomes, classifies = assessment.y, assessment.outcomes, isinstance(model, Classifier)
    # Format 1 kept nothing of training's outcomes, so these rows' own stand in.
    constant = model.fitted_.constant or Constant.fit(
        outcomes, torch.ones(len(y)), classifies=classifies
    )
    scores = overall_scores([assessment]) | _scores_of_own_answers(model, table, y)
    del scores["rows"]
    baseline = constant.scores(outcomes, assessment.level)
    worth = 1.0 if times is None else over_time.independent_share(assessment, times)
    found, drawings = (
        [verdicts.coverage(assessment, worth)],
        report.drawings_of_outcomes(assessment),
    )
    if times is not None:
        found.append(over_time.upkeep(assessment, _history(model, table, y, times)))
        drawings = over_time.drawings(assessment, times) | drawings
    by_class = classes.by_class(assessment, constant) if classifies else None
    if by_class is not None:
        found.append(classes.coverage(assessment, by_class, worth))
        scores["auc"], baseline["auc"] = float(by_class.auc.mean()), 0.5
    found.append(verdicts.slices(assessment, columns, worth))
    found.append(accuracy.skill(assessment, constant, by_class, worth))
    dated = times is not None
    found.append(accuracy.bias(assessment, model.target_names_, by_class, worth, dated=dated))
    if n_seen := model.count_learned(table, y):
        found.insert(0, verdicts.learned(n_seen, len(y)))
    return _Judged(found, scores, drawings, baseline, by_class)


def _sources(
    model: Classifier | Regressor, table: Table, least_known: Positions
) -> list[verdicts.Verdict]:
    """A wide table's rows cost more to explain, so fewer of them are."""
    if model.fitted_.sparse_columns is not None:
        return []
    n_rows = max(_EXPLAINING_PREDICTIONS // cost_of_a_row(model.fitted_), 2)
    usual = np.random.default_rng(0).permutation(len(table.frame))[: min(n_rows, _EXPLAINED_ROWS)]
    rows = np.concatenate([usual, least_known[:n_rows]])
    explanation = model.explain(table.holding(table.frame.iloc[rows]))
    return [
        verdicts.sources(
            explanation.aleatoric.iloc[: len(usual)], explanation.epistemic.iloc[len(usual) :]
        )
    ]


def assess(
    model: Classifier | Regressor,
    table: Table,
    y: Outcomes,
    level: float,
    per_class: bool | None = None,
) -> Assessment:
    _check_one_target(model)
    predictive, calibration = model.predict_dist(table).as_tensors(), model.fitted_.calibration
    return Assessment(predictive, y, calibration, level, model.groups_of(table), per_class)


def _check_one_target(model: Classifier | Regressor) -> None:
    if isinstance(model.fitted_, FittedLabels):
        raise ValueError(
            "the report judges one column of classes, and this model has several labels; "
            "score predict_dist and predict_set with dubio.metrics"
        )


def _scores_of_own_answers(
    model: Classifier | Regressor, table: Table, y: Outcomes
) -> dict[str, float]:
    """The other scores are of the distribution, which corrects the user's model."""
    if model.fitted_.given is None or model.fitted_.seen is not None:
        return {}
    answers = model.predict(table)
    if isinstance(model, Classifier):
        return {"accuracy_of_your_model": float(np.mean(answers == y))}
    return {"rmse_of_your_model": float(np.mean((answers - y.astype(float)) ** 2) ** 0.5)}


def _times_of_forecasts(model: Classifier | Regressor, table: Table) -> NDArray[np.generic] | None:
    """A row with no time counts as the earliest."""
    fitted = model.fitted_
    inputs = model.read_inputs(table, cells_only=True)
    if fitted.timeline is None or inputs.stamps is None:
        return None
    if fitted.is_later(inputs).double().mean() <= _LATER_SHARE:
        return None
    times = fitted.timeline.times(inputs.stamps).numpy()
    return fitted.timeline.as_moments(np.nan_to_num(times, nan=np.nanmin(times)))


def _profiled_columns(
    model: Classifier | Regressor, table: Table, with_time: bool
) -> list[ProfiledColumn]:
    fitted = model.fitted_
    columns = fitted.encoder.beside_training(model.read_cells(table), fitted.profiles)
    if with_time or fitted.forecast is None:
        return columns
    pairs = zip(fitted.encoder.columns, fitted.forecast.model.encoder.columns, strict=False)
    unchanged = {usual.name for usual, later in pairs if usual == later}
    return [column for column in columns if column.name in unchanged]


def _history(
    model: Classifier | Regressor, table: Table, y: Outcomes, times: NDArray[np.generic]
) -> over_time.History:
    """A copy of the model is updated after each stretch of time."""
    twin, scores = copy.copy(model), []
    for rows in over_time.stretches(times):
        own = table.holding(table.frame.iloc[rows])
        name, score = assess(twin, own, y[rows], 0.9).proper_score
        scores.append(score)
        with suppress(ValueError):  # Rows that `update` would refuse can still be scored.
            twin.learn_from(twin.read_inputs(own), pd.DataFrame(y[rows]))
    backtest = model.backtest_
    growth = 1.0
    if "RMSE" in backtest:  # Larger shops, say, have larger errors.
        spread = model.predict(table).std(0)
        growth = max(float(np.mean(spread)) / backtest["RMSE"][1], 1)
    return over_time.History(times, growth * backtest[name][0], scores)


def _shown_columns(
    model: Classifier | Regressor, present: pd.Index, also: Sequence[str]
) -> list[str]:
    """A report is passed around, so a column that the model does not use appears only if asked."""
    encoder = model.fitted_.encoder
    # A model that was fitted on a bare array takes its columns by position.
    by_name = encoder.named and not present.intersection(list(model.columns_)).empty
    names = list(model.columns_) if by_name else list(present)
    pairs = zip(names, encoder.columns, strict=False)
    used = [name for name, column in pairs if not isinstance(column, Ignored)]
    wanted = [*also, *used[:_SHOWN_INPUTS]]
    return list(dict.fromkeys(spelled_as(name, present, "the table") for name in wanted))


def _with_outcomes(shown: pd.DataFrame, names: list[str], y: Outcomes) -> pd.DataFrame:
    outcomes = pd.DataFrame(y, shown.index, names)
    return pd.concat([outcomes, shown.drop(columns=names, errors="ignore")], axis=1)
