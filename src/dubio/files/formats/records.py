"""Rows as JSON objects. What JSON cannot hold exactly is written as text."""

import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from datetime import date, time
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from dubio.files.formats.grids import BATCH_BYTES, batch_rows
from dubio.files.formats.text import explained, lines_of
from dubio.files.table import Table, frame_of_records

JSON_LINES = (".jsonl", ".ndjson")
JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
MAX_DOCUMENT = 100_000_000  # Characters. One document is parsed whole, in ten times the memory.
_PYTHON_OVERHEAD = 4  # How many times its text a parsed record takes, over what other batches do.


def read_records(blocks: Iterator[str], source: Path) -> Iterator[Table]:
    """One object a line, or else one document: an object or an array of them."""
    start = next(blocks)
    blocks = chain([start], blocks)
    if _holds_lines(start):
        names = pd.Index([], dtype=object)
        for records in _batches_of_lines(lines_of(blocks, source), source):
            frame = frame_of_records(records, str(source))
            names = names.union(frame.columns, sort=False)
            yield Table(frame.reindex(columns=names).astype(object))
        return
    text = io.StringIO()
    for block in blocks:
        if text.write(block) and text.tell() > MAX_DOCUMENT:
            raise ValueError(
                f"{source} is one JSON document of over {MAX_DOCUMENT:,} characters, the limit; "
                "save it as JSON Lines, with one object on each line"
            )
    with explained(source, "JSON", ValueError, RecursionError):
        document = json.loads(text.getvalue())
    frame = frame_of_records(document, str(source))
    size = batch_rows(frame.shape[1])
    for row in range(0, max(len(frame), 1), size):
        yield Table(frame.iloc[row : row + size])


def _holds_lines(start: str) -> bool:
    """Whether an object fills the first line, and another begins the next."""
    return re.match(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", start) is not None


def _batches_of_lines(lines: Iterator[str], source: Path) -> Iterator[list[object]]:
    records: list[object] = []
    size = 0
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"line {number} of {source} is not JSON: {cause}") from None
        size += _PYTHON_OVERHEAD * len(line)
        if len(records) == batch_rows(1) or size > BATCH_BYTES:
            yield records
            records, size = [], 0
    if records:
        yield records


def write_records(file: IO[bytes], frames: Iterable[pd.DataFrame], *, as_array: bool) -> None:
    """One object a line: bare, or in an array."""
    opening, between, closing = ("[\n", ",\n", "\n]\n") if as_array else ("", "\n", "\n")
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    started = False
    for frame in filter(len, frames):
        names = list(map(str, frame.columns))
        lines = (encode(dict(zip(names, row, strict=True))) for row in _rows(frame))
        file.write(((between if started else opening) + between.join(lines)).encode())
        started = True
    if started:
        file.write(closing.encode())
    elif as_array:
        file.write(b"[]\n")


def _rows(frame: pd.DataFrame) -> Iterator[tuple[object, ...]]:
    return zip(*(map(_as_json, values.tolist()) for _, values in frame.items()), strict=True)


def _as_json(cell: object) -> object:
    match cell:
        case float():
            return cell if math.isfinite(cell) else None if math.isnan(cell) else str(cell)
        case str() | int() | None:
            return cell
        case dict():
            return {str(key): _as_json(value) for key, value in cell.items()}
        case list() | tuple() | np.ndarray():
            return [_as_json(value) for value in cell]
        case np.number() | np.bool_():
            return _as_json(cell.item())
    return None if cell is pd.NA or cell is pd.NaT else as_text(cell)


def as_text(cell: object) -> str:
    """Times in ISO 8601, and bytes in hexadecimal."""
    if isinstance(cell, date | time):
        return cell.isoformat()
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def flattened(cell: object) -> object:
    """For a format with no lists, records or bytes, these as text, in full."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=as_text, ensure_ascii=False)
    return as_text(cell) if isinstance(cell, bytes) else cell
