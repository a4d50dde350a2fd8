"""What every fitted model of a table knows of its columns, and how it reads them."""

from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
from torch import Tensor

from dubio._base.arrays import Labels
from dubio._base.checks import listed
from dubio.files.table import Table, TableLike, as_table, spelled_as
from dubio.tabular.features.columns import Ignored
from dubio.tabular.features.encoder import Encoder

State = TypeVar("State", bound=Any)


class TableModel(Generic[State]):
    """`fitted_` holds everything that was learned, the `encoder` and `targets` among it."""

    fitted_: State

    def _fitted(self) -> State:
        return self.fitted_

    def predict_frame(self, X: TableLike, level: float = 0.9) -> pd.DataFrame:
        """Every answer about each row, in the columns that `dubio predict` writes."""
        raise NotImplementedError

    @property
    def columns_(self) -> dict[str, str]:
        """How each input column is read."""
        return {column.name: column.describe() for column in self._fitted().encoder.columns}

    @property
    def rows_(self) -> dict[str, int]:
        """How many rows were used, left out, and scored while held out."""
        return dict(self._fitted().rows)

    @property
    def target_names_(self) -> list[str]:
        """The targets' names, which the columns of `predict_frame` start with."""
        return list(self._fitted().targets.names)

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted().encoder.columns)

    @property
    def feature_names_in_(self) -> Labels:
        if not self._fitted().encoder.named:
            raise AttributeError("the model was fitted on columns without names")
        return np.array(list(self.columns_), dtype=object)

    def read_cells(self, X: TableLike) -> Tensor:
        """Each column as numbers or codes, before scaling."""
        return self._fitted().encoder.read(self._matched(as_table(X)))

    def _also_needed(self) -> list[str]:
        """Columns that the encoder ignores, but that a prediction needs."""
        return []

    def _matched(self, table: Table) -> Table:
        """With its columns named as they were in training."""
        encoder: Encoder = self._fitted().encoder
        frame = table.frame
        names = [column.name for column in encoder.columns]
        if table.named and encoder.named:
            if frame.columns.tolist() == names:
                return table
            present = set(frame.columns.tolist())
            needed = [column.name for column in encoder.columns if not isinstance(column, Ignored)]
            needed += self._also_needed()
            if absent := [name for name in needed if name not in present]:
                others = frame.columns.difference(names, sort=False)
                if not len(others):
                    hint = f"; {table.hint}" if table.hint else ""
                    raise ValueError(
                        f"column {absent[0]!r} is not in the table; it has {listed(list(frame))}"
                        f"{hint}. For an unknown value, give an empty cell, None or null"
                    )
                spellings = {
                    spelled_as(name, others, "the table", table.hint): name for name in absent
                }
                frame = frame.rename(columns=spellings)
        elif frame.shape[1] != len(names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(names)} features as input"
            )
        else:
            frame = frame.set_axis(pd.Index(names, dtype=object), axis=1)
        return table.holding(frame)
