"""Scoring on a Dask cluster. Workers read the Parquet files themselves, at the same paths."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from dubio.files.formats.parquet import Piece, is_parquet, parquet_pieces, read_piece
from dubio.files.table import Table
from dubio.tabular.answering.table_model import TableModel

if TYPE_CHECKING:
    from distributed import Client, Future

Score = Callable[[TableModel[Any], Table], pd.DataFrame]

# One task waits while another runs, so that no worker idles.
_TASKS_PER_THREAD = 2


def connect(address: str) -> "Client":
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs Dask: install dubio with its 'dask' extra") from None
    return Client(address, timeout=15)


def scored_pieces(
    address: str, model: TableModel[Any], data: Path, score: Score
) -> Iterator[pd.DataFrame]:
    """Each row group's results, in order. Few are in flight, so memory stays level."""
    if not is_parquet(data):
        raise ValueError(f"--scheduler reads a Parquet file or a folder of them; got {data}")
    pieces = parquet_pieces(data.resolve())
    with connect(address) as client:
        # A task, unlike scattered data, is run again if its worker dies.
        shared = client.submit(copy, model, pure=False)
        window = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        running: deque[Future] = deque()
        for piece in pieces:
            running.append(client.submit(_score_piece, score, shared, piece, pure=False))
            if len(running) > window:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _score_piece(score: Score, model: TableModel[Any], piece: Piece) -> list[pd.DataFrame]:
    return [score(model, rows) for rows in read_piece(*piece)]
