"""The arguments of `fit`, read and encoded."""

from dataclasses import dataclass
from typing import Generic

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from dubio._base.arrays import Booleans
from dubio._base.checks import as_tensor
from dubio.evaluation.profile import Profile
from dubio.files.dates import timestamps
from dubio.files.table import Table, TableLike, as_table
from dubio.tabular.estimators.fitted import Targets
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
from dubio.tabular.folds import Folds, related_rows
from dubio.tabular.problem import Problem

# A slip in a target would wreck training, but still counts against the intervals.
_OUTLIER_WEIGHT = 1e-6


@dataclass(frozen=True, eq=False)
class TrainingSet(Generic[Targets]):
    """`table` has the rows that are `kept`, and all else is about those."""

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

    def problem(
        self, groups: pd.Series | None, times: pd.Series | None, device: torch.device
    ) -> tuple[Problem, Tensor]:
        """Also which rows' targets are outliers."""
        targets = self.targets
        latent, spans, outliers = targets.latent(self.outcomes)
        if times is not None:
            folds = Folds.in_time(as_tensor(timestamps(times, self.encoder.dialect)))
        else:
            groups = self._repeated_id() if groups is None else groups
            units = related_rows(self.x, latent, groups, discrete=targets.discrete)
            folds = Folds.shuffled(units, strata=latent if spans is None else None)
        trusted = self.weight.where(~outliers, _OUTLIER_WEIGHT)
        fields = self.x, latent, spans, trusted, self.layout, targets.head, folds, device
        return Problem(*fields, target_map=targets.target_map), outliers

    def vocabularies(self) -> list[Vocabulary]:
        texts = (column.name for column in self.encoder.columns if isinstance(column, Text))
        return [Vocabulary.fit(self.table.frame[name]) for name in texts]

    def _repeated_id(self) -> pd.Series | None:
        ignored = (column for column in self.encoder.columns if isinstance(column, Ignored))
        names = (column.name for column in ignored if column.reason == REPEATED_ID)
        return next((self.table.frame[name] for name in names), None)


def table_of(X: TableLike) -> tuple[Table, SparseColumns | None, Sparse | None]:
    """A wide sparse matrix becomes a table that summarises it, and its words."""
    if not sparse.issparse(X) or np.shape(X)[-1] <= MAX_DENSE_COLUMNS:  # type: ignore[arg-type]
        return as_table(X), None, None
    matrix = as_sparse(X)
    wide = SparseColumns.fit(matrix)
    words = wide.words(matrix)
    return as_table(wide.summary(words)), wide, words
