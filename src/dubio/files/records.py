"""Writing rows as JSON objects. What JSON cannot hold exactly becomes text."""

import json
import math
from collections.abc import Iterable, Iterator
from datetime import date, time
from typing import IO

import numpy as np
import pandas as pd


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
