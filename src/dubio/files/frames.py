"""NumPy, pandas and polars tables, as one pandas frame with text for column names."""

import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from dubio._base.checks import check_columns, listed

MAX_COLUMNS = 10_000


def as_frame(X: Any) -> tuple[pd.DataFrame, bool]:
    """The frame, and whether its columns came with names. Others are called x0, x1, ..."""
    if sparse.issparse(X):
        raise TypeError("sparse input is not supported: pass X.toarray()")
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    if not isinstance(X, pd.DataFrame):
        X = pd.DataFrame(_as_matrix(X), copy=False)
    if X.shape[1] == 0:
        raise ValueError(f"found 0 feature(s) (shape={X.shape}) while a minimum of 1 is required.")
    if X.shape[1] > MAX_COLUMNS:
        raise ValueError(f"the table has {X.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")
    named = list(X.columns) != list(range(X.shape[1]))
    names = [str(name) if named else f"x{i}" for i, name in enumerate(X.columns)]
    frame = pd.DataFrame(X, copy=False)
    frame.attrs = X.attrs
    frame.columns = pd.Index(names, dtype=object)
    # Errors name rows by the index, so a batch from a file keeps its row numbers.
    if frame.index.dtype.kind != "i" or not frame.index.is_monotonic_increasing:
        frame.index = pd.RangeIndex(len(frame))
    if frame.columns.has_duplicates:
        twice = list(frame.columns[frame.columns.duplicated()].unique())
        raise ValueError(f"more than one column is named {listed(twice)}; rename or drop one")
    return frame, named


def as_targets(y: Any) -> pd.DataFrame:
    """A frame of its own, with one column for each target. Unnamed ones are y, or y0, y1, ..."""
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    if isinstance(y, pd.Series):
        y = y.to_frame(y.name if isinstance(y.name, str) else "y")
    elif not isinstance(y, pd.DataFrame):
        y = as_array(y)
        if y.ndim not in (1, 2):
            raise ValueError(f"y must have shape [N] or [N, D]; got {list(y.shape)}")
        y = pd.DataFrame(y)
    targets, named = as_frame(y)
    if any(dtype.kind == "c" for dtype in targets.dtypes):
        raise ValueError("Complex data not supported: y holds complex numbers")
    if not named:
        targets.columns = [f"y{i}" if y.shape[1] > 1 else "y" for i in range(y.shape[1])]
    return targets.copy()


def as_column(values: Any, role: str, frame: pd.DataFrame) -> pd.Series | None:
    """One value for each row of `frame`, given as such or as the name of one of its columns."""
    if values is None:
        return None
    if isinstance(values, str):
        check_columns([values], frame.columns, "the table")
        return frame[values]
    column = as_targets(values)
    if column.shape != (len(frame), 1):
        raise ValueError(
            f"{role} needs one value for each of {len(frame)} rows; got {column.shape}"
        )
    return column.iloc[:, 0].rename(role)


def spelled_as(name: str, present: Collection[str], source: str) -> str:
    """The one of `present` that is `name`, or differs from it only in letter case or blanks."""
    if name not in present:
        alike = [other for other in present if _name_key(other) == _name_key(name)]
        name = alike[0] if len(alike) == 1 else name
    check_columns([name], present, source)
    return name


def _name_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def as_array(values: Any) -> Any:
    """Like `np.asarray`, but a list that mixes numbers and text keeps its numbers."""
    if isinstance(values, Tensor):
        return values.detach().cpu().numpy()
    array = np.asarray(values)
    mixed = array.dtype.kind == "U" and isinstance(values, list | tuple)
    return np.array(values, dtype=object) if mixed else array


def _as_matrix(X: Any) -> Any:
    matrix = as_array(X)
    if matrix.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns; got shape {list(matrix.shape)}. Reshape your "
            "data with X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row"
        )
    return matrix
