"""`dubio predict`."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dubio._base.checks import check_level, listed
from dubio.cli.cluster import scored_pieces
from dubio.files.cells import Dialect
from dubio.files.reading import read_batches
from dubio.files.writing import write_batches


def predict_file(
    model: Any, data: Path, output: Path, level: float, scheduler: str | None, decimal: str | None
) -> None:
    check_level(level, "--level")
    score = partial(with_predictions, level=level, decimal=Dialect(decimal).decimal)
    if scheduler is None:
        with closing(read_batches(data)) as batches:
            write_batches(output, (score(model, rows) for rows in batches))
    else:
        write_batches(output, scored_pieces(scheduler, model, data, score))


def with_predictions(
    model: Any, rows: pd.DataFrame, level: float, decimal: str | None
) -> pd.DataFrame:
    rows.attrs["decimal"] = decimal
    added = model.predict_frame(inputs_of(model, rows), level).set_axis(rows.index)
    if taken := [name for name in added if name in rows]:
        raise ValueError(
            f"the table already has {listed(taken)}, which predictions would replace; "
            "rename or remove them"
        )
    return pd.concat([rows, added], axis=1)


def inputs_of(model: Any, rows: pd.DataFrame) -> pd.DataFrame:
    """A model fitted on a bare array takes every column but the target, in order."""
    if hasattr(model, "feature_names_in_"):
        return rows
    return rows.drop(columns=model.target_names_, errors="ignore")
