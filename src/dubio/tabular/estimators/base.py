"""What every estimator of tables shares: reading rows and targets, and saving."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from dubio import storage
from dubio._base.checks import as_tensor
from dubio.files import cells
from dubio.files.frames import as_frame, spelled_as
from dubio.tabular.features import columns

_Fitted = TypeVar("_Fitted", bound=Any)


@storage.storable
@dataclass(frozen=True, eq=False)
class SavedEstimator:
    kind: str
    options: dict[str, Any]
    fitted: Any


class TableEstimator(BaseEstimator, ABC, Generic[_Fitted]):  # type: ignore[misc]
    """`fitted_` holds everything that `fit` learns, the `encoder` and `outcomes` among it."""

    categorical: Any
    dialect: cells.Dialect | None
    fitted_: _Fitted

    @abstractmethod
    def _read_targets(self, y: Any) -> pd.DataFrame:
        """One column for each target, with NaN or None where it is missing."""

    def save(self, path: storage.PathLike) -> None:
        """Write the whole model to one file, for `dubio.load`."""
        options = self.get_params()
        options.pop("device", None)
        if not isinstance(options.get("random_state", 0), Integral):
            options["random_state"] = None
        for name, value in options.items():
            if hasattr(value, "tolist") or isinstance(value, set | range):
                options[name] = value.tolist() if hasattr(value, "tolist") else list(value)
        storage.write(path, SavedEstimator(self._kind(), options, self._fitted()))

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
        return list(self._fitted().outcomes.names)

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted().encoder.columns)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        if not self._fitted().encoder.named:
            raise AttributeError("the model was fitted on columns without names")
        return np.array(list(self.columns_), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _kind(self) -> str:
        """A user's subclass is saved as the dubio class that it extends."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("dubio."))

    def _fitted(self) -> _Fitted:
        if "fitted_" not in vars(self):
            check_is_fitted(self)
        return self.fitted_

    def _categorical(self, frame: pd.DataFrame) -> list[str]:
        given = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        chosen = [] if given is None else given
        return [
            str(name) if isinstance(name, str) or str(name) in frame else frame.columns[name]
            for name in chosen
        ]

    def _usable_rows(
        self, rows: Any, y: Any, sample_weight: Any, minimum: int
    ) -> tuple[NDArray[np.bool_], pd.DataFrame, Tensor]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        targets = self._read_targets(y)
        if len(targets) != len(rows):
            raise ValueError(f"X has {len(rows)} rows and y has {len(targets)}")
        weight = np.ones(len(rows)) if sample_weight is None else np.asarray(sample_weight, float)
        known = targets.notna().all(axis=1).to_numpy()
        if weight.shape != known.shape or not (np.isfinite(weight) & (weight >= 0))[known].all():
            raise ValueError(f"sample_weight needs {len(rows)} finite values, none negative")
        kept = known & (weight > 0)
        if kept.sum() < minimum:
            raise ValueError(
                f"at least {minimum} rows are needed; got {kept.sum()} sample(s) with a target "
                "that is not NaN and a weight that is not zero"
            )
        return kept, targets[kept], as_tensor(weight[kept] / weight[kept].mean()).float()

    def read_cells(self, X: Any) -> Tensor:
        """Each column as numbers or codes, before scaling."""
        encoder = self._fitted().encoder
        frame, named = as_frame(X)
        names = [column.name for column in encoder.columns]
        if named and encoder.named:
            present = set(frame.columns.tolist())
            needed = [c.name for c in encoder.columns if not isinstance(c, columns.Ignored)]
            if absent := [name for name in needed if name not in present]:
                others = frame.columns.difference(names, sort=False)
                frame = frame.rename(
                    columns={spelled_as(n, others, "the table"): n for n in absent}
                )
        elif frame.shape[1] != len(names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(names)} features as input"
            )
        else:
            frame.columns = pd.Index(names, dtype=object)
        return encoder.read(frame)
