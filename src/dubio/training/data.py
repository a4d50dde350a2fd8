"""Training rows, from tensors or a loader, as an endless stream of batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dubio import batches
from dubio.batches import Inputs
from dubio.checks import as_tensor, check_finite
from dubio.model import Model

WeightedBatch = tuple[Inputs, Tensor, Tensor | None]


@dataclass(frozen=True)
class Rows:
    """Rows held in tensors. Each epoch deals them into batches of nearly equal size."""

    x: Inputs
    y: Tensor
    weight: Tensor | None
    batch_size: int

    @classmethod
    def checked(cls, model: Model, x: Inputs, y: Any, weight: Any, batch_size: int) -> Self:
        x, y = batches.each(x, lambda part: part), as_tensor(y)
        if batches.count(x) != len(y) or len(y) == 0:
            raise ValueError(f"x has {batches.count(x)} rows and y has {len(y)}")
        check_finite("y", y)
        if weight is not None:
            weight = as_tensor(weight).to(model.anchor().dtype)
            if len(weight) != len(y) or not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"weight needs {len(y)} finite values, none of them negative")
            weight = weight / weight.mean(0)
        output = model.outputs(batches.take(x, slice(2)))
        model.likelihood.check_targets(y, output.shape[-1])
        return cls(x, y, weight, batch_size)

    @property
    def n_rows(self) -> int:
        return len(self.y)

    def __len__(self) -> int:
        return math.ceil(self.n_rows / self.batch_size)

    def __iter__(self) -> Iterator[WeightedBatch]:
        order = torch.randperm(self.n_rows).to(self.y.device)
        return (self._at(rows) for rows in order.tensor_split(len(self)))

    def _at(self, rows: Tensor) -> WeightedBatch:
        weight = None if self.weight is None else self.weight[rows]
        return batches.take(self.x, rows), self.y[rows], weight

    def split(self, share: float) -> tuple[Self, Self]:
        held = max(round(share * self.n_rows), 1)
        if not 0 < share < 1 or held >= self.n_rows:
            raise ValueError(f"cannot hold out a share of {share} of {self.n_rows} rows")
        parts = torch.randperm(self.n_rows).split([self.n_rows - held, held])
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
            model.likelihood.check_targets(y, model.outputs(x).shape[-1])
            break
        else:
            raise ValueError("the loader gives no batches")
        if n_rows is not None:
            return cls(loader, n_rows, math.ceil(n_rows / len(y)))
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, Sized) and isinstance(loader, Sized):
            return cls(loader, len(sampler), len(loader))
        sizes = [len(y) for _, y in batches.pairs(loader)]
        return cls(loader, sum(sizes), len(sizes))

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[WeightedBatch]:
        return ((x, y, None) for x, y in batches.pairs(self.loader))


def endless(rows: Rows | Loaded, like: Tensor) -> Iterator[WeightedBatch]:
    while True:
        for x, y, weight in rows:
            yield (
                batches.moved(x, like),
                y.to(like.device),
                None if weight is None else weight.to(like),
            )


def held_out_score(rows: Rows | Loaded) -> Callable[[Model], float]:
    """The mean negative log-likelihood of `rows` under the mixture of a model's opinions."""

    def score(model: Model) -> float:
        total, mass = torch.zeros(2, dtype=torch.float64)
        whole = [(rows.x, rows.y, rows.weight)] if isinstance(rows, Rows) else rows
        for x, y, weight in whole:
            output = model.outputs(x)
            log_probs = model.likelihood.log_prob(output, y.to(output.device))
            nll = (math.log(len(output)) - log_probs.logsumexp(0)).cpu()
            weight = torch.ones(len(y)) if weight is None else weight.reshape(len(y), -1).mean(1)
            total, mass = total + (nll * weight.cpu()).sum(), mass + weight.sum().cpu()
        return float(total / mass)

    return score
