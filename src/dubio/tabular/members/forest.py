"""Symmetric trees as tensors. A tree asks every row the same questions, so nothing branches."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dubio._base.chunks import chunk_slices
from dubio.storage import storable
from dubio.tabular.problem import Rows

_CELLS_PER_PASS = 1 << 19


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
    def _leaves(self) -> Tensor:
        return self.leaves.double()

    def __call__(self, rows: Rows) -> Tensor:
        """`[N, outputs]`."""
        x = torch.where(rows.x.isnan(), self.imputation, rows.x)
        size = max(_CELLS_PER_PASS // self.leaves.shape[:2].numel(), 256)
        return torch.cat([self._sums(x[own].T) for own in chunk_slices(x, size)]) + self.bias

    def _sums(self, columns: Tensor) -> Tensor:
        answers = (columns.index_select(0, self.inputs) > self.thresholds[:, None]).to(torch.uint8)
        leaf = answers.index_select(0, self.questions[-1])
        for level in reversed(range(len(self.questions) - 1)):
            leaf = leaf + leaf + answers.index_select(0, self.questions[level])
        return self._leaves.gather(2, leaf.long().expand(len(self.bias), -1, -1)).sum(1).T
