"""`dubio evaluate`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dubio._base.arrays import Labels
from dubio._base.checks import check_level
from dubio._base.output import replacing
from dubio.cli.display import show
from dubio.cli.predicting import inputs_of
from dubio.evaluation.scores import Assessment, Outcomes, overall_scores
from dubio.files import cells
from dubio.files.reading import read_batches
from dubio.files.table import Table, spelled_as
from dubio.files.totals import check_no_totals
from dubio.tabular.estimators import AnyEstimator
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.predicting import CHUNK_ROWS
from dubio.tabular.estimators.regressor import Regressor
from dubio.tabular.features.columns import Ignored

_REPORT_ROWS, _REPORT_INPUTS = 20_000, 12


def score_file(
    model: AnyEstimator,
    data: Path,
    level: float,
    report: Path | None,
    dialect: cells.Dialect,
    also_shown: Sequence[str] = (),
) -> dict[str, float]:
    """Scores are sums over batches, and the report takes a sample, so memory stays level."""
    if not isinstance(model, Classifier | Regressor):
        raise ValueError(
            "a plausibility model has no intervals or sets to score; use dubio predict"
        )
    check_level(level, "--level")
    if also_shown and report is None:
        raise ValueError("--show adds a column to the report, so it needs --report")
    sample = _Reservoir()
    n_unlabelled = 0

    def assessments() -> Iterator[Assessment]:
        nonlocal n_unlabelled
        for table, y in _with_outcomes(model, data, dialect):
            known = pd.DataFrame(y).notna().all(axis=1).to_numpy()
            n_unlabelled += int((~known).sum())
            if known.any():
                labelled = table.holding(table.frame[known])
                if report is not None:
                    sample.add(labelled, y[known])
                yield assess(model, labelled, y[known], level)

    scores = overall_scores(assessments())
    n_rows = scores.pop("rows")
    if not n_rows:
        raise ValueError(f"{data} has no row with a target to score against")
    if report is not None and sample.table is not None:
        shown = _shown_columns(model, sample.table.frame.columns, also_shown)
        page = _report(model, sample.table, sample.y, level, shown, title=data.name, scores=scores)
        with replacing(report) as draft:
            draft.write_text(page, "utf-8")
    return {"rows": n_rows, "rows_without_target": n_unlabelled, "level": level} | scores


def assess(model: Classifier | Regressor, table: Table, y: Outcomes, level: float) -> Assessment:
    predictive = model.predict_dist(table).as_tensors()
    return Assessment(predictive, y, model.fitted_.conformal, level, model.groups_of(table))


def print_scores(scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in scores.items()}, indent=2))
    else:
        show(
            ["score", "value"], [(name.replace("_", " "), value) for name, value in scores.items()]
        )


def _shown_columns(
    model: Classifier | Regressor, present: pd.Index, also: Sequence[str]
) -> list[str]:
    """A report is passed around, so a column that the model does not use appears only if asked."""
    encoder = model.fitted_.encoder
    # A model that was fitted on a bare array takes its columns by position, with no target.
    names = [column.name for column in encoder.columns] if encoder.named else list(present)
    pairs = zip(names, encoder.columns, strict=True)
    used = [name for name, column in pairs if not isinstance(column, Ignored)]
    targets = model.target_names_ if encoder.named else []
    wanted = [*targets, *also, *used[:_REPORT_INPUTS]]
    return list(dict.fromkeys(spelled_as(name, present, "the table") for name in wanted))


def _report(
    model: Classifier | Regressor,
    table: Table,
    y: Outcomes,
    level: float,
    shown: list[str],
    **headline: object,
) -> str:
    from dubio.evaluation.page import render

    fitted = model.fitted_
    assessment = assess(model, table, y, level)
    answers = model.predict_frame(table, level)
    columns = fitted.encoder.beside_training(model.read_cells(table), fitted.profiles)
    n_reference = len(fitted.novelty.held_out_distances)
    headline["targets"] = model.target_names_
    return render(assessment, table.frame[shown], answers, columns, n_reference, **headline)


class _Reservoir:
    """An even random sample of all the rows added: those with the least random priorities."""

    def __init__(self) -> None:
        self.table: Table | None = None
        self.y: Outcomes = np.empty(0)
        self.priorities = np.empty(0)
        self.generator = np.random.default_rng(0)

    def add(self, table: Table, y: Outcomes) -> None:
        rows = table.frame
        priorities = np.append(self.priorities, self.generator.random(len(rows)))
        if self.table is not None:
            rows = pd.concat([self.table.frame, rows])
            y = np.concatenate([self.y, y])
        kept = np.sort(priorities.argsort()[:_REPORT_ROWS])
        self.table = table.holding(rows.iloc[kept])
        self.y, self.priorities = y[kept], priorities[kept]


def _with_outcomes(
    model: Classifier | Regressor, data: Path, given: cells.Dialect
) -> Iterator[tuple[Table, Outcomes]]:
    """A few rows' inputs and outcomes at a time. A missing outcome is NaN or None."""
    dialect = model.dialect or cells.Dialect()
    dialect = replace(dialect, decimal=given.decimal or dialect.decimal)
    for batch in read_batches(data, replace(given, missing=dialect.missing)):
        frame = batch.frame
        names = [
            spelled_as(name, frame.columns, str(data), batch.hint) for name in model.target_names_
        ]
        if isinstance(model, Classifier):
            y = _known_labels(dialect.blanked(frame[names[0]]), model.classes_)
        else:
            y = model.fitted_.targets.read(frame[names], dialect).to_numpy()
            check_no_totals(frame, y[:, 0])
        for start in range(0, len(frame), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            yield inputs_of(model, batch.holding(frame.iloc[rows]), given.decimal), y[rows]


def _known_labels(values: pd.Series, classes: Labels) -> Labels:
    """The model's own label for each cell. One that it never saw stays, for scoring to name."""
    exact_case, real = cells.case_matters(pd.Series(classes)), set(map(str, classes))
    own_codes, own_keys = cells.keys(pd.Series(classes), exact_case=exact_case, real=real)
    own = {own_keys[code]: label for code, label in zip(own_codes, classes.tolist(), strict=True)}
    codes, keys = cells.keys(values, exact_case=exact_case, real=real)
    return np.array([own.get(key, key or None) for key in keys], dtype=object)[codes]
