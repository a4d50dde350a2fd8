"""`dubio predict`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dubio._base.checks import check_level, listed
from dubio.cli.answers import Asked
from dubio.cli.cluster import scored_pieces
from dubio.cli.watching import watched
from dubio.files.cells import Dialect
from dubio.files.reading import read_batches, read_cells
from dubio.files.table import Table, spelled_as
from dubio.files.writing import write_batches
from dubio.tabular.answering.predictor import Predictor
from dubio.tabular.answering.table_model import TableModel


def total_file(
    model: TableModel[Any], data: Path, output: Path, level: float, by: list[str], dialect: Dialect
) -> None:
    if not isinstance(model, Predictor):
        raise ValueError("a plausibility model has no intervals, so it takes no --total")
    check_level(level, "--level")
    table = read_cells(data, replace(dialect, missing=model.fitted_.encoder.dialect.missing))
    names = [spelled_as(name, table.frame.columns, str(data), table.hint) for name in by]
    totals = model.predict_total(inputs_of(model, table, dialect.decimal), names or None, level)
    write_batches(output, [totals.reset_index(allow_duplicates=True)])


def predict_file(
    model: TableModel[Any],
    data: Path,
    output: Path,
    asked: Asked,
    scheduler: str | None,
    dialect: Dialect,
) -> None:
    asked.check(model)
    score = partial(with_predictions, asked=asked, decimal=dialect.decimal)
    dialect = replace(dialect, missing=model.fitted_.encoder.dialect.missing)
    with closing(read_batches(data, dialect)) as batches:
        frames: Iterator[pd.DataFrame] = (score(model, batch) for batch in batches)
        if scheduler is not None:
            frames = scored_pieces(scheduler, model, data, score)
        if isinstance(model, Predictor):
            frames = watched(frames, partial(_unusual_columns, model, dialect.decimal))
        write_batches(output, frames)


def _unusual_columns(model: Predictor[Any], decimal: str | None, rows: pd.DataFrame) -> list[str]:
    """`rows` end in the columns that were added, of which the first is the first prediction."""
    inputs = rows.iloc[:, : rows.columns.get_loc(f"{model.target_names_[0]}_pred")]
    is_headless = list(inputs) == [f"x{place}" for place in range(inputs.shape[1])]
    return model.unusual_columns(inputs_of(model, Table(inputs, not is_headless), decimal))


def with_predictions(
    model: TableModel[Any], batch: Table, asked: Asked, decimal: str | None
) -> pd.DataFrame:
    rows = batch.frame
    added = asked.of(model, inputs_of(model, batch, decimal)).set_axis(rows.index)
    if taken := [name for name in added if name in rows]:
        raise ValueError(
            f"the table already has {listed(taken)}, which predictions would replace; "
            "rename or remove them"
        )
    return pd.concat([rows, added], axis=1)


def inputs_of(model: TableModel[Any], batch: Table, decimal: str | None) -> Table:
    """With the user's `--decimal`. A model fitted on a bare array takes all but the target."""
    frame = batch.frame
    if not hasattr(model, "feature_names_in_"):
        frame = frame.drop(columns=model.target_names_, errors="ignore")
    # With no header, a file holds either the inputs alone or all of training's columns.
    named = batch.named or frame.shape[1] != model.n_features_in_
    return replace(batch, frame=frame, named=named, decimal=decimal)
