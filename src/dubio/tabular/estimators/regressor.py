"""Numbers from a table, with intervals."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from dubio._base.checks import check_choice
from dubio.calibration.conformal import Side
from dubio.files import cells
from dubio.files.frames import as_targets
from dubio.predictive.target_map import TargetMap
from dubio.tabular.estimators.calibrated import Estimator
from dubio.tabular.methods import METHODS
from dubio.tabular.targets import inference as target
from dubio.tabular.targets.outcomes import Quantities


class Regressor(RegressorMixin, Estimator[Quantities]):  # type: ignore[misc]
    """Predicts one or several numbers from a NumPy, pandas or polars table.

    Args:
        method: "ensemble", "gp", "variational", "dropout", "mcmc" or "laplace".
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
        likelihood: str = "auto",
        bounds: Any = "auto",
        categorical: Any = None,
        dialect: cells.Dialect | None = None,
        device: Any = "cpu",
        time_limit: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.likelihood = likelihood
        self.bounds = bounds
        self.categorical = categorical
        self.dialect = dialect
        self.device = device
        self.time_limit = time_limit
        self.random_state = random_state

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The mean, `[N]` or `[N, D]`."""
        return self._answer(X, lambda predictive: predictive.mean)

    def predict_interval(
        self, X: Any, level: float = 0.9, *, side: Side = "both", by: Any = None
    ) -> NDArray[np.float64]:
        """Conformal intervals, `[N, 2]` or `[N, D, 2]`.

        With `side` "lower" or "upper", that bound alone holds at `level` and the other end is open.
        With `by`, as given to `calibrate`, coverage holds within each group.
        """
        return self._regions(
            X, by, partial(self._fitted().conformal.interval, level=level, side=side)
        )

    @property
    def targets_(self) -> dict[str, str]:
        """What was inferred about each target."""
        outcomes = self._fitted().outcomes
        phrases = target.describe(outcomes.target_map, outcomes.shape)
        return dict(zip(outcomes.names, phrases, strict=True))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, y: Any) -> pd.DataFrame:
        targets = as_targets(y)
        dialect = self.dialect or cells.Dialect()
        for name, values in targets.items():
            if not cells.holds_numbers(values, dialect):
                raise ValueError(
                    f"the target {name!r} holds {values.dropna().iloc[0]!r}, not numbers; "
                    "for labels, use classification"
                )
            targets[name] = cells.read_numbers(values, dialect)
        return targets

    def _infer_outcomes(self, targets: pd.DataFrame) -> Quantities:
        check_choice("likelihood", self.likelihood, target.NOISE_SHAPES)
        names, bounds = list(targets.columns), self.bounds
        each = isinstance(bounds, list) and any(isinstance(b, tuple | list | str) for b in bounds)
        if each and len(bounds) != len(names):
            raise ValueError(f"bounds lists {len(bounds)} targets, but y has {len(names)}")
        maps = [
            target.infer(targets[name].to_numpy(), name, self.likelihood, own)
            for name, own in zip(names, bounds if each else [bounds] * len(names), strict=True)
        ]
        shape = target.NOISE_SHAPES[self.likelihood]
        if not METHODS[self.method].mixtures and shape == "mixture":
            if self.likelihood == "mixture":
                raise ValueError(f"method={self.method!r} has no mixture likelihood; use 'normal'")
            shape = "normal"
        return Quantities(names, TargetMap.stack(maps), torch.ones(()), shape)
