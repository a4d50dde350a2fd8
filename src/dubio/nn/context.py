"""What layers may know about the pass through a `Model` that they are part of.

At prediction, a network with random layers runs once for each of `count` draws, all at once under
`vmap`. What comes before the first random layer therefore runs only once. Noise depends on the
draw and on the position within a row, never on the row, so no answer depends on its batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from dubio._base import distributed
from dubio._base.randomness import private_randomness

_SCRAMBLE = 0x5851F42D4C957F2D  # The multiplier of Knuth's 64-bit congruential generator.
# Of a large map's draws. More would leave the cache, though they share the layers before the first.
_VALUES_AT_ONCE = 1 << 21
_IMAGE_COST = 6  # Images count several times over, because the layers after them add channels.


@dataclass
class Pass:
    """A `terminal` distribution layer serves as the likelihood, and so hands its input on.

    In training, layers may read `y` and add to `penalties`, each a mean over the rows. This
    process's rows are every n-th of a batch of `total_rows`.
    """

    terminal: Sequence[nn.Module] = ()
    y: Tensor | None = None
    penalties: list[Tensor] = field(default_factory=list)
    total_rows: int | None = None
    draws: "Draws | None" = None


@dataclass
class Draws:
    """`shared` holds all that each layer drew, and `own` its part for the draw at `index`."""

    count: int
    seed: int
    stacked: bool
    shared: dict[nn.Module, Tensor] = field(default_factory=dict)
    n_rows: int = 0
    own: dict[nn.Module, Tensor] = field(default_factory=dict)
    index: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))
    calls: int = 0
    widest: int = 0
    vectorised: bool = True
    needs_generator: bool = False

    def note_size(self, values: Tensor) -> None:
        """Record a tensor that differs between draws, so that later passes can fit the cache."""
        self.widest = max(self.widest, row_cost(values, self.n_rows))

    def learn_from(self, other: "Draws") -> None:
        """Keep what a pass found out about the network, for later passes."""
        self.widest = other.widest
        self.vectorised = other.vectorised
        self.needs_generator = other.needs_generator

    def uniform(self, shape: torch.Size, like: Tensor) -> Tensor:
        """Noise for a tensor of this shape, the same for every row and for any padding."""
        self.calls += 1
        self.note_size(like)
        # Rows come second after members, or after time. Heads may be folded in with the rows.
        per_row, remainder = divmod(shape[0], max(self.n_rows, 1))
        after_time = len(shape) > 2 and remainder > 0 and shape[1] == self.n_rows
        periods = list(shape)
        if after_time or (len(shape) > 2 and self.stacked):
            periods[1] = 1
        else:
            periods[0] = 1 if remainder else max(per_row, 1)
        key = torch.zeros((), dtype=torch.long, device=like.device)
        for dim, (size, period) in enumerate(zip(shape, periods, strict=True)):
            # NumPy draws the tables, because under vmap torch would draw one for each draw.
            words = np.random.PCG64([self.seed, self.calls, dim]).random_raw((period, self.count))
            table = torch.from_numpy(words.view(np.int64)).to(like.device)
            column = table.index_select(1, self.index[None])[:, 0]
            column = column.repeat(size // period) if 1 < period < size else column
            key = key ^ column.reshape(-1, *[1] * (len(shape) - 1 - dim))
        # The top 23 bits of the hash, which float32 holds exactly.
        bits = ((key ^ (key >> 29)) * _SCRAMBLE >> 41) + (1 << 22)
        return (bits.to(torch.promote_types(like.dtype, torch.float32)) + 0.5) / (1 << 23)

    def run(self, forward: Callable[[], tuple[Tensor, ...]], device: torch.device) -> list[Tensor]:
        """The results of `forward`, each with the draws on a new first axis."""

        def one(index: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            self.index = index
            self.calls = 0
            self.own = dict(zip(self.shared, own, strict=True))
            return forward()

        each = torch.arange(self.count, device=device), *self.shared.values()
        at_once = None
        if device.type == "cpu" and self.widest * self.count > 4 * _VALUES_AT_ONCE:
            at_once = max(_VALUES_AT_ONCE // self.widest, 1)
        if self.vectorised and not self.needs_generator:
            try:  # Most passes leave torch's generator alone, and need not wait for other threads.
                return list(torch.vmap(one, randomness="error", chunk_size=at_once)(*each))
            except RuntimeError as error:
                self.needs_generator = True
                self.vectorised = "random" in str(error)
        with private_randomness(self.seed, device):
            if self.vectorised:
                try:
                    return list(torch.vmap(one, randomness="different")(*each))
                except RuntimeError:  # Branching on values, or writing in place, needs a loop.
                    self.vectorised = False
            return [torch.stack(parts) for parts in zip(*map(one, *each), strict=True)]


def row_cost(values: Tensor, n_rows: int) -> int:
    return values.numel() // max(n_rows, 1) * (_IMAGE_COST if values.ndim >= 4 else 1)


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


def row_noise(shape: Sequence[int], like: Tensor) -> Tensor:
    """Standard normal noise for each row, the same however a batch is split among processes."""
    total = current().total_rows
    rank, world = distributed.rank(), distributed.world_size()
    if total is None or world == 1 or len(range(rank, total, world)) != shape[0]:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    return torch.randn([total, *shape[1:]], dtype=like.dtype, device=like.device)[rank::world]
