"""Writing a table, a batch at a time. The file appears whole or not at all."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from dubio._base.arrays import Booleans
from dubio._base.output import PathLike, replacing
from dubio.files import cells
from dubio.files.formats.parquet import PARQUET, write_parquet
from dubio.files.formats.records import JSON_LINES, flattened, write_records
from dubio.files.formats.sheets import write_sheet

_FORMULA_STARTS = ("=", "+", "-", "@")
_PLAIN_NUMBER = r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$"
_TEXT = (".csv", ".tsv", ".txt", ".json", *JSON_LINES)


def write_batches(path: PathLike, frames: Iterable[pd.DataFrame]) -> None:
    """The name's ending picks the format. With none, or as "-" for standard output, it is CSV."""
    frames = _in_one_order(frames)
    if str(path) == "-":
        _write_separated(sys.stdout.buffer, frames, ",")
        return
    ending = _ending(Path(path))
    with replacing(path) as draft:
        if ending in PARQUET:
            write_parquet(draft, frames)
        elif ending == ".xlsx":
            write_sheet(draft, frames)
        else:
            _write_text(draft, frames, ending)


def _ending(path: Path) -> str:
    """The one that names the format, before any that names a compression."""
    from fsspec.utils import infer_compression

    compressed = infer_compression(path.name) is not None
    ending = Path(path.stem if compressed else path.name).suffix.lower()
    if ending not in ("", *_TEXT) and (compressed or ending not in (*PARQUET, ".xlsx")):
        raise ValueError(
            f"cannot tell a format from the name {path.name}: end it in .parquet, .xlsx, or one "
            f"of {', '.join(_TEXT)}, which may be followed by .gz or the like"
        )
    return ending


def _in_one_order(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """With the first batch's columns, since a folder's files may each have their own order."""
    names = None
    for frame in frames:
        names = frame.columns if names is None else names
        if len(late := frame.columns.difference(names)):
            raise ValueError(
                f"the column {late[0]!r} is in some files or rows, but not in the first"
            )
        absent = dict.fromkeys(names.difference(frame.columns))
        yield frame if frame.columns.equals(names) else frame.assign(**absent)[names]


def _write_text(draft: Path, frames: Iterable[pd.DataFrame], ending: str) -> None:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    with draft.open("wb") as raw, compr[infer_compression(draft.name)](raw, mode="w") as file:
        if ending in (".json", *JSON_LINES):
            write_records(file, frames, as_array=ending == ".json")
        else:
            _write_separated(file, frames, "\t" if ending == ".tsv" else ",")


def _write_separated(file: IO[bytes], frames: Iterable[pd.DataFrame], separator: str) -> None:
    from pyarrow import csv

    for number, frame in enumerate(frames):
        header = [pa.array([_escaped(name)]) for name in frame.columns]
        rows = [_as_cells(values) for _, values in frame.items()]
        for columns in [header, rows] if number == 0 else [rows]:
            # Arrow quotes all text or none.
            texts = (column for column in columns if column.type == pa.string())
            quoted = any(_matches(text, f'["\\r\\n{separator}]').any() for text in texts)
            style = "needed" if quoted else "none"
            options = csv.WriteOptions(
                include_header=False, delimiter=separator, quoting_style=style
            )
            # Arrow's writer emits stray bytes for an empty chunk.
            table = pa.table(columns, names=list(frame.columns)).combine_chunks()
            csv.write_csv(table, file, options)


def _as_cells(values: pd.Series) -> pa.Array:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    if values.dtype.kind in "iu":
        return pa.array(values)
    if values.dtype.kind == "f":
        # Ids kept as floats would otherwise be written with an exponent.
        numbers = values.to_numpy(float, na_value=0)
        whole = ((numbers == numbers.round()) & (abs(numbers) < 2**53)).all()
        return pa.array(values).cast(pa.int64()) if whole else pa.array(values)
    if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.kind in "OSV":
        values = pd.Series([flattened(cell) for cell in pa.array(values).to_pylist()], dtype=object)
    elif values.dtype == object:
        values = pd.Series(list(map(flattened, values)), dtype=object)
    texts = pa.array(values.astype("string[pyarrow]")).cast(pa.string())
    if (risky := _matches(texts, r"^[\s\p{Z}]*[-=+@]|^[\t\r]")).any():
        risky &= ~_matches(texts, _PLAIN_NUMBER)  # Spares most numbers the slower, full reading.
    if not risky.any():
        return texts
    escaped = texts.to_numpy(zero_copy_only=False)
    escaped[risky] = [_escaped(text) for text in escaped[risky]]
    return pa.array(escaped, pa.string())


def _matches(texts: pa.Array, pattern: str) -> Booleans:
    found = compute.match_substring_regex(texts, pattern).fill_null(False)
    return np.array(found.to_numpy(zero_copy_only=False))


def _escaped(value: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell. Numbers need none."""
    if cells.is_number(value.strip()):
        return value
    runs = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if runs else value
