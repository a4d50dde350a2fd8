"""Writing a workbook. What a cell cannot hold exactly becomes text."""

import math
from collections.abc import Iterable
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dubio.files.records import as_text, flattened

if TYPE_CHECKING:
    from xlsxwriter.worksheet import Worksheet

_DATE_FORMAT = "yyyy-mm-dd hh:mm:ss"
_MAX_ROWS, _MAX_CELL = 1_048_575, 32_767
_MAX_WHOLE = 10**15  # A spreadsheet keeps 15 digits.
_FIRST_DAY = date(1900, 3, 1)  # Spreadsheets disagree on earlier days, or have none.


class _AllDigits(float):
    """xlsxwriter formats a number to 16 digits, where a float needs up to 17."""

    def __format__(self, _: str) -> str:
        return repr(float(self)).removesuffix(".0")


def write_sheet(draft: Path, frames: Iterable[pd.DataFrame]) -> None:
    """Its working files go beside `draft`, whose folder the caller removes."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    options = {"constant_memory": True, "default_date_format": _DATE_FORMAT, "tmpdir": draft.parent}
    try:
        with Workbook(draft, options) as book:
            _fill(book.add_worksheet(), frames)
    except FileCreateError as error:
        raise OSError(f"cannot write {draft.name}: {error}") from None


def _fill(sheet: "Worksheet", frames: Iterable[pd.DataFrame]) -> None:
    row = 0
    for number, frame in enumerate(frames):
        header = [tuple(frame.columns)] if number == 0 else []
        if row + len(header) + len(frame) > _MAX_ROWS + 1:
            raise ValueError(f"a sheet holds only {_MAX_ROWS:,} rows: use CSV or Parquet")
        columns = (values.tolist() for _, values in frame.items())
        for record in (*header, *zip(*columns, strict=True)):
            for column, cell in enumerate(map(_as_cell, record)):
                if isinstance(cell, str) and len(cell) > _MAX_CELL:
                    raise ValueError(
                        f"row {row} has a cell too long for a sheet: use CSV or Parquet"
                    )
                # `write` would take some text for a formula or a link.
                write = sheet.write_string if isinstance(cell, str) else sheet.write
                write(row, column, cell)
            row += 1


def _as_cell(value: object) -> object:
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    match value:
        case str() | bool():
            return value
        case float() if math.isnan(value):
            return None
        case float() if math.isfinite(value):
            return _AllDigits(value)
        case int() if abs(value) < _MAX_WHOLE:
            return value
        case Decimal() if Decimal(f"{value:.15g}") == value:
            return _AllDigits(value)
        case np.number() | np.bool_():
            return _as_cell(value.item())
        case datetime():
            is_held = _is_plain(value) and value.date() >= _FIRST_DAY
            return value if is_held else as_text(value)
        case date() if value >= _FIRST_DAY:
            return value
        case time() if _is_plain(value):
            return value
    return as_text(flattened(value))


def _is_plain(moment: datetime | time) -> bool:
    """Whether it has no zone, and nothing finer than a millisecond."""
    finer = moment.microsecond % 1000 or getattr(moment, "nanosecond", 0)
    return moment.tzinfo is None and not finer
