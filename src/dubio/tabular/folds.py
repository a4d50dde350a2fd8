"""Cross-fitting: every row trains some members, and is scored by members that never saw it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.checks import as_tensor

MIN_ROWS = 5
# More folds leave each member more rows to train on, and cost one more member each.
_FOLDS = 5
# A large table has rows to spare: half of eight parts calibrate it, and members train on more.
_LARGE_ROWS, _LARGE_UNITS, _LARGE_PARTS, _LARGE_FOLDS = 5000, 100, 8, 4
_MAX_FOLD_ROWS = 10_000
_BLOCKS_PER_PART = 4
_STRETCHES_PER_PART = 8
_PANEL_SHARE = 0.75  # Of the rows, in groups that go on into the later half of the time.
_HURRIED_FOLDS = 2


@dataclass(frozen=True, eq=False)
class Folds:
    """Rows fall into parts. Fold f is scored on part f, for f below `count`.

    It trains on every other part or, if `ordered`, on the parts above f, which are earlier in time.
    `blocks` is a finer division for finding neighbours. Related rows share a part and a block.
    """

    parts: Tensor
    blocks: Tensor
    count: int
    ordered: bool = False

    @classmethod
    def shuffled(cls, units: Tensor, strata: Tensor | None = None) -> Self:
        """Deal out `units`, the sets of related rows, evenly by size and then by `strata`."""
        sizes = units.bincount()
        large = len(units) >= _LARGE_ROWS and len(sizes) >= _LARGE_UNITS
        n_parts = max(_LARGE_PARTS, len(units) // _MAX_FOLD_ROWS) if large else _FOLDS
        n_parts = min(n_parts, len(sizes))
        order = torch.randperm(len(sizes))
        if strata is not None:
            of_units = torch.zeros_like(sizes).scatter_reduce(0, units, strata, "amax")
            order = order[of_units[order].argsort(stable=True)]
        order = order[sizes[order].log2().floor().argsort(stable=True, descending=True)]
        turn = order.argsort()[units]
        # Where only some parts are scored, they must not be the ones dealt the largest units.
        parts = torch.randperm(n_parts)[turn % n_parts]
        blocks = turn % (min(n_parts, _LARGE_PARTS) * _BLOCKS_PER_PART)
        return cls(parts, blocks, _LARGE_FOLDS if large else n_parts)

    @classmethod
    def in_time(cls, times: Tensor) -> Self:
        """The later half is cut into four parts. Rows of one moment stay together."""
        size = min(len(times) / 8, _MAX_FOLD_ROWS)
        later = len(times) - torch.searchsorted(times.sort().values, times, right=True)
        parts = (later / size).long().clamp(max=4).unique(return_inverse=True)[1]
        if not parts.any():
            raise ValueError("time needs at least two different values, with rows at each")
        return cls(parts, parts, int(parts.max()), ordered=True)

    @classmethod
    def in_stretches(cls, times: Tensor) -> Self:
        """Stretches of ordered `times` are dealt out at random, and every row is scored."""
        count = _LARGE_FOLDS if len(times) >= _LARGE_ROWS else _FOLDS
        earlier = torch.searchsorted(times, times)
        stretches = earlier * count * _STRETCHES_PER_PART // len(times)
        blocks = stretches.unique(return_inverse=True)[1]
        # Each run of stretches is dealt anew, so that no fold gets the same season every year.
        dealt = torch.rand(_STRETCHES_PER_PART, min(count, int(blocks.max()) + 1)).argsort(1)
        return cls(dealt.flatten()[blocks], blocks, dealt.shape[1])

    @property
    def rows(self) -> Tensor:
        """The scored rows, fold by fold."""
        return torch.cat([self.scored(fold) for fold in range(self.count)])

    def fewer(self) -> Self:
        """For a hurried fit. Only a large table can spare scored rows."""
        is_large = not self.ordered and self.count <= int(self.parts.max())
        return replace(self, count=min(self.count, _HURRIED_FOLDS)) if is_large else self

    def of_rows(self, rows: Tensor) -> Self:
        """Folds that score all of these rows. Those of one part stay together if they can."""
        parts = self.parts[rows].unique(return_inverse=True)[1] % _FOLDS
        if not parts.any():
            parts = torch.arange(len(rows)) * 2 // len(rows)
        return type(self)(parts, self.blocks[rows], int(parts.max()) + 1)

    def trains(self, fold: Tensor) -> Tensor:
        """`[N, len(fold)]`: which rows each of these folds trains on. Fold -1 trains on all."""
        return self.parts[:, None] > fold if self.ordered else self.parts[:, None] != fold

    def trained(self, fold: int) -> Tensor:
        return self.trains(torch.tensor([fold])).nonzero()[:, 0]

    def scored(self, fold: int) -> Tensor:
        return (self.parts == fold).nonzero()[:, 0]


def with_groups_whole(times: Tensor, groups: pd.Series) -> Tensor:
    """Each row at its group's last time, unless the groups run side by side as a panel's do."""
    labels = as_tensor(pd.factorize(groups, use_na_sentinel=False)[0])
    last = times.new_zeros(len(times)).scatter_reduce(0, labels, times, "amax", include_self=False)
    is_panel = (last[labels] > times.median()).double().mean() > _PANEL_SHARE
    return times if is_panel or len(last[labels].unique()) < 2 else last[labels]


def related_rows(x: Tensor, y: Tensor, groups: pd.Series | None, *, discrete: bool) -> Tensor:
    """Number the rows so that copies, and rows of one group, share a number."""
    units = _copies(x, y, discrete)
    if groups is None:
        return units
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    labels = pd.factorize(groups, use_na_sentinel=False)[0]
    if labels.max() < 1:
        raise ValueError("groups needs at least two different values, so that one can be held out")
    links = (np.ones(len(x)), (labels, labels.max() + 1 + units.numpy()))
    size = links[1][1].max() + 1
    joined = connected_components(coo_array(links, shape=(size, size)), directed=False)[1][labels]
    # Values that repeat by chance can chain every group to every other.
    chained = np.bincount(joined).max() > max(2 * np.bincount(labels).max(), len(x) / 10)
    return as_tensor(pd.factorize(labels if chained or not joined.any() else joined)[0])


def same_rows(*columns: Tensor) -> Tensor:
    """Number the rows from zero, so that equal rows share a number."""
    joined = torch.cat([part.reshape(len(part), -1).float() for part in columns], 1)
    hashes = pd.util.hash_pandas_object(pd.DataFrame(joined.numpy()), index=False)
    return as_tensor(pd.factorize(hashes)[0])


def _copies(x: Tensor, y: Tensor, discrete: bool) -> Tensor:
    inputs = same_rows(x)
    units = same_rows(inputs // 4096, inputs % 4096, y)
    sizes = units.bincount()[units]
    # Where few values are possible, rows repeat by chance. Holding all such rows out together
    # would leave only the contrary outcomes to learn from.
    by_chance = sizes > max(len(x) / 10, 1)
    if discrete:
        by_chance |= inputs.bincount()[inputs] > sizes
    units = units.where(~by_chance, torch.arange(len(x)) + len(x))
    return units.unique(return_inverse=True)[1]
