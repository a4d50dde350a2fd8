"""Writing a table, a batch at a time. The file appears whole or not at all."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from dubio._base.arrays import Booleans
from dubio._base.output import PathLike, replacing
from dubio.files import cells
from dubio.files.reading import JSON_LINES, PARQUET

_FORMULA_STARTS = ("=", "+", "-", "@")
_PLAIN_NUMBER = r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$"
_DATE_FORMAT = "yyyy-mm-dd hh:mm:ss"
_SHEET_ROWS, _SHEET_CELL = 1_048_575, 32_767


def write_batches(path: PathLike, frames: Iterable[pd.DataFrame]) -> None:
    """The name's ending picks the format, and CSV is the default. "-" is standard output."""
    if str(path) == "-":
        _write_separated(sys.stdout.buffer, frames, ",")
        return
    suffixes = [suffix.lower() for suffix in Path(path).suffixes[-2:]] or [""]
    with replacing(path) as draft:
        if suffixes[-1] in PARQUET:
            _write_parquet(draft, frames)
        elif suffixes[-1] == ".xlsx":
            _write_sheet(draft, pd.concat(frames))
        else:
            _write_text(draft, frames, set(suffixes))


def _write_text(draft: Path, frames: Iterable[pd.DataFrame], suffixes: set[str]) -> None:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    with draft.open("wb") as raw, compr[infer_compression(draft.name)](raw, mode="w") as file:
        if suffixes.isdisjoint(JSON_LINES):
            _write_separated(file, frames, "\t" if ".tsv" in suffixes else ",")
            return
        options = {"lines": True, "double_precision": 15, "date_format": "iso"}
        for frame in filter(len, frames):
            file.write(frame.to_json(orient="records", **options).encode())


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
        values = pd.Series([_as_json(cell) for cell in pa.array(values).to_pylist()], dtype=object)
    texts = pa.array(values.astype("string[pyarrow]")).cast(pa.string())
    if (risky := _matches(texts, r"^[\s\p{Z}]*[-=+@]|^[\t\r]")).any():
        risky &= ~_matches(texts, _PLAIN_NUMBER)  # Spares most numbers the slower, full reading.
    if not risky.any():
        return texts
    escaped = texts.to_numpy(zero_copy_only=False)
    escaped[risky] = [_escaped(text) for text in escaped[risky]]
    return pa.array(escaped, pa.string())


def _as_json(cell: object) -> object:
    """Lists and records in full, and bytes in hexadecimal."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=str, ensure_ascii=False)
    return cell.hex() if isinstance(cell, bytes) else cell


def _matches(texts: pa.Array, pattern: str) -> Booleans:
    found = compute.match_substring_regex(texts, pattern).fill_null(False)
    return np.array(found.to_numpy(zero_copy_only=False))


def _escaped(value: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell. Numbers need none."""
    if cells.is_number(value.strip()):
        return value
    runs = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if runs else value


def _write_parquet(draft: Path, frames: Iterable[pd.DataFrame]) -> None:
    import pyarrow.parquet

    tables = (pa.Table.from_pandas(_one_type_each(f), preserve_index=False) for f in frames)
    first = next(tables).replace_schema_metadata()
    with pyarrow.parquet.ParquetWriter(draft, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.select(first.column_names).cast(first.schema))


def _one_type_each(frame: pd.DataFrame) -> pd.DataFrame:
    """A workbook's column can mix numbers and text, which Parquet's cannot."""
    loose = {name: own.replace("", None) for name, own in frame.items() if own.dtype == object}
    for name, values in loose.items():
        if pd.api.types.infer_dtype(values) in ("mixed", "mixed-integer", "empty"):
            loose[name] = values.astype("string")
    return frame.assign(**loose)


def _write_sheet(draft: Path, frame: pd.DataFrame) -> None:
    if len(frame) > _SHEET_ROWS:
        raise ValueError(
            f"a sheet holds {_SHEET_ROWS:,} rows, not {len(frame):,}: use CSV or Parquet"
        )
    from xlsxwriter import Workbook

    options = {
        "constant_memory": True,
        "remove_timezone": True,
        "default_date_format": _DATE_FORMAT,
    }
    with Workbook(draft, options) as book:
        sheet = book.add_worksheet()
        for row, record in enumerate([frame.columns, *frame.itertuples(index=False)]):
            for column, value in enumerate(record):
                if isinstance(value, str) and len(value) > _SHEET_CELL:
                    raise ValueError(
                        f"row {row} has a cell too long for a sheet: use CSV or Parquet"
                    )
                if isinstance(value, str | list | dict) or value in (float("inf"), -float("inf")):
                    sheet.write_string(row, column, str(value))
                elif pd.notna(value):
                    sheet.write(row, column, value)
