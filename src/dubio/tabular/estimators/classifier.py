"""Classes from a table, with sets."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from torch import Tensor

from dubio._base.arrays import Booleans, Floats, Labels, TensorLike
from dubio.files.cells import Dialect, na_label
from dubio.files.table import TableLike, as_targets
from dubio.predictive import ClassPredictive
from dubio.storage import storable
from dubio.tabular.estimators.base import ColumnChoice
from dubio.tabular.estimators.calibrated import CalibratedEstimator, Seed
from dubio.tabular.members.own.given import Estimator
from dubio.tabular.targets.classes import ClassTarget


class Labelled(ClassifierMixin):  # type: ignore[misc]
    """The target's side of a classifier."""

    @property
    def classes_(self) -> Labels:
        return self._fitted().targets.classes

    def predict(self, X: TableLike) -> Labels:
        """The likeliest label, `[N]`."""
        positions = self.predict_proba(X).argmax(1)
        return self.classes_[positions]

    def _read_outcomes(self, y: TableLike) -> pd.DataFrame:
        outcomes = as_targets(y)
        if outcomes.shape[1] != 1:
            raise ValueError(f"a Classifier takes one column of labels; y has {outcomes.shape[1]}")
        if isinstance(y, np.ndarray) and y.ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected; it is flattened"
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        labels = outcomes.iloc[:, 0]
        if isinstance(getattr(labels.dtype, "categories", None), pd.IntervalIndex):
            labels = labels.astype(str).where(labels.notna())
        if labels.dtype.kind != "O":
            return outcomes
        na_is_gap = labels.isin(["NA"]).any() and self._is_na_a_gap(labels)
        return labels.mask(labels.isin(["", "NA"] if na_is_gap else [""])).to_frame()

    def _is_na_a_gap(self, labels: pd.Series) -> bool:
        """As in a file, unless the user says so. A fitted class of that name stays a class."""
        if self.dialect is not None and "NA" in self.dialect.missing:
            return True
        return na_label(labels) == "gap" and "NA" not in getattr(self, "classes_", ())


@storable("estimator.classifier")
class Classifier(Labelled, CalibratedEstimator[ClassTarget]):
    """Predicts a class from a NumPy, pandas or polars table. Its options are `Regressor`'s."""

    def __init__(
        self,
        method: str = "ensemble",
        *,
        estimator: Estimator = None,
        keep_rows: bool = False,
        categorical: ColumnChoice = None,
        dialect: Dialect | None = None,
        device: torch.device | str = "cpu",
        time_limit: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.method = method
        self.estimator = estimator
        self.keep_rows = keep_rows
        self.categorical = categorical
        self.dialect = dialect
        self.device = device
        self.time_limit = time_limit
        self.random_state = random_state

    def predict(self, X: TableLike) -> Labels:
        """The likeliest label, `[N]`. With `estimator=`, that model's own answer."""
        own = self._own_answers(X)
        return super().predict(X) if own is None else own

    def predict_proba(self, X: TableLike) -> Floats:
        """`[N, K]`, with columns in the order of `classes_`."""
        return torch.cat([part.probs for part in self._predictives(X)]).numpy()

    def predict_dist(self, X: TableLike) -> ClassPredictive[Floats]:
        """The distribution of each row's class, which answers in arrays."""
        return self._predictive(X).as_arrays()

    def predict_set(
        self,
        X: TableLike,
        level: float = 0.9,
        *,
        per_class: bool = False,
        by: TensorLike | None = None,
    ) -> Booleans:
        """Conformal sets, `[N, K]` booleans in the order of `classes_`. None is empty.

        With `per_class`, coverage holds for each true class. With `by`, as given to `calibrate`, it
        holds within each group.
        """
        find = partial(self._fitted().calibration.label_set, level=level, per_class=per_class)
        return self._regions(X, by, find).numpy()

    def _infer_targets(self, outcomes: pd.DataFrame, y: TableLike, numbers: Tensor) -> ClassTarget:
        return ClassTarget.infer(outcomes)
