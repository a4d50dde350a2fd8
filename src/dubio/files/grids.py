"""From a grid of cells, as a sheet or a CSV holds, to a table with named columns."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from dubio.files.table import MAX_COLUMNS, Table, check_distinct

MAX_CELL = 1_000_000


def under_header(grids: Iterator[Table], source: Path) -> Iterator[Table]:
    """Find the header below any title, and leave out empty rows and unnamed empty columns."""
    first = next(grids, Table(pd.DataFrame()))
    top = first.frame
    if top.shape[1] > MAX_COLUMNS + 1:
        raise ValueError(f"{source} has {top.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")
    filled = _filled(top.iloc[:100]).sum(axis=1).to_numpy()
    if not filled.any():
        raise ValueError(f"{source} is empty")
    header = int((filled > filled.max() / 2).argmax())
    above = _filled(top.iloc[max(header - 1, 0) : header + 1]).to_numpy()
    if header and above[0, above[1].nonzero()[0][-1]] and not above[0, 0]:
        header -= 1  # The first columns are an unnamed index.
    names = [" ".join(str(name).split()) if pd.notna(name) else "" for name in top.iloc[header]]
    last = max(position for position, name in enumerate(names) if name)
    used = _filled(top.iloc[header:]).any().to_numpy()
    kept = [i for i, name in enumerate(names) if name or (used[i] and i < last)]
    labels = pd.Index([names[i] or f"Unnamed: {i}" for i in kept], dtype=object)
    check_distinct(labels, str(source))
    for grid in chain([top.iloc[header + 1 :]], (later.frame for later in grids)):
        present = _filled(grid)
        stray = present.drop(columns=grid.columns[kept]).any(axis=1)
        if stray.any():
            row = ", ".join(map(str, grid[stray].iloc[0].dropna()))[:80]
            raise ValueError(
                f"{source} has a row with more cells than the header has names ({row}); "
                "name the column, or quote cells that hold the separator"
            )
        rows = present.any(axis=1)
        # With one column, or no values at all, an empty row is the only way to write a gap.
        rows |= len(kept) == 1 or ((grid.index[:1] == header + 1).any() and not rows.any())
        yield first.holding(grid.loc[rows.to_numpy()].iloc[:, kept].set_axis(labels, axis=1))


def _filled(grid: pd.DataFrame) -> pd.DataFrame:
    texts = (values.astype("string[pyarrow]").str.strip() for _, values in grid.items())
    lengths = np.stack([text.str.len().to_numpy(int, na_value=0) for text in texts] or [[]], 1)
    if lengths.max(initial=0) > MAX_CELL:
        raise ValueError(f"a cell has {lengths.max():,} characters; the limit is {MAX_CELL:,}")
    return pd.DataFrame(lengths > 0, grid.index, grid.columns if len(grid.columns) else None)
