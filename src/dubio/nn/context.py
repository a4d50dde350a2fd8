"""What layers may know about the pass through a `Model` that they are part of.

At prediction, a network with random layers runs once for each of `count` draws, all at once under
`vmap`. What comes before the first random layer therefore runs only once. Noise depends on the
draw and on the position within a row, never on the row, so no answer depends on its batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubio._base import distributed

_SCRAMBLE = 0x5851F42D4C957F2D


@dataclass
class Pass:
    """A `terminal` distribution layer serves as the likelihood, and so hands its input on.

    In training, layers may read `y` and add to `penalties`, each a mean over the rows.
    """

    terminal: Sequence[nn.Module] = ()
    y: Tensor | None = None
    penalties: list[Tensor] = field(default_factory=list)
    draws: "Draws | None" = None


@dataclass
class Draws:
    count: int
    seed: int
    shared: dict[nn.Module, Tensor]
    stacked: bool = False
    n_rows: int = 0
    own: dict[nn.Module, Tensor] = field(default_factory=dict)
    index: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))
    calls: int = 0
    widest: int = 0
    vectorised: bool = True

    def note_size(self, values: Tensor) -> None:
        """Record a tensor that differs between draws, so that later passes can fit the cache."""
        # Images count several times over, because the layers after them add channels.
        per_row = values.numel() // max(self.n_rows, 1) * (6 if values.ndim >= 4 else 1)
        self.widest = max(self.widest, per_row)

    def uniform(self, shape: torch.Size, like: Tensor) -> Tensor:
        """Noise for a tensor of this shape, the same for every row and for any padding."""
        self.calls += 1
        n_rows = max(self.n_rows, 1)
        # Rows come second after members, or after time. Heads may be folded in with the rows.
        second = len(shape) > 2 and (self.stacked or (shape[0] % n_rows and shape[1] == n_rows))
        axis, each = (1, 1) if second else (0, 1 if shape[0] % n_rows else shape[0] // n_rows)
        self.note_size(like)
        key: Any = 0
        for dim, size in enumerate(shape):
            own = max(each, 1) if dim == axis else size
            # NumPy draws the tables, because under vmap torch would draw one for each draw.
            words = np.random.PCG64([self.seed, self.calls, dim]).random_raw((own, self.count))
            table = torch.from_numpy(words.view(np.int64)).to(like.device)
            column = table.index_select(1, self.index[None])[:, 0]
            column = column.repeat(size // own) if dim == axis and own > 1 else column
            key = key ^ column.reshape(-1, *[1] * (len(shape) - 1 - dim))
        bits = ((key ^ (key >> 29)) * _SCRAMBLE >> 41) + (1 << 22)
        return (bits.to(torch.promote_types(like.dtype, torch.float32)) + 0.5) / (1 << 23)

    def run(
        self, forward: Callable[[], tuple[Tensor, ...]], n_rows: int, device: Any
    ) -> list[Tensor]:
        """The results of `forward`, each with the draws on a new first axis."""

        def one(index: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            self.index, self.calls, self.n_rows = index, 0, n_rows
            self.own = dict(zip(self.shared, own, strict=True))
            return forward()

        each = torch.arange(self.count, device=device), *self.shared.values()
        if self.vectorised:
            try:
                return list(torch.vmap(one, randomness="different")(*each))
            except RuntimeError:  # Branching on values, or writing in place, needs a loop.
                self.vectorised = False
        return [torch.stack(parts) for parts in zip(*map(one, *each), strict=True)]


_CURRENT: ContextVar[Pass | None] = ContextVar("dubio_pass", default=None)


def current() -> Pass:
    return _CURRENT.get() or Pass()


@contextmanager
def during(state: Pass) -> Iterator[Pass]:
    token = _CURRENT.set(state)
    try:
        yield state
    finally:
        _CURRENT.reset(token)


_WHOLE_BATCH: ContextVar[int | None] = ContextVar("dubio_whole_batch", default=None)


@contextmanager
def among(n_rows: int) -> Iterator[None]:
    """Say that this process's rows are every n-th of a batch of `n_rows`."""
    token = _WHOLE_BATCH.set(n_rows if distributed.world_size() > 1 else None)
    try:
        yield
    finally:
        _WHOLE_BATCH.reset(token)


def row_noise(shape: Sequence[int], like: Tensor) -> Tensor:
    """Standard normal noise for each row, the same however a batch is split among processes."""
    whole, rank, world = _WHOLE_BATCH.get(), distributed.rank(), distributed.world_size()
    if whole is None or len(range(rank, whole, world)) != shape[0]:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    return torch.randn([whole, *shape[1:]], dtype=like.dtype, device=like.device)[rank::world]
