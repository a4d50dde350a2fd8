"""Telling whether many of some rows were among the training rows, without storing those.

Each distinct row adds one or minus one to a counter that its hash picks (Charikar et al. 2002).
With two rows to a counter, one row cannot be looked up, but the overlap of many can be estimated.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio.storage import storable

_ROWS_PER_COUNTER, _MAX_COUNTERS = 2, 1 << 17
_MARGIN, _STANDARD_ERRORS = 0.1, 4.0  # Over the share of rows that repeat by chance.
_REPEATED_STANDARD_ERRORS = 6.0  # For a question that is asked of every batch.
_CHANCE_REPEATS = 0.02
_SCRAMBLE = 0x9E3779B97F4A7C15


@storable("row_sketch")
@dataclass(frozen=True, eq=False)
class RowSketch:
    """`repeat_share` of the training rows equal another, as new rows then may."""

    counters: Tensor
    repeat_share: float

    @classmethod
    def fit(cls, hashes: NDArray[np.uint64]) -> Self:
        distinct, counts = np.unique(hashes, return_counts=True)
        size = min(max(len(distinct) // _ROWS_PER_COUNTER, 1), _MAX_COUNTERS)
        places, signs = _places_and_signs(distinct, size)
        counters = torch.from_numpy(np.bincount(places, signs, size)).short()
        return cls(counters, float(counts[counts > 1].sum() / len(hashes)))

    @property
    def repeats_by_chance(self) -> bool:
        """Whether a row that equals an earlier one is more likely new than the same."""
        return self.repeat_share > _CHANCE_REPEATS

    def training_share(self, hashes: NDArray[np.uint64], *, often: bool = False) -> float:
        """The share of these rows that are training rows, or zero if chance could explain it."""
        places, signs = _places_and_signs(np.unique(hashes), len(self.counters))
        counters = self.counters.double().numpy()
        share = min(float(np.mean(counters[places] * signs)), 1)
        error = np.sqrt(np.mean(counters**2) / len(signs))
        margin = error * (_REPEATED_STANDARD_ERRORS if often else _STANDARD_ERRORS)
        return share if share > self.repeat_share + max(_MARGIN, margin) else 0

    def check_fresh(self, hashes: NDArray[np.uint64], purpose: str, *, often: bool = False) -> None:
        if share := self.training_share(hashes, often=often):
            raise ValueError(
                f"about {share:.0%} of these rows are training rows, on which the model errs too "
                f"little; {purpose} rows that it has not seen"
            )


def labelled_hashes(cells: Tensor, outcomes: Tensor) -> NDArray[np.uint64]:
    return row_hashes(torch.cat([cells.float(), outcomes.reshape(len(cells), -1).float()], 1))


def row_hashes(values: Tensor) -> NDArray[np.uint64]:
    """Of `[N, columns]`, in single precision, which a trip through a file does not change."""
    bits = (values.float().nan_to_num(-1e38) + 0.0).numpy().view(np.uint32)
    hashes = np.zeros(len(bits), dtype=np.uint64)
    for column in bits.T:
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ column) * np.uint64(_SCRAMBLE) + np.uint64(1)
    return (hashes ^ (hashes >> np.uint64(32))) * np.uint64(_SCRAMBLE)


def _places_and_signs(
    hashes: NDArray[np.uint64], size: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    places = ((hashes >> np.uint64(20)) % np.uint64(size)).astype(np.int64)
    return places, (hashes >> np.uint64(63)).astype(float) * 2 - 1
