"""Which of a dated table's columns say what series a row belongs to."""

from itertools import combinations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import Positions
from dubio.tabular.features.columns import Category, Ignored, Number
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.time.timeline import Source, Timeline

_SAMPLE_ROWS, _MAX_CANDIDATES, _MAX_COLUMNS = 20_000, 8, 3
_MIN_ROWS_A_SERIES, _MIN_ROWS_A_CATEGORY = 3, 20
# Shares of the rows that repeat an earlier one's time: in a panel, and within its series.
_PANEL_REPEATS, _MAX_REPEATS = 0.3, 0.03


def series_of(
    frame: pd.DataFrame, encoder: Encoder, read: Tensor, timeline: Timeline, times: Tensor
) -> list[Source]:
    """The fewest columns that tell apart the rows of one time, or else the finest category."""
    rows = times.nan_to_num(-torch.inf).argsort(stable=True)[-_SAMPLE_ROWS:].numpy()
    moments = pd.factorize(times[rows].numpy(), use_na_sentinel=False)[0]
    if _repeats(moments) <= _PANEL_REPEATS:
        return []
    labels = _labels(frame.iloc[rows], encoder, read[rows], timeline)
    shuffled = np.random.default_rng(0).permutation(moments)

    def alike(source: Source) -> float:
        """Beside chance, a series' column leaves few rows of one time alike."""
        by_chance = _pairs(_joint(shuffled, labels[source]))
        return _pairs(_joint(moments, labels[source])) / max(by_chance, 1)

    tried = sorted(labels, key=alike)[:_MAX_CANDIDATES]
    for count in range(1, _MAX_COLUMNS + 1):
        keys = {own: _joint(*map(labels.__getitem__, own)) for own in combinations(tried, count)}
        telling = [own for own, key in keys.items() if _tells_apart(key, moments, shuffled)]
        if telling:
            return list(min(telling, key=lambda own: keys[own].max()))
    names = {column.name for column in encoder.columns if isinstance(column, Category)}
    sizes = {source: codes.max() for source, codes in labels.items() if source.name in names}
    usable = (source for source, size in sizes.items() if size < len(rows) / _MIN_ROWS_A_CATEGORY)
    return sorted(usable, key=sizes.__getitem__)[-1:]


def _labels(
    frame: pd.DataFrame, encoder: Encoder, read: Tensor, timeline: Timeline
) -> dict[Source, Positions]:
    """The codes of each column whose values repeat, and are not fractions."""
    told = {source.name for source in timeline.sources}
    cells = {lead.column.name: lead.cell for lead in encoder.leads}
    labels = {}
    for column in encoder.columns:
        if column.name in told or not isinstance(column, Number | Category | Ignored):
            continue
        source = Source(column.name, None, "key")
        if isinstance(column, Number):
            if (read[:, cells[column.name]] % 1).any():
                continue
            source = Source(column.name, cells[column.name])
        codes = pd.factorize(frame[column.name], use_na_sentinel=False)[0]
        if 0 < codes.max() < len(frame) / _MIN_ROWS_A_SERIES:
            labels[source] = codes
    return labels


def _tells_apart(key: Positions, moments: Positions, shuffled: Positions) -> bool:
    repeats = _repeats(_joint(moments, key))
    is_beyond_chance = repeats < _repeats(_joint(shuffled, key)) / 4
    return bool(
        repeats <= _MAX_REPEATS and is_beyond_chance and key.max() < len(key) / _MIN_ROWS_A_SERIES
    )


def _joint(*codes: Positions) -> Positions:
    joint = codes[0]
    for own in codes[1:]:
        joint = pd.factorize(joint * (own.max() + 1) + own)[0]
    return joint


def _repeats(codes: Positions) -> float:
    """The share of rows whose code an earlier row has."""
    return float(1 - (codes.max() + 1) / len(codes))


def _pairs(codes: Positions) -> int:
    counts = np.bincount(codes)
    return int(counts @ (counts - 1))
