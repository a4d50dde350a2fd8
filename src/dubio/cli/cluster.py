"""Scoring on a Dask cluster. Workers read the Parquet files themselves, at the same paths."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from dubio.files.reading import PARQUET, parquet_pieces, read_piece

_TASKS_PER_THREAD = 2


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs Dask: install dubio with its 'dask' extra") from None
    return Client(address, timeout=15)


def scored_pieces(
    address: str, model: Any, data: Path, score: Callable[[Any, pd.DataFrame], pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Each row group's results, in order. Few are in flight, so memory stays level."""
    if not data.is_dir() and data.suffix.lower() not in PARQUET:
        raise ValueError(f"--scheduler reads a Parquet file or a folder of them; got {data}")
    pieces = parquet_pieces(data.resolve())
    with connect(address) as client:
        # A task, unlike scattered data, is run again if its worker dies.
        shared = client.submit(_same, model, pure=False)
        window = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        running: deque[Any] = deque()
        for piece in pieces:
            running.append(client.submit(_score_piece, score, shared, piece, pure=False))
            if len(running) > window:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _same(model: Any) -> Any:
    return model


def _score_piece(score: Any, model: Any, piece: Any) -> list[pd.DataFrame]:
    return [score(model, rows) for rows in read_piece(*piece)]
