"""NumPy, pandas and polars tables, and batches from a file, as one type."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.arrays import TensorLike
from dubio._base.checks import check_columns, listed

MAX_COLUMNS = 10_000
_WRAPPER_KEYS = ("data", "records", "results", "rows")


@dataclass(frozen=True, eq=False)
class Table:
    """A frame with text for column names, and what is known about how its cells were written.

    Columns that came without names are called x0, x1, ... `separator` is that of a text file, and
    `decimal` is the decimal mark if the user named one for this table. `hint` says where else
    to look for a column that is missing.
    """

    frame: pd.DataFrame
    named: bool = True
    separator: str | None = None
    decimal: str | None = None
    hint: str = ""
    dates: pd.Series | None = None  # Those that indexed the rows, under the frame's own index.

    def holding(self, frame: pd.DataFrame) -> Self:
        """Other rows or columns from the same source."""
        return replace(self, frame=frame)


Record: TypeAlias = Mapping[str, object]
TableLike: TypeAlias = Table | pd.DataFrame | pd.Series | Record | Sequence[Record] | TensorLike


def as_table(X: TableLike) -> Table:
    if isinstance(X, Table):
        own = as_table(X.frame).frame
        dates = None if X.dates is None else X.dates.loc[X.frame.index].set_axis(own.index)
        return replace(X, frame=own, dates=dates)
    if scipy.is_sparse(X):
        _check_width(np.shape(X)[-1])  # type: ignore[arg-type]
        X = scipy.sparse.coo_array(X).toarray()
    if type(X) is pd.DataFrame and _needs_nothing(X):
        return Table(X)
    given = X.to_pandas() if hasattr(X, "to_pandas") else X
    if isinstance(given, pd.Series):
        given = _frame_of_series(given)
    elif isinstance(given, np.ndarray) and given.dtype.names:
        given = pd.DataFrame(given)
    elif isinstance(given, Mapping) or _holds_records(given):
        given = frame_of_records(given, "X").infer_objects()
    frame = pd.DataFrame(
        given if isinstance(given, pd.DataFrame) else _as_matrix(given), copy=False
    )
    n_columns = frame.shape[1]
    if n_columns == 0:
        raise ValueError(
            f"found 0 feature(s) (shape={frame.shape}) while a minimum of 1 is required."
        )
    _check_width(n_columns)
    named = list(frame.columns) != list(range(n_columns))
    names = [str(name) if named else f"x{name}" for name in frame.columns]
    frame.columns = pd.Index(names, dtype=object)
    check_distinct(frame.columns, "the table")
    is_dated = isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex)
    dates = pd.Series(frame.index) if is_dated else None
    # Errors name rows by the index, so a batch from a file keeps its row numbers.
    if frame.index.dtype.kind != "i" or not frame.index.is_monotonic_increasing:
        frame.index = pd.RangeIndex(len(frame))
    return Table(frame, named, dates=dates)


def _needs_nothing(frame: pd.DataFrame) -> bool:
    """Building a frame takes longer than a compact model takes over a row."""
    names, index = frame.columns, frame.index
    are_texts = 0 < len(names) <= MAX_COLUMNS and all(type(name) is str for name in names.tolist())
    return (
        are_texts and names.is_unique and index.dtype.kind == "i" and index.is_monotonic_increasing
    )


def _check_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"the table has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}")


def frame_of_records(records: object, source: str) -> pd.DataFrame:
    """From one record, a list of them, or a mapping from each name to a whole column."""
    if isinstance(records, Mapping) and {"columns", "data"} <= records.keys():
        return pd.DataFrame(records["data"], columns=records["columns"], dtype=object)
    if isinstance(records, Mapping):
        # {"data": [{...}, {...}], "count": 2} wraps a table.
        keys = records.keys() if len(records) == 1 else records.keys() & _WRAPPER_KEYS
        records = next((records[key] for key in keys if _holds_records(records[key])), records)
    if isinstance(records, Mapping):
        is_column = [
            isinstance(v, Collection) and not isinstance(v, str | bytes) for v in records.values()
        ]
        if is_column and all(is_column):
            return _frame_of_columns(records, source)
        records = [records]
    if not isinstance(records, Sequence) or not all(
        isinstance(r, Mapping | pd.Series) for r in records
    ):
        raise ValueError(f"{source} must hold one record of names and values, or a list of them")
    frame = pd.DataFrame([dict(record) for record in records], dtype=object)
    for _, names in frame.columns.groupby(frame.columns.map(lambda n: _name_key(str(n)))).items():
        if len(names) > 1 and frame[names].notna().sum(axis=1).max() == 1:
            raise ValueError(f"{source} spells one name in several ways: {listed(list(names))}")
    return frame


def _frame_of_columns(columns: Mapping[str, Collection[object]], source: str) -> pd.DataFrame:
    if len({len(values) for values in columns.values()}) > 1:
        raise ValueError(f"the columns of {source} differ in length")
    return pd.DataFrame(dict(columns), dtype=object).reset_index(drop=True)


def _holds_records(X: object) -> bool:
    return isinstance(X, list | tuple) and bool(X) and isinstance(X[0], Mapping | pd.Series)


def _frame_of_series(values: pd.Series) -> pd.DataFrame:
    """A row of a frame has names for its index. Any other Series is a column."""
    if len(values) and all(isinstance(label, str) for label in values.index):
        return pd.DataFrame([values.to_dict()])
    return values.to_frame(values.name if isinstance(values.name, str) else 0)


def check_distinct(names: pd.Index, source: str) -> None:
    if names.has_duplicates:
        twice = listed(list(names[names.duplicated()].unique()))
        raise ValueError(f"{source} has more than one column named {twice}; rename or drop one")


def as_targets(y: TableLike) -> pd.DataFrame:
    """A frame of its own, with one column for each target. Unnamed ones are y, or y0, y1, ..."""
    given = y.to_pandas() if hasattr(y, "to_pandas") else y
    if isinstance(given, pd.Series):
        given = given.to_frame(given.name if isinstance(given.name, str) else "y")
    elif not isinstance(given, pd.DataFrame | Mapping):
        values = _as_array(given)
        if values.dtype.names:
            raise ValueError(
                f"y has the fields {listed(values.dtype.names)}, as a survival outcome does, but "
                "censoring is not modelled; for several targets, pass a DataFrame"
            )
        values = np.atleast_1d(values)  # One record's outcome.
        if values.ndim > 2:
            raise ValueError(f"y must have shape [N] or [N, D]; got {list(values.shape)}")
        given = pd.DataFrame(values)
    table = as_table(given)
    targets = table.frame.copy()
    if any(dtype.kind == "c" for dtype in targets.dtypes):
        raise ValueError("Complex data not supported: y holds complex numbers")
    if not table.named:
        n_targets = targets.shape[1]
        targets.columns = ["y"] if n_targets == 1 else [f"y{i}" for i in range(n_targets)]
    return targets


def as_column(values: TensorLike, role: str, frame: pd.DataFrame) -> pd.Series:
    """One value for each row of `frame`, given as such or as the name of one of its columns."""
    if isinstance(values, str):
        check_columns([values], frame.columns, "the table")
        return frame[values]
    column = as_targets(values)
    if column.shape != (len(frame), 1):
        raise ValueError(
            f"{role} needs one value for each of {len(frame)} rows; got {column.shape}"
        )
    return column.iloc[:, 0].rename(role)


def check_same_order(X: object, values: object, role: str) -> None:
    """Rows are matched by position, which a pandas user may not expect after sorting one side."""
    if not isinstance(X, pd.DataFrame) or not isinstance(values, pd.Series | pd.DataFrame):
        return
    is_shuffled = len(X) == len(values) and X.index.isin(values.index).all()
    if is_shuffled and not X.index.equals(values.index):
        raise ValueError(
            f"{role} has the index of X in another order; pass {role}.loc[X.index] to match rows "
            f"by index, or {role}.to_numpy() to match them by position"
        )


def spelled_as(name: str, present: Collection[str], source: str, hint: str = "") -> str:
    """The one of `present` that is `name`, or differs from it only in letter case or blanks."""
    if name not in present:
        alike = [other for other in present if _name_key(other) == _name_key(name)]
        name = alike[0] if len(alike) == 1 else name
    check_columns([name], present, source, hint)
    return name


def _name_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _as_array(values: object) -> NDArray[np.generic]:
    """Like `np.asarray`, but a list that mixes numbers and text keeps its numbers."""
    if isinstance(values, Tensor):
        return values.detach().cpu().numpy()
    array = np.asarray(values)
    mixed = array.dtype.kind == "U" and isinstance(values, list | tuple)
    return np.array(values, dtype=object) if mixed else array


def _as_matrix(X: object) -> NDArray[np.generic]:
    if isinstance(X, str | bytes | PurePath):
        raise ValueError(
            f"X must be a table; got {str(X)[:40]!r}. Read a file with dubio.read_table, and JSON "
            "text with json.loads"
        )
    matrix = _as_array(X)
    if matrix.ndim == 1 and len(matrix) and all(isinstance(cell, str) for cell in matrix):
        return matrix[:, None]  # Texts, as a vectoriser takes them.
    if matrix.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns; got shape {list(matrix.shape)}. Reshape your "
            "data with X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row"
        )
    return matrix
