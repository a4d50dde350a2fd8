"""Which row of a sheet or a CSV holds the names."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path

import pandas as pd

from dubio.files import cells
from dubio.files.formats.grids import BATCH_BYTES, Row, is_blank
from dubio.files.table import MAX_COLUMNS, check_distinct

_TOP_ROWS, _COMPARED_COLUMNS = 100, 50
_NEARLY_ALL = 0.9
_ORDER_BY_CHANCE = 8  # Fewer numbers than this may rise from left to right by chance.
_PYTHON_OPTION = "in Python, dubio.Dialect(header=...)"


@dataclass(frozen=True)
class TopCells:
    """The first cells of a column, which show what the others should be like."""

    counts: Counter[str]

    @cached_property
    def holds_numbers(self) -> bool:
        n_numbers = sum(n for text, n in self.counts.items() if cells.is_number(text))
        has_digits = any(map(_is_figure, self.counts))
        return has_digits and n_numbers >= _NEARLY_ALL * self.counts.total()

    @property
    def is_telling(self) -> bool:
        """Whether it holds numbers, or a few values that repeat."""
        n_singles = sum(n == 1 for n in self.counts.values())
        return self.holds_numbers or n_singles < (1 - _NEARLY_ALL) * self.counts.total()

    def suits(self, cell: object) -> bool:
        text = str(cell).strip()
        return cells.is_number(text) if self.holds_numbers else text in self.counts


@dataclass(frozen=True)
class Header:
    """`names` ends at the last named column, and is "" for an unnamed one before that."""

    names: list[str]
    columns: list[TopCells]
    named: bool = True


def find_header(
    rows: Iterator[Row], source: Path, dialect: cells.Dialect
) -> tuple[Header, Iterator[Row]]:
    """The header, and the rows below it. A row of data is never taken for one in silence."""
    wanted = dialect.header_row
    top = _top_rows(row for row in rows if row[1] >= (wanted or 1))
    filled = [sum(not is_blank([cell]) for cell in record) for _, _, record in top]
    if not any(filled):
        raise ValueError(f"{source} is empty" + (f" from row {wanted} on" if wanted else ""))
    if max(filled) > MAX_COLUMNS:
        raise ValueError(f"{source} has {max(filled):,} columns; the limit is {MAX_COLUMNS:,}")
    if not dialect.has_header:
        width = max(len(_names(record)) for _, _, record in top)
        names = [f"x{position}" for position in range(width)]
        return Header(names, _columns(top, width), named=False), chain(top, rows)
    position = 0 if wanted else _below_title(top, filled)
    names = _names(top[position][2])
    if not names:
        raise ValueError(f"row {wanted} of {source} is empty, so it cannot be the header")
    body = top[position + 1 :]
    below = next((i for i, row in enumerate(body) if not is_blank(row[2])), len(body))
    columns = _columns(body[below + 1 :], len(names))
    # After an empty row, one word is enough to show that the row above was a title.
    has_second = below < len(body) and _is_second_header(
        body[below][2], columns, dialect, 1 if below else 2
    )
    line = top[position][0]
    if wanted is None and has_second:
        raise ValueError(
            f"{source} has two header rows; pass --header {line} or --header {body[below][0]} "
            f"to say which of them holds the names; the other is skipped ({_PYTHON_OPTION})"
        )
    body = body[below + 1 :] if has_second else body
    columns = _columns(body, len(names))
    if wanted is None and _is_data(names, columns):
        raise ValueError(
            f"row {line} of {source} looks like data rather than names; pass --no-header, or "
            f"--header {line} if those are the names ({_PYTHON_OPTION})"
        )
    check_distinct(pd.Index([name for name in names if name]), str(source))
    return Header(names, columns), chain(body, rows)


def _top_rows(rows: Iterator[Row]) -> list[Row]:
    top = []
    size = 0
    for row in islice(rows, _TOP_ROWS):
        top.append(row)
        size += sum(len(str(cell)) for cell in row[2])
        if size > BATCH_BYTES:
            break
    return top


def _below_title(top: list[Row], filled: list[int]) -> int:
    """The first row that is more than half as full as the fullest."""
    position = next(i for i, count in enumerate(filled) if count > max(filled) / 2)
    if position:
        above, own = _names(top[position - 1][2]), _names(top[position][2])
        if len(above) >= len(own) and not above[0]:
            return position - 1  # The first columns are an unnamed index.
    return position


def _names(record: Sequence[object]) -> list[str]:
    names = [" ".join(str(cell).split()) for cell in record]
    while names and not names[-1]:
        names.pop()
    return names


def _columns(rows: list[Row], width: int) -> list[TopCells]:
    records = [record for first, last, record in rows if first == last and not is_blank(record)]
    return [
        TopCells(Counter(str(record[i]).strip() for record in records if i < len(record)))
        for i in range(min(width, _COMPARED_COLUMNS))
    ]


def _is_second_header(
    record: Sequence[object], columns: list[TopCells], dialect: cells.Dialect, min_words: int
) -> bool:
    """Words, such as longer names or units, and no number, over the columns of numbers."""
    pairs = zip(record, columns, strict=False)
    texts = [str(cell).strip() for cell, column in pairs if column.holds_numbers]
    words = [text for text in texts if not cells.is_number(text) and text not in dialect.missing]
    n_words = sum(not re.match(r"[<>=~≤≥ ]*[.\d]", text) for text in words)  # <0.5 is a reading.
    return n_words >= max(len(texts) / 2, min_words) and not any(map(_is_figure, texts))


def _is_data(names: list[str], columns: list[TopCells]) -> bool:
    """Names may be numbers, such as years or wavelengths, but then they come in order."""
    pairs = list(zip(names, columns, strict=False))
    numeric = [name for name, column in pairs if column.holds_numbers]
    if not numeric:
        is_repeated_header = len({column.counts[name] for name, column in pairs}) == 1
        return not is_repeated_header and all(column.suits(name) for name, column in pairs)
    if not all(map(cells.is_number, numeric)) or not any(map(_is_figure, numeric)):
        return False
    numbers = [cells.parse_number(name, ".") or 0.0 for name in numeric if name]
    steps = {after - before for before, after in pairwise(numbers)}
    is_even = len(steps) == 1 and (steps == {1} or (len(numbers) > 2 and steps != {0}))
    is_rising = len(numbers) >= _ORDER_BY_CHANCE and min(steps) > 0
    return not (is_even or is_rising or names == ["0"] or names == ["", "0"])


def _is_figure(text: str) -> bool:
    """A number, and not a gap that may stand among numbers."""
    return cells.is_number(text) and any(map(str.isdigit, text))
