"""Workbooks. What a cell cannot hold exactly is written as text."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pandas as pd

from dubio._base.checks import listed
from dubio.files.cells import Dialect
from dubio.files.formats.grids import Row, table_batches
from dubio.files.formats.headers import find_header
from dubio.files.formats.records import as_text, flattened
from dubio.files.formats.text import explained
from dubio.files.table import Table

if TYPE_CHECKING:
    from openpyxl import Workbook as OpenBook
    from xlsxwriter.worksheet import Worksheet

_Item = TypeVar("_Item")

WORKBOOKS = (".xlsx", ".xlsm")
_MAX_SHARED_BYTES = 500_000_000  # A workbook's texts and styles are loaded whole.
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")  # As a carriage return is saved.
_DATE_FORMAT = "yyyy-mm-dd hh:mm:ss"
_MAX_ROWS, _MAX_CELL = 1_048_575, 32_767
_MAX_WHOLE = 10**15  # A spreadsheet keeps 15 digits.
_FIRST_DAY = date(1900, 3, 1)  # Spreadsheets disagree on earlier days, or have none.


def read_sheet(source: Path, dialect: Dialect) -> Iterator[Table]:
    """The sheet that the dialect names, or else the first visible one."""
    with ExitStack() as stack:
        book = stack.enter_context(_opened(source, saved_values=False))
        name = _chosen_sheet(book, dialect.sheet, source)
        others = [s.title for s in book.worksheets if s.title != name and _is_visible(s)]
        hint = f"--sheet picks another sheet than {name!r}: {listed(others)}" if others else ""
        saved = _saved_values(source, name, stack)
        try:
            header, rows = find_header(_rows(book, name, saved, source), source, dialect)
            is_notes = not any(
                column.is_telling and any(column.counts) for column in header.columns
            )
            if is_notes and dialect.sheet is None and any(_has_rows(book, own) for own in others):
                raise ValueError(f"the first sheet of {source} looks like notes, not like data")
            for frame in table_batches(rows, header, source, _as_frame):
                yield Table(frame, named=header.named, hint=hint)
        except ValueError as error:
            raise ValueError(f"{error}; {hint}" if hint else str(error)) from None


@contextmanager
def _opened(source: Path, *, saved_values: bool) -> Iterator["OpenBook"]:
    from openpyxl import load_workbook

    with source.open("rb") as file:
        # openpyxl warns of styles and extensions that it skips, which hold no values.
        with explained(source, "a workbook", Exception), warnings.catch_warnings(action="ignore"):
            parts = zipfile.ZipFile(file).infolist()
            size = sum(part.file_size for part in parts if "worksheets/" not in part.filename)
            if size > _MAX_SHARED_BYTES:
                raise ValueError(f"its texts take over {_MAX_SHARED_BYTES:,} bytes, the limit")
            book = load_workbook(file, read_only=True, data_only=saved_values, keep_links=False)
        yield book


def _is_visible(sheet: object) -> bool:
    return getattr(sheet, "sheet_state", "visible") == "visible"


def _chosen_sheet(book: "OpenBook", wanted: str | int | None, source: Path) -> str:
    names = [sheet.title for sheet in book.worksheets]
    visible = [sheet.title for sheet in book.worksheets if _is_visible(sheet)] or names
    by_key = {str(number): name for number, name in enumerate(visible, start=1)}
    by_key |= {name.strip().casefold(): name for name in names}
    found = (
        next(iter(visible), None) if wanted is None else by_key.get(str(wanted).strip().casefold())
    )
    if found is None:
        raise ValueError(f"{source} has no sheet {wanted!r}; --sheet takes one of {listed(names)}")
    return found


def _has_rows(book: "OpenBook", name: str) -> bool:
    return len(list(islice(_quietly(book[name].iter_rows()), 2))) > 1


def _saved_values(
    source: Path, name: str, stack: ExitStack
) -> Iterator[tuple[int, Sequence[object]]]:
    """The rows again, with each formula's last result. It opens only if a formula turns up."""
    sheet = stack.enter_context(_opened(source, saved_values=True))[name]
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), start=1):
        # An empty text is saved without a value too, but says that it is a text.
        yield number, ["" if c.value is None and c.data_type != "n" else c.value for c in row]


def _rows(
    book: "OpenBook", name: str, saved: Iterator[tuple[int, Sequence[object]]], source: Path
) -> Iterator[Row]:
    sheet = book[name]
    sheet.reset_dimensions()  # Some programs save the wrong size.
    n_zeros = 0
    has_results = False
    with explained(source, "a workbook", Exception):
        for number, row in enumerate(_quietly(sheet.iter_rows()), start=1):
            values = [cell.value for cell in row]
            formulas = [position for position, cell in enumerate(row) if cell.data_type == "f"]
            if formulas:
                values = list(next(own for at, own in _quietly(saved) if at == number))
            for position in formulas:
                if values[position] is None:
                    raise ValueError(_uncalculated(f"the formula in {row[position].coordinate}"))
                n_zeros += values[position] == 0
                has_results |= values[position] != 0
            yield number, number, [_as_value(value) for value in values]
        # Programs that cannot calculate save a zero for every formula.
        if n_zeros and not has_results:
            raise ValueError(_uncalculated("every formula shows zero, and so"))


def _quietly(items: Iterator[_Item]) -> Iterator[_Item]:
    """openpyxl warns as it reads, of rules and extensions that hold no values."""
    while True:
        with warnings.catch_warnings(action="ignore"):
            item = next(items, None)
        if item is None:
            return
        yield item


def _uncalculated(subject: str) -> str:
    return f"{subject} has no saved value; open and save it in a spreadsheet, or paste as values"


def _as_value(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_WHOLE:
        return int(value)
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
    return "" if value is None else value


def _as_frame(parts: Iterator[list[object]], width: int) -> pd.DataFrame:
    flat = np.array(list(chain.from_iterable(parts)), dtype=object)
    return pd.DataFrame(flat.reshape(-1, width), dtype=object)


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
            return None if value == "" else value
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
