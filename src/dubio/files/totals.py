"""Rows that sum up other rows, as spreadsheets often have. They are not data."""

import numpy as np
import pandas as pd

from dubio._base.arrays import Booleans, Floats

_LABEL = r"(?i)\b(?:(?:sub)?totals?|sum|average|mean)\b"
_ROUNDING = 2e-3
_MIN_UNLABELLED = 5  # Fewer rows than this may add up to the next by chance.


def check_no_totals(frame: pd.DataFrame, target: Floats, *, only_labelled: bool = False) -> None:
    """Refuse a row whose target is the total of those above it, or their mean if it says so."""
    labelled = np.zeros(len(frame), dtype=bool)
    for _, values in frame.iloc[:, :3].items():
        if values.dtype.kind in "OU":
            labelled |= values.astype("string[pyarrow]").str.contains(_LABEL, na=False).to_numpy()
    found = labelled & _sums_up(target, labelled) if labelled.any() else labelled.copy()
    rest = target[:-1]
    if not only_labelled and (rest > 0).sum() >= _MIN_UNLABELLED and not (rest < 0).any():
        found[-1] |= np.isclose(target[-1], np.nansum(rest), rtol=1e-9)
    # A category may be called "Total loss", and one of its many rows match by chance.
    if found.any() and found.sum() >= labelled.sum() / 2:
        row = frame.index[int(found.argmax())] + 1
        raise ValueError(f"row {row} sums up the rows above it; remove totals and averages")


def _sums_up(target: Floats, labelled: Booleans) -> Booleans:
    """For each row: does it match all plain rows above it, or those since the last label?"""
    plain = pd.DataFrame({"sum": np.nan_to_num(target), "count": ~np.isnan(target)}, dtype=float)
    plain[labelled] = 0
    section = labelled.cumsum() - labelled
    matches = np.zeros_like(labelled)
    for above in (plain.cumsum(), plain.groupby(section).cumsum()):
        for summary in (above["sum"], above["sum"] / above["count"]):
            matches |= np.isclose(target, summary, rtol=_ROUNDING) & (above["count"] > 1).to_numpy()
    return matches & (target != 0)
