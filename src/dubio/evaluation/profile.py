"""A coarse record of how each training column was spread, to compare later tables with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dubio._base.arrays import Booleans
from dubio._base.privacy import blurred
from dubio.storage import storable

# Finer bins show smaller shifts, and need more rows to tell them from chance.
_BINS, _LEVELS = 10, 15
_HARDLY = 0.2


@storable("profile")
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
            seen = torch.from_numpy(blurred(seen.numpy()))
            marks = seen[torch.arange(1, _BINS + 1) * (len(seen) - 1) // _BINS].unique()
        empty = cls(marks, categorical, torch.empty(0))
        return cls(marks, categorical, empty.count(values))

    def count(self, values: Tensor) -> Tensor:
        n_marks = len(self.marks)
        if self.categorical:
            matches = functional.pad((values[:, None] == self.marks).byte(), (0, 1), value=1)
            bins = matches.argmax(1)
        else:
            bins = torch.bucketize(values.contiguous(), self.marks)
        return bins.masked_fill(values.isnan(), n_marks + 1).bincount(minlength=n_marks + 2)


@dataclass(frozen=True, eq=False)
class ProfiledColumn:
    """New `values` of a column beside its training profile. `label` puts a value in words."""

    name: str
    profile: Profile
    values: Tensor
    label: Callable[[float], str]

    def counts(self) -> NDArray[np.int64]:
        """`[2, bins]`: training's and these values', without the bins that both leave empty."""
        counts = torch.stack([self.profile.counts, self.profile.count(self.values)]).numpy()
        return counts[:, counts.any(0)]

    def lacking_share(self) -> float:
        """The share of training's rows in bins that these values hardly fill."""
        counts = self.counts()
        theirs, own = counts / counts.sum(1, keepdims=True)
        return float(theirs[own < _HARDLY * theirs].sum())

    def slices(self) -> Iterator[tuple[str, Booleans]]:
        """Kinds of row, each with its description."""
        values, marks = self.values.numpy(), self.profile.marks.tolist()
        yield f"{self.name} is missing or unseen", np.isnan(values)
        if self.profile.categorical:
            yield from ((f"{self.name} is {self.label(code)}", values == code) for code in marks)
            return
        for low, high in pairwise([-np.inf, *(marks[1::2] if len(marks) > 2 else marks), np.inf]):
            ends = {"above": low, "up to": high}.items()
            words = [f"{word} {self.label(end)}" for word, end in ends if np.isfinite(end)]
            yield f"{self.name} {' and '.join(words)}", (values > low) & (values <= high)
