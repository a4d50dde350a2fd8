"""Classes from a table, with sets."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from dubio._base.checks import listed
from dubio.files import cells
from dubio.files.frames import as_targets
from dubio.tabular.estimators.calibrated import Estimator
from dubio.tabular.targets.outcomes import Classes

MAX_CLASSES = 1000


class Labelled(ClassifierMixin):  # type: ignore[misc]
    """The target's side of a classifier."""

    @property
    def classes_(self) -> NDArray[Any]:
        return self._fitted().outcomes.classes

    def _read_targets(self, y: Any) -> pd.DataFrame:
        targets = as_targets(y)
        if targets.shape[1] != 1:
            raise ValueError(f"a Classifier takes one column of labels; y has {targets.shape[1]}")
        if isinstance(y, np.ndarray) and y.ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected; it is flattened"
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        labels = targets.iloc[:, 0]
        if isinstance(getattr(labels.dtype, "categories", None), pd.IntervalIndex):
            labels = labels.astype(str).where(labels.notna())
        return labels.mask(labels.isin([""])).to_frame() if labels.dtype.kind == "O" else targets

    def _infer_outcomes(self, targets: pd.DataFrame) -> Classes:
        name = targets.columns[0]
        try:
            labels = sorted(targets[name].unique().tolist())
        except TypeError:
            raise ValueError(f"the labels in {name!r} mix text and numbers; use one kind") from None
        if any(isinstance(label, float) and not label.is_integer() for label in labels):
            raise ValueError(
                f"Unknown label type: {name!r} holds continuous values such as "
                f"{listed(labels[-3:])}; use regression, or give the labels as text"
            )
        if len(labels) == 1:
            raise ValueError(f"{name!r} has one class, {labels[0]!r}; at least two are needed")
        if len(labels) > MAX_CLASSES:
            raise ValueError(f"{name!r} has {len(labels):,} classes; the limit is {MAX_CLASSES:,}")
        if not isinstance(labels[0], str | int | float):
            raise ValueError(f"labels must be text, whole numbers or booleans; got {labels[0]!r}")
        dtype = object if isinstance(labels[0], str) else np.asarray(labels).dtype
        return Classes([name], labels, np.dtype(dtype).str)


class Classifier(Labelled, Estimator[Classes]):
    """Predicts a class from a NumPy, pandas or polars table. Its options are `Regressor`'s."""

    def __init__(
        self,
        method: str = "ensemble",
        *,
        categorical: Any = None,
        dialect: cells.Dialect | None = None,
        device: Any = "cpu",
        time_limit: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.categorical = categorical
        self.dialect = dialect
        self.device = device
        self.time_limit = time_limit
        self.random_state = random_state

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest label, `[N]`."""
        positions = self._answer(X, lambda predictive: predictive.probs.argmax(1))
        labels: NDArray[Any] = self.classes_[positions]
        return labels

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """`[N, K]`, with columns in the order of `classes_`."""
        return self._answer(X, lambda predictive: predictive.probs)

    def predict_set(
        self, X: Any, level: float = 0.9, *, per_class: bool = False, by: Any = None
    ) -> NDArray[np.bool_]:
        """Conformal sets, `[N, K]` booleans in the order of `classes_`. None is empty.

        With `per_class`, coverage holds for each true class. With `by`, as given to `calibrate`, it
        holds within each group.
        """
        sets = partial(self._fitted().conformal.label_set, level=level, per_class=per_class)
        return self._regions(X, by, sets)
