"""The arguments of `fit`, read and encoded."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.arrays import Booleans
from dubio.evaluation.profile import Profile
from dubio.files.table import Table, TableLike, as_table
from dubio.tabular.features.columns import REPEATED_ID, Ignored, Text
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.words import (
    MAX_DENSE_COLUMNS,
    Sparse,
    SparseColumns,
    Vocabulary,
    as_sparse,
)
from dubio.tabular.fitting.fitted import Targets
from dubio.tabular.folds import Folds, related_rows
from dubio.tabular.members.own import given
from dubio.tabular.problem import Problem

# A slip in a target would wreck training, but still counts against the intervals.
_OUTLIER_WEIGHT = 1e-6


@dataclass(frozen=True, eq=False)
class TrainingSet(Generic[Targets]):
    """`table` has the rows that are `kept`, and all else is about those.

    `inputs` are for the user's own model.
    """

    table: Table
    kept: Booleans
    outcomes: pd.DataFrame
    weight: Tensor
    encoder: Encoder
    cells: Tensor
    x: Tensor
    layout: Layout
    profiles: list[Profile | None]
    targets: Targets
    words: Sparse | None = None
    inputs: given.Inputs = None

    @cached_property
    def _latent(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.targets.latent(self.outcomes)

    @property
    def outliers(self) -> Tensor:
        """Which rows' targets lie far beyond all others."""
        return self._latent[2]

    def groups_or_ids(self, groups: pd.Series | None) -> pd.Series | None:
        name = self.repeated_id()
        return self.table.frame[name] if groups is None and name is not None else groups

    def units(self, groups: pd.Series | None) -> Tensor:
        """A number for each set of rows that must be held out together."""
        return related_rows(self.x, self._latent[0], groups, discrete=self.targets.discrete)

    def folds(self, units: Tensor) -> Folds:
        latent, spans, _ = self._latent
        return Folds.shuffled(units, strata=latent if spans is None else None)

    def outcome_matrix(self) -> Tensor:
        """`[N, D]`, and one-hot for classes."""
        numbers, head = self.targets.as_numbers(self.outcomes), self.targets.head
        if head.classifies:
            return torch.nn.functional.one_hot(numbers, head.size).double()
        return numbers.reshape(len(numbers), -1)

    def problem(self, folds: Folds, device: torch.device) -> Problem:
        latent, spans, outliers = self._latent
        trusted = self.weight.where(~outliers, _OUTLIER_WEIGHT)
        fields = self.x, latent, spans, trusted, self.layout, self.targets.head, folds, device
        return Problem(*fields, target_map=self.targets.target_map, words=self.words)

    def of_rows(self, rows: Tensor, encoder: Encoder, cells: Tensor) -> Self:
        """These rows, whose `cells` another encoder reads."""
        own = rows.numpy()
        x, layout, profiles = encoder.encode_training(cells)
        return replace(
            self,
            table=self.table.holding(self.table.frame.iloc[own]),
            outcomes=self.outcomes.iloc[own],
            weight=self.weight[rows],
            encoder=encoder,
            cells=cells,
            x=x,
            layout=layout,
            profiles=profiles,
            words=None if self.words is None else self.words[own],
            inputs=None if self.inputs is None else given.take(self.inputs, own),
        )

    def vocabularies(self) -> list[Vocabulary]:
        texts = (column.name for column in self.encoder.columns if isinstance(column, Text))
        return [Vocabulary.fit(self.table.frame[name]) for name in texts]

    def repeated_id(self) -> str | None:
        ignored = (column for column in self.encoder.columns if isinstance(column, Ignored))
        return next((column.name for column in ignored if column.reason == REPEATED_ID), None)


def table_of(X: TableLike) -> tuple[Table, SparseColumns | None, Sparse | None]:
    """A wide sparse matrix becomes a table that summarises it, and its words."""
    if not scipy.is_sparse(X) or np.shape(X)[-1] <= MAX_DENSE_COLUMNS:  # type: ignore[arg-type]
        return as_table(X), None, None
    matrix = as_sparse(X)
    wide = SparseColumns.fit(matrix)
    words = wide.words(matrix)
    return as_table(wide.summary(words)), wide, words
