"""A coarse record of how each training column was spread, to compare later tables with."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio.storage import storable

_BINS, _LEVELS = 10, 15


@storable
@dataclass(frozen=True, eq=False)
class Profile:
    """Counts in the bins between `marks` or, for a category, of the codes in `marks` and the rest.

    The last count is of gaps and unseen values.
    """

    marks: Tensor
    categorical: bool
    counts: Tensor

    @classmethod
    def fit(cls, values: Tensor, categorical: bool) -> Self:
        seen = values[~values.isnan()].sort().values
        if categorical:
            codes, counts = seen.unique(return_counts=True)
            marks = codes[counts.argsort(descending=True, stable=True)[:_LEVELS]]
        else:
            marks = seen[torch.arange(1, _BINS + 1) * (len(seen) - 1) // _BINS].unique()
        empty = cls(marks, categorical, torch.empty(0))
        return cls(marks, categorical, empty.count(values))

    def bins(self, values: Tensor) -> Tensor:
        if self.categorical:
            matches = torch.cat(
                [values[:, None] == self.marks, torch.ones_like(values).bool()[:, None]], 1
            )
            bins = matches.byte().argmax(1)
        else:
            bins = torch.bucketize(values.contiguous(), self.marks)
        return bins.masked_fill(values.isnan(), len(self.marks) + 1)

    def count(self, values: Tensor) -> Tensor:
        return self.bins(values).bincount(minlength=len(self.marks) + 2)
