"""From rows of cells, as a sheet or a CSV holds, to batches with named columns."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from dubio.files.formats.headers import Header

# The first and last line that it takes up in its file, counted from one, and its cells.
Row = tuple[int, int, Sequence[object]]
# From runs of cells, each a whole number of rows of the given width, to a frame.
FrameMaker = Callable[[Iterator[list[object]], int], pd.DataFrame]

MAX_CELL = 1_000_000
# A batch ends at whichever comes first. Larger ones hide more of each column's fixed cost.
BATCH_ROWS, BATCH_CELLS, BATCH_BYTES = 65_536, 1 << 23, 1 << 26
_RUN_CELLS = 1 << 14


def is_blank(record: Sequence[object]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in record)


def batch_rows(n_columns: int) -> int:
    return max(min(BATCH_ROWS, BATCH_CELLS // max(n_columns, 1)), 1)


def table_batches(
    rows: Iterator[Row], header: "Header", source: Path, as_frame: FrameMaker
) -> Iterator[pd.DataFrame]:
    """At least one. Empty rows are left out, and so are unnamed columns that start out empty."""
    names = header.names
    runs = _Runs(rows, len(names), source)
    unused = None
    while not runs.ended:
        frame = as_frame(runs.of_one_batch(), len(names))
        empty = [i for i, name in enumerate(names) if not name and is_blank(frame[i].tolist())]
        if unused is not None and frame.empty:
            return
        unused = empty if unused is None else unused
        if late := set(unused).difference(empty):
            raise ValueError(f"column {min(late) + 1} of {source} has cells but no name; name it")
        frame = frame.drop(columns=unused)
        labels = [names[i] or f"Unnamed: {i}" for i in frame.columns]
        yield frame.set_axis(pd.Index(labels, dtype=object), axis=1)


class _Runs:
    """Rows of equal width, laid end to end in short runs."""

    def __init__(self, rows: Iterator[Row], width: int, source: Path) -> None:
        self.records = _even_records(rows, width, source)
        self.max_rows = batch_rows(width)
        self.ended = False

    def of_one_batch(self) -> Iterator[list[object]]:
        run: list[object] = []
        n_bytes = 0
        for n_rows, (record, size) in enumerate(self.records, start=1):
            run += record
            n_bytes += size
            if n_rows == self.max_rows or n_bytes > BATCH_BYTES:
                break
            if len(run) > _RUN_CELLS:
                yield run
                run = []
        else:
            self.ended = True
        yield run


def _even_records(
    rows: Iterator[Row], width: int, source: Path
) -> Iterator[tuple[Sequence[object], int]]:
    """Each row at the header's width, with its number of characters."""
    n_leading_blanks = 0
    has_values = False
    for line, _, record in rows:
        if len(record) != width:
            if not is_blank(record[width:]):
                raise ValueError(
                    f"line {line} of {source} has more cells than the header has names; "
                    f"name column {width + 1}, quote cells that hold the separator, "
                    "or pass --header ROW"
                )
            record = [*record[:width], *[""] * (width - len(record))]
        text = _joined(record)
        if len(text) > MAX_CELL and max(len(str(cell)) for cell in record) > MAX_CELL:
            raise ValueError(f"line {line} of {source} has a cell of over {MAX_CELL:,} characters")
        # With one column, or no values at all, an empty row is the only way to write a gap.
        if text.strip() or width == 1:
            has_values = True
            yield record, len(text)
        else:
            n_leading_blanks += 1
    for _ in range(0 if has_values else n_leading_blanks):
        yield [""] * width, 0


def _joined(record: Sequence[object]) -> str:
    try:
        return "".join(record)  # type: ignore[arg-type]  # A CSV's cells are text, which is quick.
    except TypeError:
        return "".join(map(str, record))
