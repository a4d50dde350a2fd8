"""CSV and its kin, through a strict parser. Cells stay text, as they were typed."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from dubio.files import cells
from dubio.files.formats.grids import MAX_CELL, Row, is_blank, table_batches
from dubio.files.formats.headers import Header, find_header
from dubio.files.table import Table

_SNIFFED_CHARACTERS, _SNIFFED_LINES = 8000, 5
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTE_ADVICE = 'a cell that holds a quote must be put in quotes, with its own doubled ("")'
# With no column to compare them with, this many lines in the shape of rows are taken for rows.
_ROWS_BY_SHAPE = 5
_ONE_COLUMN_HINT = "if it has more columns, save it with commas or tabs between them"
_ALIKE_SHARE = 0.8


def read_separated(lines: Iterator[str], source: Path, dialect: cells.Dialect) -> Iterator[Table]:
    top = _top_lines(lines)
    separator = _separator(top[(dialect.header_row or 1) - 1 :])
    lines = chain(top, lines)
    if separator == " ":
        lines = (line.expandtabs(1).strip(" \r\n") + "\n" for line in lines)
    header, rows = find_header(_records(lines, separator, source), source, dialect)
    checked = _whole_rows(rows, header, separator, source)
    for frame in table_batches(checked, header, source, _as_frame):
        hint = _ONE_COLUMN_HINT if frame.shape[1] == 1 else ""
        yield Table(frame, named=header.named, separator=separator, hint=hint)


def _top_lines(lines: Iterator[str]) -> list[str]:
    """Enough to show the separator, if possible without ending inside a quoted cell."""
    top = []
    size = n_quotes = 0
    for line in lines:
        top.append(line)
        size += len(line) if n_quotes % 2 == 0 else 0
        n_quotes += line.count('"')
        is_enough = size > _SNIFFED_CHARACTERS and len(top) >= _SNIFFED_LINES
        if (is_enough and n_quotes % 2 == 0) or len(top) > MAX_CELL // 100:
            break
    return top


def _separator(lines: list[str]) -> str:
    from clevercsv import Detector

    # What lies within quotes says nothing about the separator, however much of it there is.
    sample = _QUOTED.sub('"x"', "".join(lines))[: 8 * _SNIFFED_CHARACTERS]
    words = [line.split() for line in sample.splitlines()[:100] if line.strip()]
    if (
        len(words) > 1
        and len({len(own) for own in words[1:]}) == 1
        and not re.search("[,;\t|]", sample)
    ):
        has_numbers = any(all(map(cells.is_number, own)) for own in zip(*words[1:], strict=True))
        return " " if has_numbers and len(words[0]) > 1 and len(words[1]) > 1 else ","
    found = Detector().detect(sample, delimiters=list(",;\t|"))
    return (found and found.delimiter) or ","


def _records(lines: Iterator[str], separator: str, source: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=separator == " ")
    last_line = 0
    try:
        for record in reader:
            yield last_line + 1, reader.line_num, record
            last_line = reader.line_num
    except csv.Error as error:
        cause = f"a quote that is not closed where its cell ends; {_QUOTE_ADVICE}"
        if "limit" in str(error):
            cause = f"a quote that never closes, or a cell of over {MAX_CELL:,} characters"
        raise ValueError(f"line {last_line + 1} of {source} has {cause}") from None


def _whole_rows(rows: Iterator[Row], header: Header, separator: str, source: Path) -> Iterator[Row]:
    """A short row does not say which cells it lacks, and two stray quotes make valid CSV."""
    width = len(header.names)
    for row in rows:
        first_line, last_line, record = row
        is_short = len(record) < width and not is_blank(record)
        if last_line > first_line and (
            is_short or not is_blank(record[width:]) or _hides_rows(row, header, separator)
        ):
            raise ValueError(
                f"a quote on line {first_line} of {source} stays open until line {last_line}, "
                f"which would merge rows; {_QUOTE_ADVICE}"
            )
        if is_short:
            raise ValueError(
                f"line {first_line} of {source} has fewer cells than the header has names "
                f"({len(record)} for {width}); add the empty cells or remove the line, or pass "
                "--header ROW if the names are further down"
            )
        yield row


def _hides_rows(row: Row, header: Header, separator: str) -> bool:
    """Whether a record of several lines, read without its quotes, is rows like the others."""
    record = row[2]
    text = io.StringIO(separator.join(map(str, record)), newline="")
    lines = [line.rstrip("\r\n").split(separator) for line in islice(text, 1000) if line.strip()]
    if len(lines) < 2 or len(record) < 2 or len(lines[0]) != len(record):
        return False
    whole = [line for line in lines if len(line) == len(record)]
    telling = [(i, column) for i, column in enumerate(header.columns) if column.is_telling]
    alike = [line for line in whole if all(column.suits(line[i]) for i, column in telling)]
    return len(alike) >= max(_ALIKE_SHARE * len(lines), 2 if telling else _ROWS_BY_SHAPE)


def _as_frame(parts: Iterator[list[object]], width: int) -> pd.DataFrame:
    """Arrow holds text in a fraction of the memory that Python's strings take."""
    flat = pa.concat_arrays([pa.array(part, pa.large_string()) for part in parts])
    starts = np.arange(0, len(flat), width)
    columns = {i: pd.arrays.ArrowStringArray(flat.take(starts + i)) for i in range(width)}
    return pd.DataFrame(columns, copy=False)
