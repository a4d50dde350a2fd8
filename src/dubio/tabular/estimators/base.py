"""What every estimator of tables shares: reading rows and targets, and saving."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from dubio import storage
from dubio._base.arrays import Booleans, TensorLike
from dubio._base.checks import as_tensor
from dubio._base.output import PathLike
from dubio.files.cells import Dialect
from dubio.files.table import Table, TableLike
from dubio.tabular.answering.facts import in_brief
from dubio.tabular.answering.table_model import State, TableModel
from dubio.tabular.features.encoder import Encoder

# Columns, by name or by position.
ColumnChoice = str | Iterable[str | int] | None


@storage.storable("saved_estimator")
@dataclass(frozen=True, eq=False)
class SavedEstimator:
    kind: type[BaseEstimator]
    options: dict[str, object]
    fitted: object

    def restore(self) -> BaseEstimator:
        estimator = self.kind(**self.options)
        estimator.fitted_ = self.fitted
        return estimator


class TableEstimator(TableModel[State], BaseEstimator, ABC):  # type: ignore[misc]
    categorical: ColumnChoice
    dialect: Dialect | None

    @abstractmethod
    def _read_outcomes(self, y: TableLike) -> pd.DataFrame:
        """One column for each target, with NaN or None where it is missing."""

    def save(self, path: PathLike) -> None:
        """Write the whole model to one file, for `dubio.load`."""
        self.warn_if_it_holds_rows()
        options = self.get_params(deep=False)
        options.pop("device", None)
        options.pop("estimator", None)
        if not isinstance(options.get("random_state", 0), Integral):
            options["random_state"] = None
        for name, value in options.items():
            if hasattr(value, "tolist") or isinstance(value, set | range):
                options[name] = value.tolist() if hasattr(value, "tolist") else list(value)
        kind = storage.nearest_storable(type(self))
        storage.write(path, SavedEstimator(kind, options, self._fitted()))

    def warn_if_it_holds_rows(self) -> None:
        if self._holds_rows_unasked():
            warnings.warn(
                "this model holds its training rows, so guard its file as you guard the data",
                stacklevel=3,
            )

    @abstractmethod
    def _holds_rows_unasked(self) -> bool: ...

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        options = super().__repr__(N_CHAR_MAX)
        return f"{options}  # {in_brief(self.fitted_)}" if "fitted_" in vars(self) else options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fitted(self) -> State:
        if "fitted_" not in vars(self):
            check_is_fitted(self)
        return self.fitted_

    def _fit_encoder(
        self, table: Table, unused: dict[str, str], keep_rows: bool, order: str | None = None
    ) -> Encoder:
        chosen = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        columns = table.frame.columns
        names = [
            str(name) if isinstance(name, str) or str(name) in columns else columns[name]
            for name in (() if chosen is None else chosen)
        ]
        return Encoder.fit(table, names, self.dialect or Dialect(), unused, keep_rows, order)

    def _required_outcomes(self, y: TableLike | None) -> pd.DataFrame:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        return self._read_outcomes(y)

    def _usable_rows(
        self, n_rows: int, outcomes: pd.DataFrame, sample_weight: TensorLike | None, minimum: int
    ) -> tuple[Booleans, pd.DataFrame, Tensor]:
        """Which rows have a target and a weight, and their outcomes and weights."""
        if len(outcomes) != n_rows:
            raise ValueError(f"X has {n_rows} rows and y has {len(outcomes)}")
        weight = np.ones(n_rows) if sample_weight is None else np.asarray(sample_weight, float)
        known = pd.notna(outcomes.to_numpy()).all(1)
        if weight.shape != known.shape or not (np.isfinite(weight) & (weight >= 0))[known].all():
            raise ValueError(f"sample_weight needs {n_rows} finite values, none negative")
        kept = known & (weight > 0)
        if kept.sum() < minimum:
            raise ValueError(
                f"at least {minimum} rows are needed; got {kept.sum()} sample(s) with a target "
                "that is not NaN and a weight that is not zero"
            )
        relative = weight[kept] / weight[kept].sum() * kept.sum()
        return kept, outcomes if kept.all() else outcomes[kept], as_tensor(relative).float()
