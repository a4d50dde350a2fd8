"""`dubio predict`."""

from pathlib import Path
from typing import Any

import pandas as pd

from dubio.checks import check_level, listed
from dubio.tabular.reading import read_batches
from dubio.tabular.writing import write_batches


def predict_file(model: Any, data: Path, output: Path, level: float) -> None:
    check_level(level, "--level")
    write_batches(output, (with_predictions(model, rows, level) for rows in read_batches(data)))


def with_predictions(model: Any, rows: pd.DataFrame, level: float) -> pd.DataFrame:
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
