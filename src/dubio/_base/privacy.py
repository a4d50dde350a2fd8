"""Summaries of a column that give away no single row."""

import numpy as np

from dubio._base.arrays import Floats

MIN_ROWS = 5  # A value that this many rows share is no one row's own.


def blurred(ordered: Floats) -> Floats:
    """Sorted values. Each that under five rows share becomes the mean of five or more such."""
    counts = np.unique(ordered, return_counts=True)[1]
    is_own = counts.repeat(counts) < MIN_ROWS
    own, shared = ordered[is_own], ordered[~is_own]
    if len(own) < MIN_ROWS and len(shared):  # Too few to hide among each other.
        return np.sort(
            np.r_[shared, shared[np.searchsorted(shared, own).clip(max=len(shared) - 1)]]
        )
    blocks = np.arange(len(own)) * max(len(own) // MIN_ROWS, 1) // max(len(own), 1)
    middle = own[len(own) // 2 :][:1]  # Subtracting it keeps a large offset's digits.
    means = np.bincount(blocks, own - middle) / np.bincount(blocks) + middle
    return np.sort(np.r_[shared, means[blocks]])
