"""The sums from which Gaussians of the features are fitted, in one pass and over all processes."""

import copy
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base import distributed
from dubio._base.checks import check_finite
from dubio._base.distributed import copy_from_first, summed, world_size


class Moments:
    """Sums about the first row, so that a large offset does not cancel and a constant is exact."""

    def __init__(self, first: Tensor) -> None:
        width = first.shape[1]
        self.origin = first[0].clone()
        copy_from_first([self.origin])
        self.products = first.new_zeros(width, width)
        self.sums = first.new_zeros(1, width)  # One row for each class.
        self.counts = first.new_zeros(1)
        self.largest = first.new_zeros(width)  # Each feature's largest size.
        self.labelled = True

    def add(self, features: Tensor, classes: Tensor | None) -> None:
        self.largest = self.largest.maximum(features.abs().amax(0))
        if classes is None:
            self.labelled = False
            classes = features.new_zeros(len(features), dtype=torch.long)
        self._make_room(int(classes.max()) + 1)
        self._accumulate(features, classes, 1)

    def finish(self) -> None:
        """Sum over the processes. If any batch had no classes, all rows are one class."""
        self._make_room(int(gathered(torch.tensor([len(self.counts)])).max()))
        self.products = summed(self.products)
        self.sums = summed(self.sums)
        self.counts = summed(self.counts)
        self.largest = gathered(self.largest[None]).amax(0)
        self.labelled = not summed(torch.tensor([int(not self.labelled)])).item()
        check_finite("the features", self.products)
        if not self.labelled:
            self.sums = self.sums.sum(0, keepdim=True)
            self.counts = self.counts.sum(0, keepdim=True)

    def without(self, features: Tensor, classes: Tensor) -> Self:
        """The moments of all rows but these."""
        rest = copy.deepcopy(self)
        rest._accumulate(features, classes if self.labelled else torch.zeros_like(classes), -1)
        return rest

    @property
    def n_rows(self) -> float:
        return float(self.counts.sum())

    @property
    def n_classes(self) -> int:
        return int(self.counts.count_nonzero())

    def mean(self) -> Tensor:
        return self.origin + self.sums.sum(0) / self.n_rows

    def of_classes(self) -> tuple[Tensor, Tensor]:
        """The classes' means, less `origin`, and the covariance that they share."""
        present = self.counts > 0
        means = self.sums[present] / self.counts[present, None]
        return means, (self.products - means.T @ self.sums[present]) / self.n_rows

    def of_all_rows(self) -> tuple[Tensor, Tensor]:
        """The same, as if there were one class."""
        mean = self.sums.sum(0, keepdim=True) / self.n_rows
        return mean, self.products / self.n_rows - mean.T @ mean

    def _accumulate(self, features: Tensor, classes: Tensor, sign: int) -> None:
        centred = features - self.origin
        self.products.addmm_(centred.T, centred, alpha=sign)
        self.sums.index_add_(0, classes, centred, alpha=sign)
        self.counts += sign * classes.bincount(minlength=len(self.counts))

    def _make_room(self, n_classes: int) -> None:
        extra = n_classes - len(self.counts)
        if extra > 0:
            self.sums = functional.pad(self.sums, (0, 0, 0, extra))
            self.counts = functional.pad(self.counts, (0, extra))


def gathered(rows: Tensor) -> Tensor:
    """Every process's rows, in the order of the ranks."""
    if world_size() == 1:
        return rows
    return torch.cat(distributed.gathered(rows.cpu())).to(rows.device)
