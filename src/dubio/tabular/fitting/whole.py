"""A whole fit: the model of rows like the training rows and, for a dated table, of later ones."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor
from dubio.calibration.overlap import RowSketch, labelled_hashes
from dubio.evaluation.constant import Constant
from dubio.files.dates import timestamps
from dubio.files.table import Table, as_column
from dubio.tabular.features.words import words_of
from dubio.tabular.fitting import notes
from dubio.tabular.fitting.fitted import Targets
from dubio.tabular.fitting.forecasting import fit_forecast
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.learning import Learned, Learner, learn
from dubio.tabular.fitting.training_set import TrainingSet
from dubio.tabular.folds import Folds, with_groups_whole
from dubio.tabular.time.finding import timeline_of
from dubio.tabular.time.timeline import Timeline
from dubio.tabular.totals.record import SharedErrors

_USUAL_SHARE = 0.55  # Of a dated table's time limit. The rest is for its forecasts.


@dataclass(frozen=True, eq=False)
class Guide:
    """`groups=` or `time=`: a value for each row, and the `column` that holds them, if one does."""

    values: pd.Series
    column: str | None

    @classmethod
    def of(cls, given: TensorLike | None, role: str, table: Table) -> "Guide | None":
        if given is None:
            return None
        frame = table.frame
        values = as_column(given, role, frame)
        if isinstance(given, str):
            return cls(values, given)
        head = values.iloc[:100].tolist()
        alike = (name for name, own in frame.items() if own.iloc[:100].tolist() == head)
        return cls(values, next((n for n in alike if np.array_equal(frame[n], values)), None))


def fit_whole(
    learner: Learner,
    data: TrainingSet[Targets],
    groups: Guide | None,
    time: Guide | None,
    *,
    device: torch.device,
    deadline: float,
    keep_rows: bool,
) -> Learned[Targets]:
    timeline = _timeline(data, groups, time)
    is_dated = timeline is not None and bool(timeline.parts)
    times: Tensor | None = None
    if time is not None and not is_dated:
        times = as_tensor(timestamps(time.values[data.kept], data.encoder.dialect))
    # Where new rows will not say when they are, all are taken to be later.
    labels = data.groups_or_ids(None if groups is None else groups.values[data.kept])
    if times is None:
        units = data.units(labels)
        folds = data.folds(units)
    else:
        units = (
            torch.arange(len(times))
            if labels is None
            else as_tensor(pd.factorize(labels, use_na_sentinel=False)[0])
        )
        folds = Folds.in_time(times if labels is None else with_groups_whole(times, labels))
    vocabularies = []
    if learner.method == "ensemble" and learner.asking is None and data.words is None:
        vocabularies = data.vocabularies()
        data = replace(data, words=words_of(data.table.frame, vocabularies))
    problem = replace(data.problem(folds, device), deadline=deadline, keep_rows=keep_rows)
    learned = learn(learner, data, problem.with_time_share(_USUAL_SHARE if is_dated else 1))
    fitted = replace(learned.fitted, timeline=timeline)
    if timeline is not None and is_dated:
        calibrated = replace(data, targets=fitted.targets)
        forecast = fit_forecast(learned.learner, calibrated, problem, timeline)
        held_out = fitted.held_out if time is None else forecast.model.held_out
        holds_rows = fitted.holds_rows or forecast.model.holds_rows
        fitted = replace(fitted, forecast=forecast, held_out=held_out, holds_rows=holds_rows)
    remarks = fitted.notes + notes.on_fit(data, problem, learned.rows)
    if timeline is not None and is_dated:
        remarks += notes.on_dates(timeline, data.table, data.cells)
    outcomes, usual = data.outcome_matrix(), ~data.outliers
    shared = _shared_errors(replace(learned, fitted=fitted), data, outcomes, units)
    fitted = replace(
        fitted,
        notes=remarks,
        shared=replace(shared, unit_column=data.repeated_id() if groups is None else groups.column),
        constant=Constant.fit(
            outcomes[usual], data.weight[usual], classifies=problem.head.classifies
        ),
        vocabularies=vocabularies if fitted.reads_words else [],
        sketch=RowSketch.fit(labelled_hashes(data.cells, data.targets.as_numbers(data.outcomes))),
    )
    return replace(learned, fitted=fitted)


def _shared_errors(
    learned: Learned[Targets], data: TrainingSet[Targets], outcomes: Tensor, units: Tensor
) -> SharedErrors:
    fitted, is_usual = learned.fitted, ~data.outliers[learned.rows]
    rows = learned.rows[is_usual]
    stamps = None if fitted.timeline is None else fitted.timeline.stamps(data.table, data.cells)
    keys = fitted.keys_of(Inputs(data.cells, stamps=stamps)[rows])
    points = data.layout.coordinates(data.x[rows])
    held_out = learned.held_out[is_usual]
    return SharedErrors.fit(points, held_out, outcomes[rows], data.weight[rows], keys, units[rows])


def _is_the_index(time: Guide, table: Table) -> bool:
    return table.dates is not None and time.values.dtype.kind == "M"


def _timeline(
    data: TrainingSet[Targets], groups: Guide | None, time: Guide | None
) -> Timeline | None:
    if time is not None and time.column is None and not _is_the_index(time, data.table):
        return None
    unit = data.repeated_id() if groups is None else groups.column
    return timeline_of(
        data.table, data.encoder, data.cells, None if time is None else time.column, unit
    )
