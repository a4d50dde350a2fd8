"""Files whose rows come with outcomes, and the commands that learn from them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dubio._base.arrays import Labels
from dubio.cli.display import say
from dubio.cli.predicting import inputs_of
from dubio.evaluation.scores import Outcomes
from dubio.files import cells
from dubio.files.reading import read_batches
from dubio.files.table import Table, spelled_as
from dubio.files.totals import check_no_totals
from dubio.tabular.estimators import AnyEstimator
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.regressor import Regressor
from dubio.tabular.fitting.fitted import Fitted
from dubio.tabular.targets.labels import as_binary


def calibrated(model: AnyEstimator, purpose: str) -> Classifier | Regressor:
    if not isinstance(model, Classifier | Regressor):
        raise ValueError(
            f"a plausibility model has no intervals or sets to {purpose}; use dubio predict"
        )
    return model


def calibrate_file(
    model: Classifier | Regressor, data: Path, output: Path, by: str | None, dialect: cells.Dialect
) -> None:
    table, y = _whole(model, data, dialect)
    model.calibrate(table, y, by=by and spelled_as(by, table.frame.columns, str(data)))
    model.save(output)
    say(f"Calibrated on {_n_known(y):,} rows. Saved to {output}")


def update_file(
    model: Classifier | Regressor, data: Path, output: Path, dialect: cells.Dialect
) -> None:
    table, y = _whole(model, data, dialect)
    before = model.rows_.get("updated", 0)
    n_new = model.update(table, y).rows_.get("updated", 0) - before
    model.save(output)
    skipped = {"that it had seen": _n_known(y) - n_new, "with no outcome": len(y) - _n_known(y)}
    remarks = "".join(f" Skipped {count:,} {why}." for why, count in skipped.items() if count)
    say(f"Learned from {n_new:,} rows.{remarks} Saved to {output}")


def is_known(y: Outcomes) -> np.ndarray:
    return pd.DataFrame(y).notna().all(axis=1).to_numpy()


def _n_known(y: Outcomes) -> int:
    return int(is_known(y).sum())


def _whole(
    model: Classifier | Regressor, data: Path, dialect: cells.Dialect
) -> tuple[Table, Outcomes]:
    tables, outcomes = zip(*with_outcomes(model, data, dialect), strict=True)
    return tables[0].holding(pd.concat(own.frame for own in tables)), np.concatenate(outcomes)


def with_outcomes(
    model: Classifier | Regressor, data: Path, given: cells.Dialect, *, may_lack: bool = False
) -> Iterator[tuple[Table, Outcomes]]:
    """A few rows' inputs and outcomes at a time. A missing outcome is NaN or None."""
    dialect = model.dialect or cells.Dialect()
    dialect = replace(dialect, decimal=given.decimal or dialect.decimal)
    for batch in read_batches(data, replace(given, missing=dialect.missing)):
        frame = batch.frame
        try:
            names = [
                spelled_as(name, frame.columns, str(data), batch.hint)
                for name in model.target_names_
            ]
        except ValueError:
            if not may_lack:
                raise
            y: Outcomes = np.full(len(frame), np.nan)
        else:
            y = _read(model, frame, names, dialect)
        for start in range(0, max(len(frame), 1), Fitted.chunk_rows):
            rows = slice(start, start + Fitted.chunk_rows)
            yield inputs_of(model, batch.holding(frame.iloc[rows]), given.decimal), y[rows]


def _read(
    model: Classifier | Regressor, frame: pd.DataFrame, names: list[str], dialect: cells.Dialect
) -> Outcomes:
    if isinstance(model, Classifier) and len(names) > 1:
        return as_binary(frame[names].apply(dialect.blanked)).to_numpy()
    if isinstance(model, Classifier):
        return _known_labels(dialect.blanked(frame[names[0]]), model.classes_)
    y = model.fitted_.targets.read(frame[names], dialect).to_numpy()
    check_no_totals(frame, y[:, 0])
    return y


def _known_labels(values: pd.Series, classes: Labels) -> Labels:
    """The model's own label for each cell. One that it never saw stays, for scoring to name."""
    exact_case, real = cells.case_matters(pd.Series(classes)), set(map(str, classes))
    own_codes, own_keys = cells.keys(pd.Series(classes), exact_case=exact_case, real=real)
    own = {own_keys[code]: label for code, label in zip(own_codes, classes.tolist(), strict=True)}
    codes, keys = cells.keys(values, exact_case=exact_case, real=real)
    return np.array([own.get(key, key or None) for key in keys], dtype=object)[codes]
