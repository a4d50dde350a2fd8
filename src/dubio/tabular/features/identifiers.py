"""Whole numbers that name or count rows, and so are not quantities."""

import re

import numpy as np
import pandas as pd

from dubio._base.arrays import Floats

_ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid|index|rowid)$|[a-z](Id|ID)$|^(Unnamed: \d+)?$")
_UNIT_NAME = re.compile(
    r"(^|[\W_])(?i:id|uuid|guid)$|[a-z](Id|ID)$|^(?i:(subject|patient|person|participant|customer|user"
    r"|household|firm)[ _]?(id|no|nr|number)?)$"
)
# Measurements that fill this share of their range would repeat, by the birthday paradox.
_MIN_COUNTED, _COUNTED_SHARE = 30, 0.2
YEARS = (1600, 2200)
_MIN_FIXED = 2


def is_named_id(name: str, numbers: Floats) -> bool:
    return bool(_ID_NAME.search(name)) and _is_whole(numbers) and pd.Index(numbers).is_unique


def is_counter(numbers: Floats) -> bool:
    """Whole numbers that never repeat and fill their range, in any order. Years are not one."""
    if len(numbers) < _MIN_COUNTED or not _is_whole(numbers):
        return False
    low, high = numbers.min(), numbers.max()
    are_years = YEARS[0] <= low and high <= YEARS[1]
    is_dense = len(numbers) >= _COUNTED_SHARE * (high - low + 1)
    return bool(is_dense and not are_years and pd.Index(numbers).is_unique)


def names_units(name: str, values: pd.Series, frame: pd.DataFrame, numbers: Floats | None) -> bool:
    """Whether a column says which person, firm or the like each of its repeated rows is about.

    Its name shows that, or else its `numbers` count the units, and other columns never change
    within one of them.
    """
    codes, distinct = pd.factorize(values)
    if not 1 < len(distinct) < 0.8 * len(values):
        return False
    if _UNIT_NAME.search(name):
        return True
    if numbers is None or not is_counter(np.unique(numbers)):
        return False
    sizes = np.bincount(codes[codes >= 0])
    # A measurement is rarer at its extremes, where units have much the same number of rows.
    if np.quantile(sizes, 0.1) < max(2, np.median(sizes) / 3):
        return False
    first = np.unique(codes, return_index=True)[1][codes + (codes < 0).any()]
    others = (pd.factorize(own)[0] for other, own in frame.items() if other != name)
    fixed = [own for own in others if (own == own[first]).all() and 0 < own.max() < len(sizes) / 2]
    return len(fixed) >= _MIN_FIXED


def _is_whole(numbers: Floats) -> bool:
    return bool((numbers == numbers.round()).all())
