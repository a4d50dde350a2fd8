"""Classes from a table, with sets."""

import warnings
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from torch import Tensor

from dubio import decisions
from dubio._base.arrays import Booleans, Floats, Labels, TensorLike
from dubio.calibration.risk_control import RiskControl
from dubio.evaluation.scores import Outcomes
from dubio.files.cells import Dialect, na_label
from dubio.files.table import TableLike, as_targets
from dubio.predictive import ClassPredictive, Predictive
from dubio.storage import storable
from dubio.tabular.estimators.base import ColumnChoice
from dubio.tabular.estimators.calibrated import CalibratedEstimator, Seed
from dubio.tabular.fitting import updating
from dubio.tabular.fitting.fitted import Fitted
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.labels import FittedLabels
from dubio.tabular.folds import MIN_ROWS
from dubio.tabular.members.own.given import Estimator
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.costs import Costs, cost_matrix
from dubio.tabular.targets.labels import LabelTargets, as_binary


class Labelled(ClassifierMixin):  # type: ignore[misc]
    """The target's side of a classifier."""

    @property
    def classes_(self) -> Labels:
        """The labels, `[K]`, in the order of the columns of probabilities and sets."""
        return self._fitted().targets.classes

    def predict(self, X: TableLike) -> Labels:
        """The likeliest label, `[N]`."""
        positions = self.predict_proba(X).argmax(1)
        return self.classes_[positions]

    def _read_outcomes(self, y: TableLike) -> pd.DataFrame:
        outcomes = as_targets(y)
        if outcomes.shape[1] != 1:
            return self._read_several(outcomes)
        if isinstance(y, np.ndarray) and y.ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected; it is flattened"
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        return self._with_gaps(outcomes.iloc[:, 0]).to_frame()

    def _read_several(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        name = type(self).__name__
        raise ValueError(f"this {name} takes one column of labels; y has {outcomes.shape[1]}")

    def _with_gaps(self, labels: pd.Series) -> pd.Series:
        if isinstance(getattr(labels.dtype, "categories", None), pd.IntervalIndex):
            labels = labels.astype(str).where(labels.notna())
        if labels.dtype.kind != "O":
            return labels
        na_is_gap = labels.isin(["NA"]).any() and self._is_na_a_gap(labels)
        return labels.mask(labels.isin(["", "NA"] if na_is_gap else [""]))

    def _is_na_a_gap(self, labels: pd.Series) -> bool:
        """As in a file, unless the user says so. A fitted class of that name stays a class."""
        if self.dialect is not None and "NA" in self.dialect.missing:
            return True
        return na_label(labels) == "gap" and "NA" not in getattr(self, "classes_", ())


@storable("estimator.classifier")
class Classifier(Labelled, CalibratedEstimator[ClassTarget]):
    """Predicts a class from a NumPy, pandas or polars table. Its options are `Regressor`'s.

    Several yes/no columns in `y` are labels, any number of which a row may have. `classes_` then
    holds their names, and each prediction has a column for each.
    """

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

    def fit(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None = None,
        *,
        groups: TensorLike | None = None,
        time: TensorLike | None = None,
    ) -> Self:
        """Learn from a table `[N, columns]` and its labels `[N]`. See `Regressor.fit`."""
        if y is None or as_targets(y).shape[1] == 1:
            return super().fit(X, y, sample_weight, groups=groups, time=time)
        if self.estimator is not None:
            raise ValueError("estimator= takes one column of labels; fit one model for each")
        outcomes = as_targets(y).apply(self._with_gaps)
        kept, usable, _ = self._usable_rows(len(outcomes), outcomes, sample_weight, MIN_ROWS)
        targets = LabelTargets.infer(usable)
        binary = as_binary(outcomes).where(pd.Series(kept, outcomes.index), axis=0)
        deadline = self._deadline()
        learned = []
        for place, name in enumerate(targets.names):
            own_deadline = monotonic() + (deadline - monotonic()) / (len(targets.names) - place)
            learned.append(self._learn(X, binary[name], sample_weight, groups, time, own_deadline))
        self.fitted_ = FittedLabels.of(learned, targets, targets.as_numbers(usable))
        return self

    fit.__doc__ = CalibratedEstimator.fit.__doc__

    def predict(self, X: TableLike) -> Labels:
        """The likeliest label, `[N]`. With `estimator=`, that model's own answer."""
        if isinstance(fitted := self._fitted(), FittedLabels):
            return fitted.targets.likeliest(self.predict_proba(X)).to_numpy()
        own = self._own_answers(X)
        return super().predict(X) if own is None else own

    def score(self, X: TableLike, y: TableLike, sample_weight: TensorLike | None = None) -> float:
        """The accuracy. A row with several labels counts only if all of them are right."""
        if not isinstance(fitted := self._fitted(), FittedLabels):
            return super().score(X, y, sample_weight)
        are_right = (self.predict_proba(X) > 0.5) == fitted.targets.observed(as_targets(y))
        weights = None if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(are_right.all(1), weights=weights))

    def predict_proba(self, X: TableLike) -> Floats:
        """`[N, K]`, with columns in the order of `classes_`."""
        return self._each_chunk(X, lambda predictive: predictive.probs)

    def predict_dist(self, X: TableLike) -> ClassPredictive[Floats]:
        """The distribution of each row's class, which answers in arrays."""
        return self._predictive(X).as_arrays()

    def predict_set(
        self,
        X: TableLike,
        level: float = 0.9,
        *,
        per_class: bool | None = None,
        by: TensorLike | None = None,
    ) -> Booleans:
        """Conformal sets, `[N, K]` booleans in the order of `classes_`. None is empty.

        By default, each class with 30 held-out rows is covered at `level`, however rare it is, and
        smaller classes are covered together. `per_class=False` gives the smallest sets, which cover
        only all rows together. `per_class=True` insists on every class, so one with too few rows is
        in every set. With `by`, as given to `calibrate`, coverage holds within each group.

        For several labels, a set is expected to hold the share `level` of a row's true labels.
        """
        find = partial(self._fitted().calibration.label_set, level=level, per_class=per_class)
        return self._regions(X, by, find).contiguous().numpy()

    def decide(self, X: TableLike, costs: Costs, referral_cost: float | None = None) -> Labels:
        """The label with the least expected cost, `[N]`, or None where a referral costs less.

        Args:
            costs: `costs[true][decided]`, as a dict of dicts by label, in which a right decision
                may be left out; or as a matrix in the order of `classes_`.
            referral_cost: The cost of handing a row to a person. With None, every row is decided.
        """
        if isinstance(self._fitted(), FittedLabels):
            raise ValueError("decide takes one column of classes; this model has several labels")
        matrix = cost_matrix(costs, self.classes_.tolist())
        chosen = decisions.decide(self.predict_proba(X), matrix, referral_cost)
        if referral_cost is None:
            return self.classes_[chosen]
        return np.array([*self.classes_.tolist(), None], dtype=object)[chosen]

    def _read_several(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        if not isinstance(vars(self).get("fitted_"), FittedLabels):
            return super()._read_several(outcomes)
        return outcomes.apply(self._with_gaps)

    def _with_calibration(
        self,
        fitted: Fitted[ClassTarget],
        predictive: Predictive,
        y: Outcomes,
        weight: Tensor,
        groups: Labels | None,
    ) -> Fitted[ClassTarget]:
        if not isinstance(fitted, FittedLabels):
            return super()._with_calibration(fitted, predictive, y, weight, groups)
        if groups is not None or (weight != weight[0]).any():
            raise ValueError("calibrating several labels takes no by= or sample_weight")
        return replace(fitted, control=RiskControl.empty().with_rows(predictive, y))

    def _updated(
        self, fitted: Fitted[ClassTarget], inputs: Inputs, outcomes: pd.DataFrame
    ) -> Fitted[ClassTarget]:
        if not isinstance(fitted, FittedLabels):
            return super()._updated(fitted, inputs, outcomes)
        pairs = zip(fitted.labels, fitted.targets.observed(outcomes).T, strict=True)
        labels = [updating.updated(own, inputs, y) for own, y in pairs]
        return replace(fitted, labels=labels, n_updated=fitted.n_updated + len(outcomes))

    def _infer_targets(self, outcomes: pd.DataFrame, y: TableLike, numbers: Tensor) -> ClassTarget:
        return ClassTarget.infer(outcomes)
