"""Table files, a batch of rows at a time. Cells of a text file stay text, as they were typed."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import pandas as pd

from dubio._base.output import PathLike
from dubio.files import cells, numbers
from dubio.files.cells import Dialect
from dubio.files.dates import date_style
from dubio.files.formats.parquet import is_parquet, parquet_pieces, read_piece
from dubio.files.formats.records import JSON_LINES, JSON_START, read_records
from dubio.files.formats.separated import read_separated
from dubio.files.formats.sheets import WORKBOOKS, read_sheet
from dubio.files.formats.text import decoded_blocks, lines_of
from dubio.files.table import Table
from dubio.files.totals import check_no_totals


def read_table(path: PathLike, dialect: Dialect | None = None) -> pd.DataFrame:
    """Read CSV, TSV, Parquet, xlsx or JSON, compressed or not, as the command line does.

    Columns of numbers and of dates are converted. Codes such as 007 stay text, and so does a column
    that mixes units.
    """
    table = read_cells(path, dialect)
    dialect = settled_dialect(table, dialect or Dialect())
    typed = {name: _typed(dialect.blanked(own), dialect) for name, own in table.frame.items()}
    frame = pd.DataFrame(typed, table.frame.index, table.frame.columns, copy=False)
    for _, amounts in frame.select_dtypes(["float64", "int64"]).iloc[:, -1:].items():
        check_no_totals(frame, amounts.to_numpy(float), only_labelled=True)
    return frame


def _typed(values: pd.Series, dialect: Dialect) -> pd.Series:
    """The column as numbers or dates if it holds them, and otherwise as tidy text."""
    if (
        isinstance(values.dtype, pd.CategoricalDtype)
        or values.dtype.kind in "bM"
        or cells.holds_collections(values)
    ):
        return values
    style = None if cells.zero_padded(values) else numbers.number_style(values, dialect)
    if style is not None and not style.unit.others:
        read = style.read(values)
        if not (abs(read) >= 2**53).any():
            return read.astype("int64") if (read == read.round()).all() else read
        # Floats would change the digits of a long id.
        is_id = values.dtype.kind in "OU" and all(t.isdecimal() for t in cells.distinct(values)[1])
        return values if is_id or values.dtype.kind in "iuf" else read
    if dates := date_style(values, dialect):
        return dates.as_times(values)
    return cells.tidied(values)


def read_cells(path: PathLike, dialect: Dialect | None = None) -> Table:
    batches = list(read_batches(path, dialect))
    return batches[0].holding(pd.concat(batch.frame for batch in batches))


def settled_dialect(table: Table, dialect: Dialect) -> Dialect:
    """Semicolons go with either decimal mark, so there 1,234 needs other cells to explain it."""
    dialect = numbers.settled(dialect, table.frame)
    if dialect.decimal is None and table.separator == ";":
        for _, values in table.frame.items():
            numbers.check_one_reading(values)
    return dialect


def read_batches(path: PathLike, dialect: Dialect | None = None) -> Generator[Table, None, None]:
    """At least one batch, with rows numbered from zero throughout. "-" is standard input."""
    if str(path) != "-" and not Path(path).exists():
        raise FileNotFoundError(f"there is no file at {path}")
    start = 0
    with closing(_by_format(Path(path), dialect or Dialect())) as batches:
        for batch in batches:
            batch.frame.index = pd.RangeIndex(start, start + len(batch.frame))
            start += len(batch.frame)
            yield batch


def _by_format(source: Path, dialect: Dialect) -> Generator[Table, None, None]:
    if source.suffix.lower() in WORKBOOKS:
        yield from read_sheet(source, dialect)
    elif is_parquet(source):
        for piece in parquet_pieces(source):
            yield from read_piece(*piece)
    else:
        with closing(decoded_blocks(source)) as blocks:
            yield from _from_text(blocks, source, dialect)


def _from_text(blocks: Iterator[str], source: Path, dialect: Dialect) -> Iterator[Table]:
    start = next(blocks)
    if not start:
        raise ValueError(f"{source} is empty")
    blocks = chain([start], blocks)
    endings = {suffix.lower() for suffix in source.suffixes[-2:]}
    if JSON_START.match(start) or not endings.isdisjoint((".json", *JSON_LINES)):
        return read_records(blocks, source)
    return read_separated(lines_of(blocks, source), source, dialect)
