"""Codes such as 999999 that stand for a missing target."""

import re

import numpy as np

from dubio._base.arrays import Floats, Positions

_NINES = re.compile(r"-?9{2,}[78]?(\.9+|\.0)?|-9\.0")
_MIN_VALUES, _MIN_SCALE, _MAX_SHARE = 10, 3, 0.4
_GAP_STDS, _GAP_RANGES = 6.0, 2.0  # How far it must lie beyond all other values.


def sentinels(y: Floats) -> list[float]:
    """Extremes far beyond all else that are all nines, or negative among positive values."""
    found: list[float] = []
    values, counts = np.unique(y[~np.isnan(y)], return_counts=True)
    while len(values) > _MIN_SCALE:
        end = next((end for end in (-1, 0) if _is_sentinel(values, counts, end)), None)
        if end is None:
            break
        found.append(float(values[end]))
        values, counts = np.delete(values, end), np.delete(counts, end)
    return found


def _is_sentinel(values: Floats, counts: Positions, end: int) -> bool:
    value, rest = values[end], np.delete(values, end)
    is_code = bool(_NINES.fullmatch(repr(float(value))))
    is_code |= value < 0 <= rest[0] and value == round(value) and counts[end] > 1
    # Other codes of the same kind may lie between it and the real values.
    real = np.array([not _NINES.fullmatch(repr(own)) for own in rest[[0, 1, -2, -1]].tolist()])
    rest = rest[int(not real[0]) : len(rest) - int(not real[-1])]
    gap = max(value - rest[-1], rest[0] - value)
    is_far = gap > max(_GAP_STDS * rest.std(), _GAP_RANGES * np.ptp(rest))
    # Among a few prices, 99 is one more. Beside a scale from 1 to 5, it is not.
    is_scale = (np.diff(rest) == 1).all()
    is_far &= len(rest) >= _MIN_VALUES or is_scale
    return bool(is_code and is_far and counts[end] < _MAX_SHARE * counts.sum())
