"""Training rows, from tensors or a loader, as an endless stream of batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from dubio._base import batches, distributed
from dubio._base.batches import Inputs
from dubio._base.checks import as_tensor
from dubio.model import Model
from dubio.predictive.latent import Latent

RawBatch = tuple[Inputs, Tensor, Tensor | None]
# The last entry counts the batch's rows on all processes together.
WeightedBatch = tuple[Inputs, Tensor, Tensor | None, int]

_SAMPLE_ROWS = 4096
_MAX_DEVICE_BYTES = 1 << 30


@dataclass(frozen=True)
class Rows:
    """Rows held in tensors. Each epoch deals them into batches of nearly equal size."""

    x: Inputs
    y: Tensor
    weight: Tensor | None
    batch_size: int

    can_split = True

    @classmethod
    def checked(cls, model: Model, x: Inputs, y: Any, weight: Any, batch_size: int) -> Self:
        x, y = batches.each(x, lambda part: part), as_tensor(y)
        if batches.count(x) != len(y) or len(y) == 0:
            raise ValueError(f"x has {batches.count(x)} rows and y has {len(y)}")
        model.check_targets(x, y)
        if weight is not None:
            weight = as_tensor(weight).to(y.device, model.anchor().dtype)
            if len(weight) != len(y) or not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"weight needs {len(y)} finite values, none of them negative")
            weight = weight / distributed.averaged(weight.mean(0))
        return cls(x, y, weight, batch_size)

    @property
    def n_rows(self) -> int:
        return len(self.y)

    def __len__(self) -> int:
        return math.ceil(self.n_rows / self.batch_size)

    def __iter__(self) -> Iterator[RawBatch]:
        order = torch.randperm(self.n_rows, device=self.y.device)
        return (self._at(rows) for rows in order.tensor_split(len(self)))

    def _at(self, rows: Tensor) -> RawBatch:
        weight = None if self.weight is None else self.weight[rows]
        return batches.take(self.x, rows), self.y[rows], weight

    def to(self, device: torch.device) -> Self:
        x, weight = batches.each(self.x, lambda part: part.to(device)), self.weight
        return type(self)(
            x, self.y.to(device), None if weight is None else weight.to(device), self.batch_size
        )

    def split(self, share: float) -> tuple[Self, Self]:
        parts = _two_parts(self.n_rows, share)
        kept, held_out = (type(self)(*self._at(rows), self.batch_size) for rows in parts)
        return kept, held_out


@dataclass(frozen=True)
class Loaded:
    """Rows from a DataLoader, or from any batches that can be gone through again."""

    loader: Iterable[Any]
    n_rows: int
    n_batches: int

    @classmethod
    def checked(cls, model: Model, loader: Iterable[Any], n_rows: int | None = None) -> Self:
        if isinstance(loader, Tensor) or not isinstance(loader, Iterable):
            raise TypeError("pass both x and y, or a DataLoader of (x, y) batches")
        if isinstance(loader, Iterator):
            raise TypeError("a generator runs dry after one epoch: pass a DataLoader or a list")
        for x, y in batches.pairs(loader):
            model.check_targets(x, y)
            break
        else:
            raise ValueError("the loader gives no batches")
        if n_rows is not None:
            return cls(loader, n_rows, math.ceil(n_rows / len(y) / distributed.world_size()))
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, Sized) and isinstance(loader, Sized):
            return cls(loader, len(sampler), len(loader))
        sizes = [len(y) for _, y in batches.pairs(loader)]
        return cls(loader, sum(sizes), len(sizes))

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[RawBatch]:
        return ((x, y, None) for x, y in batches.pairs(self.loader))

    @property
    def can_split(self) -> bool:
        """Whether it is a plain DataLoader that goes through its whole data set."""
        loader = self.loader
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            return False
        plain = type(loader.sampler) in (RandomSampler, SequentialSampler)
        return plain and isinstance(loader.dataset, Sized) and len(loader.dataset) == self.n_rows

    def split(self, share: float) -> tuple[Self, Self]:
        old: Any = self.loader
        names = ("batch_size", "collate_fn", "num_workers", "pin_memory", "worker_init_fn")
        options = {name: getattr(old, name) for name in names}
        parts = _two_parts(self.n_rows, share)
        kept, held_out = (
            DataLoader(Subset(old.dataset, rows.tolist()), shuffle=True, drop_last=drop, **options)
            for rows, drop in zip(
                parts, (old.drop_last and len(parts[0]) >= old.batch_size, False), strict=True
            )
        )
        return type(self)(kept, len(parts[0]), len(kept)), type(self)(
            held_out, len(parts[1]), len(held_out)
        )


def _two_parts(n_rows: int, share: float) -> tuple[Tensor, ...]:
    held = max(round(share * n_rows), 1)
    if not 0 < share < 1 or held >= n_rows:
        raise ValueError(f"cannot hold out a share of {share} of {n_rows} rows")
    return torch.randperm(n_rows).split([n_rows - held, held])


class Stream:
    """Epoch after epoch of batches on the model's device. It can be saved and resumed.

    Under `torchrun`, processes that hold the same tensors each take every n-th row of a batch.
    Otherwise each is taken to hold its own share of the rows.
    """

    def __init__(self, rows: Rows | Loaded, like: Tensor, n_rows: int | None = None) -> None:
        if isinstance(rows, Rows) and like.device.type != "cpu" and _fits_on_device(rows):
            rows = rows.to(like.device)
        self.rows, self.like, world = rows, like, distributed.world_size()
        self.shared = isinstance(rows, Rows) and distributed.same_everywhere(rows.y)
        counts = torch.tensor([rows.n_rows, len(rows)])
        counts = counts * torch.tensor([1, world]) if self.shared else distributed.summed(counts)
        self.n_rows, self.n_batches = n_rows or int(counts[0]), math.ceil(int(counts[1]) / world)
        self._batches: Iterator[RawBatch]
        self._raw: RawBatch
        self._begin_epoch()
        self.first = next(self)
        self._batches = chain([self._raw], self._batches)
        self._used = 0

    def __next__(self) -> WeightedBatch:
        raw = next(self._batches, None)
        if raw is None:
            self._begin_epoch()
            raw = next(self._batches)
        self._raw, self._used = raw, self._used + 1
        (x, y, weight), world = raw, distributed.world_size()
        whole = len(y) * world
        if self.shared and 1 < world <= len(y):
            own, whole = slice(distributed.rank(), None, world), len(y)
            x, y, weight = batches.take(x, own), y[own], None if weight is None else weight[own]
        weight = None if weight is None else weight.to(self.like)
        return batches.moved(x, self.like), y.to(self.like.device), weight, whole

    def sample(self) -> tuple[Inputs, Tensor]:
        """A few thousand rows, for layers that start from data."""
        parts = list(islice(self.rows, math.ceil(_SAMPLE_ROWS / len(self._raw[1]))))
        x = _joined([part[0] for part in parts])
        return batches.moved(x, self.like), torch.cat([p[1] for p in parts]).to(self.like.device)

    def _begin_epoch(self) -> None:
        self._epoch_states = [generator.get_state() for generator in self._generators()]
        self._batches = iter(self.rows)
        self._used = 0

    def _generators(self) -> list[torch.Generator]:
        own = getattr(getattr(self.rows, "loader", None), "generator", None)
        device = self.like.device
        on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        return [torch.default_generator, *on_gpu, *([] if own is None else [own])]

    def state_dict(self) -> dict[str, Any]:
        now = [generator.get_state() for generator in self._generators()]
        return {"epoch": self._epoch_states, "used": self._used, "now": now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Deal the current epoch again, and pass over what was used."""
        for generator, saved in zip(self._generators(), state["epoch"], strict=True):
            generator.set_state(saved)
        self._begin_epoch()
        self._used = sum(1 for _ in islice(self._batches, state["used"]))
        for generator, saved in zip(self._generators(), state["now"], strict=True):
            generator.set_state(saved)


