"""Writing a table, a batch at a time. The file appears whole or not at all."""

import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from dubio.storage import PathLike, replacing
from dubio.tabular import cells
from dubio.tabular.reading import JSON_LINES, PARQUET

_FORMULA_STARTS = ("=", "+", "-", "@")
_SHEET_ROWS, _SHEET_CELL = 1_048_575, 32_767


def write_batches(path: PathLike, frames: Iterable[pd.DataFrame]) -> None:
    """The name's ending picks the format, and CSV is the default. "-" is standard output."""
    if str(path) == "-":
        _write_separated(sys.stdout, frames, ",")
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

    with draft.open("wb") as raw:
        packing = infer_compression(draft.name)
        packed = compr[packing](raw, mode="w")
        with io.TextIOWrapper(packed, encoding="utf-8", newline="") as file:
            if suffixes.isdisjoint(JSON_LINES):
                _write_separated(file, frames, "\t" if ".tsv" in suffixes else ",")
                return
            for frame in filter(len, frames):
                frame.to_json(
                    file, orient="records", lines=True, double_precision=15, date_format="iso"
                )


def _write_separated(file: IO[str], frames: Iterable[pd.DataFrame], separator: str) -> None:
    for number, frame in enumerate(frames):
        safe = pd.DataFrame({i: _as_text(values) for i, (_, values) in enumerate(frame.items())})
        header = [_escaped(name) for name in frame.columns] if number == 0 else False
        safe.to_csv(file, sep=separator, header=header, index=False, lineterminator="\r\n")


def _as_text(values: pd.Series) -> pd.Series:
    if values.dtype.kind not in "OU":
        return values
    risky = values.astype("string[pyarrow]").str.contains(r"^\s*[-=+@]|^[\t\r]", na=False)
    if not risky.any():
        return values
    values = values.astype(object)
    return values.mask(risky, values[risky].map(_escaped))


def _escaped(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell. Numbers need none."""
    if not isinstance(value, str) or cells.is_number(value.strip()):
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
    loose = {
        name: values.replace("", None) for name, values in frame.items() if values.dtype == object
    }
    for name, values in loose.items():
        if pd.api.types.infer_dtype(values) in ("mixed", "mixed-integer", "empty"):
            loose[name] = values.astype("string")
    return frame.assign(**loose)


def _write_sheet(draft: Path, frame: pd.DataFrame) -> None:
    if len(frame) > _SHEET_ROWS:
        raise ValueError(
            f"a sheet holds {_SHEET_ROWS:,} rows, not {len(frame):,}: write Parquet or CSV"
        )
    from xlsxwriter import Workbook

    options = {
        "constant_memory": True,
        "remove_timezone": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
    }
    with Workbook(draft, options) as book:
        sheet = book.add_worksheet()
        for row, record in enumerate([frame.columns, *frame.itertuples(index=False)]):
            for column, value in enumerate(record):
                if isinstance(value, str) and len(value) > _SHEET_CELL:
                    raise ValueError(
                        f"row {row} has a cell too long for a sheet: write Parquet or CSV"
                    )
                if isinstance(value, str | list | dict) or value in (float("inf"), -float("inf")):
                    sheet.write_string(row, column, str(value))
                elif pd.notna(value):
                    sheet.write(row, column, value)
