"""The line that `dubio predict` prints when many rows are unlike the training rows."""

import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd

from dubio._base.checks import listed

_NOVEL = 0.99  # One usual row in a hundred has a novelty above this.
_MANY_SHARE, _KEPT_ROWS = 0.1, 500
_CHANCE_ERRORS = 4


def watched(
    frames: Iterable[pd.DataFrame], columns_behind: Callable[[pd.DataFrame], list[str]]
) -> Iterator[pd.DataFrame]:
    """The same frames, whose last column is the novelty."""
    n_rows = n_novel = 0
    names: list[str] = []
    for frame in frames:
        novel = frame[frame.iloc[:, -1].to_numpy() > _NOVEL]
        if len(novel) > max(n_novel, _MANY_SHARE * len(frame)):
            names = columns_behind(novel.iloc[:_KEPT_ROWS])
        n_rows, n_novel = n_rows + len(frame), n_novel + len(novel)
        yield frame
    usual = (1 - _NOVEL) * n_rows
    if n_novel > max(_MANY_SHARE * n_rows, usual + _CHANCE_ERRORS * np.sqrt(usual)):
        where = f"mostly in {listed(names, 5)}" if names else "in how their values combine"
        print(
            f"dubio: {n_novel:,} of {n_rows:,} rows are unlike the training rows, {where}",
            file=sys.stderr,
        )
