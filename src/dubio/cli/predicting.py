"""`dubio predict`."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from dubio._base.checks import check_level, listed
from dubio.cli.cluster import scored_pieces
from dubio.files.cells import Dialect
from dubio.files.reading import read_batches
from dubio.files.table import Table
from dubio.files.writing import write_batches
from dubio.tabular.estimators import AnyEstimator


def predict_file(
    model: AnyEstimator,
    data: Path,
    output: Path,
    level: float,
    scheduler: str | None,
    dialect: Dialect,
) -> None:
    check_level(level, "--level")
    score = partial(with_predictions, level=level, decimal=dialect.decimal)
    dialect = replace(dialect, missing=model.fitted_.encoder.dialect.missing)
    if scheduler is None:
        with closing(read_batches(data, dialect)) as batches:
            write_batches(output, (score(model, batch) for batch in batches))
    else:
        write_batches(output, scored_pieces(scheduler, model, data, score))


def with_predictions(
    model: AnyEstimator, batch: Table, level: float, decimal: str | None
) -> pd.DataFrame:
    rows = batch.frame
    added = model.predict_frame(inputs_of(model, batch, decimal), level).set_axis(rows.index)
    if taken := [name for name in added if name in rows]:
        raise ValueError(
            f"the table already has {listed(taken)}, which predictions would replace; "
            "rename or remove them"
        )
    return pd.concat([rows, added], axis=1)


def inputs_of(model: AnyEstimator, batch: Table, decimal: str | None) -> Table:
    """With the user's `--decimal`. A model fitted on a bare array takes all but the target."""
    frame = batch.frame
    if not hasattr(model, "feature_names_in_"):
        frame = frame.drop(columns=model.target_names_, errors="ignore")
    # With no header, a file holds either the inputs alone or all of training's columns.
    named = batch.named or frame.shape[1] != model.n_features_in_
    return replace(batch, frame=frame, named=named, decimal=decimal)
