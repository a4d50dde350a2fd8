"""Numbers from a table, with intervals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from torch import Tensor

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import check_choice, listed
from dubio.calibration.scores import Side
from dubio.files.cells import Dialect
from dubio.files.numbers import NumberStyle, mixed_units, number_style
from dubio.files.table import TableLike, as_targets
from dubio.predictive import RegressionPredictive
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable
from dubio.tabular.estimators.base import ColumnChoice
from dubio.tabular.estimators.calibrated import CalibratedEstimator, Seed
from dubio.tabular.fitting.fitted import Fitted
from dubio.tabular.members.own.given import Estimator
from dubio.tabular.methods import METHODS
from dubio.tabular.targets.kinds import (
    NOISE_SHAPES,
    Bounds,
    check_declared,
    describe,
    follows_trend,
    infer,
)
from dubio.tabular.targets.numbers import NumericTargets
from dubio.tabular.targets.sentinels import sentinels


@storable("estimator.regressor")
class Regressor(RegressorMixin, CalibratedEstimator[NumericTargets]):  # type: ignore[misc]
    """Predicts one or several numbers from a NumPy, pandas or polars table.

    Args:
        method: "ensemble", "gp", "variational", "dropout", "mcmc" or "laplace".
        estimator: Your own scikit-learn style model, to wrap in place of dubio's. It is cloned and
            cross-fitted or, inside `FrozenEstimator`, left as it is. It is then `estimator_`.
        keep_rows: Whether the model may hold training rows and rare values, which can improve it.
        likelihood: "auto" infers whole numbers and long tails, under noise that may be skewed or
            have several peaks. Or one of "mixture", "normal", "student_t", "lognormal", "count".
        bounds: "auto", None, or `(lower, upper)` with None for an open end. Several targets may
            have a list of those.
        categorical: Names or positions of columns to read as categories, whatever they hold.
        dialect: How to read cells that hold text: see `dubio.Dialect`.
        device: Where to train. Prediction runs on the CPU.
        time_limit: Seconds to fit in, roughly. A seed then no longer repeats the model.
        random_state: The seed. None gives a new one each time.
    """

    def __init__(
        self,
        method: str = "ensemble",
        *,
        estimator: Estimator = None,
        keep_rows: bool = False,
        likelihood: str = "auto",
        bounds: Bounds | list[Bounds] = "auto",
        categorical: ColumnChoice = None,
        dialect: Dialect | None = None,
        device: torch.device | str = "cpu",
        time_limit: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.method = method
        self.estimator = estimator
        self.keep_rows = keep_rows
        self.likelihood = likelihood
        self.bounds = bounds
        self.categorical = categorical
        self.dialect = dialect
        self.device = device
        self.time_limit = time_limit
        self.random_state = random_state

    def predict(self, X: TableLike) -> Floats:
        """The mean, `[N]` or `[N, D]`. With `estimator=`, that model's own answer."""
        if (own := self._own_answers(X)) is not None:
            return own.astype(float)
        return self._each_chunk(X, lambda predictive: predictive.mean)

    def predict_dist(self, X: TableLike) -> RegressionPredictive[Floats]:
        """The distribution of each row's outcome, which answers in arrays."""
        return self._predictive(X).as_arrays()

    def predict_interval(
        self, X: TableLike, level: float = 0.9, *, side: Side = "both", by: TensorLike | None = None
    ) -> Floats:
        """Conformal intervals, `[N, 2]` or `[N, D, 2]`.

        With `side` "lower" or "upper", that bound alone holds at `level` and the other end is open.
        With `by`, as given to `calibrate`, coverage holds within each group. A column that was
        named there is used without being named again.
        """
        find = partial(self._fitted().calibration.interval, level=level, side=side)
        return self._regions(X, by, find).contiguous().numpy()

    @property
    def targets_(self) -> dict[str, str]:
        """What was inferred about each target."""
        targets = self._fitted().targets
        phrases = describe(targets.target_map, targets.noise_shape)
        return dict(zip(targets.names, phrases, strict=True))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_outcomes(self, y: TableLike) -> pd.DataFrame:
        outcomes = as_targets(y)
        dialect = self.dialect or Dialect()
        for name, given in outcomes.items():
            outcomes[name] = self._style_of(given).read(dialect.blanked(given))
        return outcomes

    def _read_later(self, y: TableLike) -> pd.DataFrame:
        fitted = self._fitted()
        return self._without_sentinels(fitted.targets.read(y, fitted.encoder.dialect))[0]

    def _without_sentinels(self, outcomes: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        notes = []
        for (name, values), bounds in zip(
            outcomes.items(), self._bounds_of(list(outcomes)), strict=True
        ):
            ends = bounds if isinstance(bounds, list | tuple) else ()
            for code in (own for own in sentinels(values.to_numpy()) if own not in ends):
                is_code = values == code
                outcomes.loc[is_code, name] = np.nan
                notes.append(
                    f"{name!r} is {code:.10g} in {is_code.sum():,} row(s), far beyond all others; "
                    "that was taken for a code for no value, and those rows were left out. "
                    "If it is real, make it one end of the bounds"
                )
        return outcomes, notes

    def _style_of(self, target: pd.Series) -> NumberStyle:
        dialect = self.dialect or Dialect()
        values = dialect.blanked(target)
        if (style := number_style(values, dialect)) is not None:
            return style
        mixed = mixed_units(values)
        found = f"mixes {listed(mixed)}" if mixed else f"holds {values.dropna().iloc[0]!r}"
        raise ValueError(
            f"the target {target.name!r} {found}, and needs numbers in one unit; "
            "for labels, use classification"
        )

    def _bounds_of(self, names: list[str]) -> list[Bounds]:
        bounds: Any = self.bounds  # A list is one target's two ends, or an entry for each target.
        if not (isinstance(bounds, list) and any(isinstance(b, Sequence) for b in bounds)):
            bounds = [bounds] * len(names)
        if len(bounds) != len(names):
            raise ValueError(f"bounds lists {len(bounds)} targets, but y has {len(names)}")
        return bounds

    def _allowing(
        self, fitted: Fitted[NumericTargets], outcomes: pd.DataFrame
    ) -> Fitted[NumericTargets]:
        targets = fitted.targets
        y = targets.as_numbers(outcomes)
        ends = torch.stack([y.amin(0), y.amax(0)]).reshape(2, -1).T.numpy()
        for own, name, bounds in zip(
            ends, targets.names, self._bounds_of(targets.names), strict=True
        ):
            check_declared(own, name, self.likelihood, bounds)
        old = targets.target_map
        lower = old.lower.where(y.amin(0) >= old.lower, -torch.inf)
        upper = old.upper.where(y.amax(0) <= old.upper, torch.inf)
        if lower.equal(old.lower) and upper.equal(old.upper):
            return fitted
        wider = replace(old, lower=lower, upper=upper)
        return fitted.in_both_models(
            lambda own: replace(own, targets=replace(own.targets, target_map=wider))
        )

    def _infer_targets(
        self, outcomes: pd.DataFrame, y: TableLike, numbers: Tensor
    ) -> NumericTargets:
        check_choice("likelihood", self.likelihood, NOISE_SHAPES)
        names = list(outcomes.columns)
        bounds = self._bounds_of(names)
        maps = []
        for name, own in zip(names, bounds, strict=True):
            values = outcomes[name].to_numpy()
            maps.append(infer(values, name, self.likelihood, own, follows_trend(values, numbers)))
        shape = NOISE_SHAPES[self.likelihood]
        if not METHODS[self.method].mixtures and shape == "mixture":
            if self.likelihood == "mixture":
                raise ValueError(f"method={self.method!r} has no mixture likelihood; use 'normal'")
            shape = "normal"
        units = [self._style_of(given).unit for _, given in as_targets(y).items()]
        return NumericTargets(names, TargetMap.stack(maps), torch.ones(()), shape, units)
