"""Summaries of a column that give away no single row."""

import numpy as np

from dubio._base.arrays import Floats

MIN_ROWS = 5  # A value that this many rows share is no one row's own.


def blurred(ordered: Floats) -> Floats:
    """Sorted values, each replaced by the mean of a block of five, unless five share it."""
    n_blocks = max(len(ordered) // MIN_ROWS, 1)
    blocks = np.arange(len(ordered)) * n_blocks // max(len(ordered), 1)
    middle = ordered[len(ordered) // 2 :][:1]  # Subtracting it keeps a large offset's digits.
    means = np.bincount(blocks, ordered - middle) / np.bincount(blocks) + middle
    counts = np.unique(ordered, return_counts=True)[1]
    return np.sort(np.where(counts.repeat(counts) >= MIN_ROWS, ordered, means[blocks]))
