"""Which rows a model has been updated with, so that none counts twice."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dubio.storage import storable

_CAPACITY = 1 << 15
_MIN_TELLING_ROWS = 8  # Where rows repeat by chance, a shorter batch may too.


@storable("seen_rows")
@dataclass(frozen=True, eq=False)
class SeenRows:
    """32-bit `hashes` of the latest rows and batches, and their `times`, oldest first.

    Rows before the time `forgotten_until` have no hash any more, and are taken to have been seen.
    """

    hashes: Tensor
    times: Tensor
    forgotten_until: float = -math.inf

    @classmethod
    def none(cls) -> Self:
        return cls(torch.zeros(_CAPACITY, dtype=torch.int32), torch.full([_CAPACITY], -math.inf))

    def are_new(self, hashes: NDArray[np.uint64], times: Tensor, *, may_repeat: bool) -> Tensor:
        """Where equal rows `may_repeat` by chance, only a whole batch can be known again."""
        own = pd.Series(self.hashes.numpy())
        short = _shortened(hashes)
        is_known = np.isin(short, own[own.isin(short)])
        if is_known[-1] and (not may_repeat or len(hashes) >= _MIN_TELLING_ROWS):
            return torch.zeros(len(hashes), dtype=torch.bool)
        is_forgotten = times.isfinite() & (times.float() < self.forgotten_until)
        return ~is_forgotten & torch.from_numpy(may_repeat | ~is_known[:-1])

    def with_rows(self, hashes: NDArray[np.uint64], times: Tensor, is_new: Tensor) -> Self:
        """A row that has no time is at minus infinity."""
        rows = is_new.nonzero()[:, 0]
        rows = functional.pad(rows[times[rows].argsort(stable=True)], (0, 1), value=len(hashes))
        joined = torch.cat([self.hashes, torch.from_numpy(_shortened(hashes))[rows]])
        times = torch.cat(
            [self.times, functional.pad(times.float(), (0, 1), value=-math.inf)[rows]]
        )
        until = max(self.forgotten_until, float(times[: len(rows)].max()))
        return type(self)(joined[len(rows) :], times[len(rows) :], until)


def _shortened(hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Each row's, and then the whole batch's in any order."""
    whole = ~hashes.sum(keepdims=True)
    return (np.concatenate([hashes, whole]) >> np.uint64(32)).astype(np.int32)
