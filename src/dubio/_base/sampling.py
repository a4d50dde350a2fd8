"""A random sample of a stream of batches, in bounded memory."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dubio._base.randomness import new_generator

_Part = TypeVar("_Part")


class Sample(Generic[_Part]):
    """Each row is kept with one chance, which halves whenever more than `max_rows` are held.

    The batches stay apart, so they may differ in shape. `take` picks rows from one of them.
    """

    def __init__(self, max_rows: int, take: Callable[[_Part, Tensor], _Part]) -> None:
        self.max_rows = max_rows
        self.parts: list[tuple[_Part, Tensor]] = []
        self._take = take
        self._share = 1.0
        self._n_rows = 0
        self._generator = new_generator(0)

    def add(self, part: _Part, y: Tensor) -> None:
        self._keep(part, y, self._share)
        while self._n_rows > self.max_rows:
            parts, self.parts, self._n_rows = self.parts, [], 0
            self._share /= 2
            for own in parts:
                self._keep(*own, 0.5)

    def _keep(self, part: _Part, y: Tensor, share: float) -> None:
        rows = (torch.rand(len(y), generator=self._generator) < share).nonzero()[:, 0]
        if len(rows):
            self.parts.append((self._take(part, rows), y[rows]))
            self._n_rows += len(rows)