def _joined(parts: Sequence[Any]) -> Inputs:
    """Batches of inputs, which all have the same structure, as one."""
    if isinstance(parts[0], Mapping):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(map(_joined, zip(*parts, strict=True)))
    return torch.cat(list(parts))


def _fits_on_device(rows: Rows) -> bool:
    return batches.first(rows.x).nbytes <= _MAX_DEVICE_BYTES


def held_out_score(rows: Rows | Loaded) -> Callable[[Model], float]:
    """The mean negative log-likelihood of `rows` under the mixture of a model's opinions."""

    def score(model: Model) -> float:
        total, mass = torch.zeros(2, dtype=torch.float64)
        whole = [(rows.x, rows.y, rows.weight)] if isinstance(rows, Rows) else rows
        for x, y, weight in whole:
            output = model.outputs(x)
            output = model.likelihood.draws_from(output) if isinstance(output, Latent) else output
            log_probs = model.likelihood.log_prob(output, y.to(output.device))
            nll = (math.log(len(output)) - log_probs.logsumexp(0)).cpu()
            weight = torch.ones(len(y)) if weight is None else weight.reshape(len(y), -1).mean(1)
            total, mass = total + (nll * weight.cpu()).sum(), mass + weight.sum().cpu()
        return float(total / mass)

    return score
