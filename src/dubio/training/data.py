"""Training rows, from tensors or a loader, as an endless stream of batches."""

import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from dubio._base import batches, distributed
from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.checks import as_tensor
from dubio.model import Model
from dubio.predictive.latent import Latent

_SAMPLE_ROWS, _SAMPLE_VALUES = 4096, 1 << 21  # More start a layer better, in more time and memory.
_MAX_DEVICE_BYTES = 1 << 30  # Rows kept on a GPU save a copy each step, and take the model's room.
_LOADER_OPTIONS = ("batch_size", "collate_fn", "num_workers", "pin_memory", "worker_init_fn")


class Batch(NamedTuple):
    x: Inputs
    y: Tensor
    weight: Tensor | None = None

    def take(self, rows: slice | Tensor) -> "Batch":
        weight = None if self.weight is None else self.weight[rows]
        return Batch(batches.take(self.x, rows), self.y[rows], weight)

    def moved(self, like: Tensor) -> "Batch":
        weight = None if self.weight is None else self.weight.to(like)
        return Batch(batches.moved(self.x, like), batches.usable(self.y.to(like.device)), weight)


@dataclass(frozen=True)
class Rows:
    """Rows held in tensors. Each epoch deals them into batches of nearly equal size."""

    data: Batch
    batch_size: int

    can_split = True

    @classmethod
    def checked(
        cls, model: Model, x: Inputs, y: TensorLike, weight: TensorLike | None, batch_size: int
    ) -> Self:
        x, y = batches.each(x, as_tensor), as_tensor(y)
        if batches.count(x) != len(y) or len(y) == 0:
            raise ValueError(f"x has {batches.count(x)} rows and y has {len(y)}")
        model.check_targets(x, y)
        if weight is not None:
            dtype = torch.promote_types(model.anchor().dtype, torch.float32)
            weight = as_tensor(weight).to(y.device, dtype)
            if len(weight) != len(y) or not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"weight needs {len(y)} finite values, none of them negative")
            weight = weight / distributed.averaged(weight.mean(0))
        return cls(Batch(x, y, weight), batch_size)

    @property
    def n_rows(self) -> int:
        return len(self.data.y)

    @property
    def n_batches(self) -> int:
        return math.ceil(self.n_rows / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(self.n_rows, device=self.data.y.device)
        return map(self.data.take, order.tensor_split(self.n_batches))

    def subset(self, rows: Tensor, *, training: bool) -> "Rows":
        return Rows(self.data.take(rows), self.batch_size)

    def weighted(self, weight: Tensor) -> "Rows":
        """With its weights times these, `[N, S]`."""
        x, y, own = self.data
        weight = weight.to(y.device)
        weight = weight if own is None else weight * own.reshape(len(y), -1)
        return Rows(Batch(x, y, weight), self.batch_size)


@dataclass(frozen=True)
class Loaded:
    """Rows from a DataLoader, or from any batches that can be gone through again."""

    loader: Iterable[object]
    n_rows: int
    n_batches: int
    weight: Tensor | None = None

    @classmethod
    def checked(cls, model: Model, loader: object, n_rows: int | None = None) -> Self:
        if isinstance(loader, Tensor) or not isinstance(loader, Iterable):
            raise TypeError("pass both x and y, or a DataLoader of (x, y) batches")
        if isinstance(loader, Iterator):
            raise TypeError("a generator runs dry after one epoch: pass a DataLoader or a list")
        x, y = next(batches.pairs(loader))
        model.check_targets(x, y)
        if n_rows is not None:
            return cls(loader, n_rows, math.ceil(n_rows / len(y) / distributed.world_size()))
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, Sized) and isinstance(loader, Sized):
            return cls(loader, len(sampler), len(loader))
        sizes = [len(y) for _, y in batches.pairs(loader)]
        return cls(loader, sum(sizes), len(sizes))

    def __iter__(self) -> Iterator[Batch]:
        if self.weight is None:
            return (Batch(x, y) for x, y in batches.pairs(self.loader))
        # The rows are dealt here, so that each batch's weights are known.
        old = self.loader
        assert isinstance(old, DataLoader)
        assert old.batch_size is not None
        groups = torch.randperm(self.n_rows).split(old.batch_size)[: self.n_batches]
        options = {name: getattr(old, name) for name in _LOADER_OPTIONS if name != "batch_size"}
        loader = DataLoader(
            old.dataset, batch_sampler=[rows.tolist() for rows in groups], **options
        )
        pairs = zip(batches.pairs(loader), groups, strict=True)
        return (Batch(x, y, self.weight[rows]) for (x, y), rows in pairs)

    def weighted(self, weight: Tensor) -> "Loaded":
        """With a weight `[N, S]` for each row and member. It must be a loader that `can_split`."""
        return replace(self, weight=weight)

    def set_epoch(self, epoch: int) -> None:
        """A `DistributedSampler` repeats its order unless it is told the epoch."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (self.loader, batch_sampler))
        for sampler in (batch_sampler, *samplers):
            if tell := getattr(sampler, "set_epoch", None):
                tell(epoch)

    @property
    def can_split(self) -> bool:
        """Whether it is a plain DataLoader that goes through its whole data set."""
        loader = self.loader
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            return False
        plain = type(loader.sampler) in (RandomSampler, SequentialSampler)
        return plain and isinstance(loader.dataset, Sized) and len(loader.dataset) == self.n_rows

    def subset(self, rows: Tensor, *, training: bool) -> "Loaded":
        old = self.loader
        assert isinstance(old, DataLoader)
        options = {name: getattr(old, name) for name in _LOADER_OPTIONS}
        options["drop_last"] = training and old.drop_last and len(rows) >= options["batch_size"]
        loader = DataLoader(Subset(old.dataset, rows.tolist()), shuffle=True, **options)
        return Loaded(loader, len(rows), len(loader))


Source = Rows | Loaded


def split(rows: Source, share: float) -> tuple[Source, Source]:
    """The rows to train on, and a random share to hold out."""
    if not rows.can_split:
        raise ValueError("this loader cannot be split: pass a second loader as validation")
    count = max(round(share * rows.n_rows), 1)
    if not 0 < share < 1 or count >= rows.n_rows:
        raise ValueError(f"cannot hold out a share of {share} of {rows.n_rows} rows")
    kept, held_out = torch.randperm(rows.n_rows).split([rows.n_rows - count, count])
    return rows.subset(kept, training=True), rows.subset(held_out, training=False)


class Stream:
    """Epoch after epoch of batches on the model's device. It can be saved and resumed.

    Under `torchrun`, processes that hold the same tensors each take every n-th row of a batch.
    Otherwise each is taken to hold its own share of the rows.
    """

    def __init__(self, rows: Source, like: Tensor, n_rows: int | None = None) -> None:
        if isinstance(rows, Rows) and not like.is_cpu and _fits_on_device(rows):
            rows = Rows(rows.data.moved(like), rows.batch_size)
        self.rows = rows
        self.like = like
        self.shared = isinstance(rows, Rows) and distributed.same_everywhere(
            rows.data.y, *batches.parts_of(rows.data.x)
        )
        self.n_rows, self.n_batches = rows.n_rows, rows.n_batches
        if not self.shared:
            self.n_rows = int(distributed.summed(torch.tensor(rows.n_rows)))
            total_batches = int(distributed.summed(torch.tensor(rows.n_batches)))
            self.n_batches = math.ceil(total_batches / distributed.world_size())
        self.n_rows = n_rows or self.n_rows
        self._begin_epoch(0)
        first = next(self._batches)
        self._batches: Iterator[Batch] = chain([first], self._batches)
        self._batch_size = len(first.y)
        self.first, _ = self._own_part(first)

    def __next__(self) -> tuple[Batch, int]:
        """A batch, and how many rows it has on all processes together."""
        batch = next(self._batches, None)
        if batch is None:
            self._begin_epoch(self._epoch + 1)
            batch = next(self._batches)
        self._used += 1
        return self._own_part(batch)

    def _own_part(self, batch: Batch) -> tuple[Batch, int]:
        world = distributed.world_size()
        if self.shared and 1 < world <= len(batch.y):
            return batch.take(slice(distributed.rank(), None, world)).moved(self.like), len(batch.y)
        return batch.moved(self.like), len(batch.y) * world

    @cached_property
    def sample(self) -> Batch:
        """Up to a few thousand rows, from all processes and on the model's device."""
        row_size = max(batches.first(self.first.x)[0].numel(), 1)
        count = min(_SAMPLE_ROWS, _SAMPLE_VALUES / row_size)
        parts = list(islice(self.rows, math.ceil(count / self._batch_size)))
        if not self.shared and distributed.world_size() > 1:
            on_cpu = [part.moved(self.like.new_empty(0, device="cpu")) for part in parts]
            parts = list(chain.from_iterable(distributed.gathered(on_cpu)))
        first, *others = parts
        parts = [first, *(p for p in others if batches.can_join((p.x, p.y), (first.x, first.y)))]
        weights = [part.weight for part in parts if part.weight is not None]
        x, y = batches.joined([part.x for part in parts]), torch.cat([part.y for part in parts])
        return Batch(x, y, torch.cat(weights) if weights else None).moved(self.like)

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if isinstance(self.rows, Loaded):
            self.rows.set_epoch(epoch)
        self._epoch_states = [generator.get_state() for generator in self._generators()]
        self._batches = iter(self.rows)
        self._used = 0

    def _generators(self) -> Iterator[torch.Generator]:
        yield torch.default_generator
        if self.like.is_cuda:
            yield torch.cuda.default_generators[self.like.device.index]
        own = getattr(getattr(self.rows, "loader", None), "generator", None)
        if own is not None:
            yield own

    def state_dict(self) -> dict[str, object]:
        now = [generator.get_state() for generator in self._generators()]
        return {"epoch": self._epoch_states, "number": self._epoch, "used": self._used, "now": now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Deal the current epoch again, and pass over what was used."""
        for generator, saved in zip(self._generators(), state["epoch"], strict=True):
            generator.set_state(saved)
        self._begin_epoch(state.get("number", 0))
        self._used = sum(1 for _ in islice(self._batches, state["used"]))
        for generator, saved in zip(self._generators(), state["now"], strict=True):
            generator.set_state(saved)


def _fits_on_device(rows: Rows) -> bool:
    return batches.first(rows.data.x).nbytes <= _MAX_DEVICE_BYTES


def held_out_loss(rows: Source, model: Model) -> float:
    """The mean negative log-likelihood of `rows` under the mixture of a model's opinions."""
    total, mass = torch.zeros(2, dtype=torch.float64)
    for x, y, weight in [rows.data] if isinstance(rows, Rows) else rows:
        output = model.outputs(x)
        output = model.likelihood.draws_from(output) if isinstance(output, Latent) else output
        log_probs = model.likelihood.log_prob(output, y.to(output.device))
        nll = (math.log(len(output)) - log_probs.logsumexp(0)).cpu()
        weight = torch.ones(len(y)) if weight is None else weight.reshape(len(y), -1).mean(1)
        total = total + (nll * weight.cpu()).sum()
        mass = mass + weight.sum().cpu()
    return float(total / mass)
