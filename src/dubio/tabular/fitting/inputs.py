"""What a fitted model reads of some rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio.tabular.features.words import Sparse


@dataclass(frozen=True, eq=False)
class Inputs:
    """The encoder's `cells`, any `words`, and any `answers` of the user's own model.

    `stamps` are the `Timeline`'s. Each row's `series`, and its `steps` past the end of training,
    follow from them.
    """

    cells: Tensor
    words: Sparse | None = None
    answers: Tensor | None = None
    stamps: Tensor | None = None
    steps: Tensor | None = None
    series: Tensor | None = None

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        stacked = {name: _stacked([vars(own)[name] for own in parts]) for name in parts[0]._given}
        return replace(parts[0], **stacked)

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        positions = rows if isinstance(rows, slice) or self.words is None else rows.numpy()
        return replace(self, **{name: vars(self)[name][positions] for name in self._given})

    @property
    def _given(self) -> list[str]:
        return [name for name, values in vars(self).items() if values is not None]


def _stacked(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else scipy.sparse.vstack(parts, "csr")
