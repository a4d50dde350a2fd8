"""Symmetric trees as tensors. A tree asks every row the same questions, so nothing branches."""

from dataclasses import dataclass
from functools import cached_property
from operator import gt

import torch
from torch import Tensor

from dubio._base.chunks import chunk_slices, needed_for_any
from dubio._base.comparing import as_bytes, compared
from dubio.storage import storable
from dubio.tabular.problem import Rows

_CELLS_PER_PASS = 1 << 18


@storable("forest")
@dataclass(frozen=True, eq=False)
class Forest:
    """Question q asks whether input `inputs[q]` is over `thresholds[q]`.

    `questions` (`[depth, trees]`) are those of each tree, and their answers are the binary digits
    of a leaf. `leaves` is `[outputs, trees, 2 ** depth]`. An unknown input takes its `imputation`.
    """

    inputs: Tensor
    thresholds: Tensor
    questions: Tensor
    leaves: Tensor
    bias: Tensor
    imputation: Tensor

    def __post_init__(self) -> None:
        """A file may claim anything."""
        depth, n_trees = self.questions.shape
        shapes = self.leaves.shape, self.thresholds.shape
        is_whole = shapes == ((len(self.bias), n_trees, 2**depth), self.inputs.shape) and depth <= 8
        pairs = (self.questions, len(self.inputs)), (self.inputs, len(self.imputation))
        if not is_whole or any(((own < 0) | (own >= limit)).any() for own, limit in pairs):
            raise ValueError("a forest's questions do not match its leaves or inputs")

    @cached_property
    def _by_precision(self) -> dict[torch.dtype, tuple[Tensor, Tensor, Tensor]]:
        """The imputation, the thresholds, and every tree's leaves in one row for each output."""
        parts = self.imputation, self.thresholds[:, None], self.leaves.flatten(1)
        return {
            own: (parts[0].to(own), parts[1].to(own), parts[2].to(own))
            for own in (torch.float32, torch.float64)
        }

    @cached_property
    def _first_leaves(self) -> Tensor:
        return torch.arange(self.leaves.shape[1], dtype=torch.int32)[:, None] * self.leaves.shape[2]

    def __call__(self, rows: Rows) -> Tensor:
        """`[N, outputs]`."""
        imputation, thresholds, leaves = self._by_precision[rows.x.dtype]
        columns = rows.x.T.contiguous()
        if needed_for_any(columns.sum(0).isnan()):
            columns = torch.where(columns.isnan(), imputation[:, None], columns)
        size = max(_CELLS_PER_PASS // self.leaves.shape[1], 256)
        parts = (columns[:, own] for own in chunk_slices(columns, size, axis=1))
        return torch.cat([self._sums(own, thresholds, leaves) for own in parts]) + self.bias

    def _sums(self, columns: Tensor, thresholds: Tensor, leaves: Tensor) -> Tensor:
        answers = as_bytes(compared(gt, columns.index_select(0, self.inputs), thresholds))
        leaf = answers.index_select(0, self.questions[-1])
        for level in reversed(range(len(self.questions) - 1)):
            leaf = leaf + leaf + answers.index_select(0, self.questions[level])
        places = (leaf.int() + self._first_leaves).flatten()
        return torch.stack([own.index_select(0, places).view_as(leaf).sum(0) for own in leaves], 1)
