"""The columns that `dubio predict` adds to each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dubio._base.arrays import Floats
from dubio._base.checks import check_level
from dubio.files.table import Table
from dubio.predictive import RegressionPredictive
from dubio.tabular.answering.predictor import Predictor
from dubio.tabular.answering.table_model import TableModel
from dubio.tabular.explaining.explanation import PARTS


@dataclass(frozen=True)
class Asked:
    """What to add to each row."""

    level: float = 0.9
    per_class: bool | None = None
    quantiles: Sequence[float] = ()
    thresholds: Sequence[float] = ()
    explains: bool = False
    explained: str | None = None

    def check(self, model: TableModel[Any]) -> None:
        check_level(self.level, "--level")
        for quantile in self.quantiles:
            check_level(quantile, "--quantile")
        if (self.quantiles or self.thresholds) and model.fitted_.targets.head.classifies:
            raise ValueError("--quantile and --above are for numbers; this model predicts classes")
        if self.explains and not isinstance(model, Predictor):
            raise ValueError("a plausibility model takes no --explain")

    def of(self, model: TableModel[Any], rows: Table) -> pd.DataFrame:
        if not isinstance(model, Predictor):
            return model.predict_frame(rows, self.level)
        added = model.predict_frame(rows, self.level, per_class=self.per_class)
        more: dict[str, Floats] = {}
        if self.quantiles or self.thresholds:
            more |= self._tails(model, rows)
        if self.explains:
            more |= _effects(model, rows, self.explained)
        if not more:
            return added
        # Novelty stays last, where `watched` looks for it.
        return pd.concat([added.iloc[:, :-1], pd.DataFrame(more), added.iloc[:, -1:]], axis=1)

    def _tails(self, model: Predictor[Any], rows: Table) -> dict[str, Floats]:
        belief = model.predict_dist(rows)
        assert isinstance(belief, RegressionPredictive)
        found = {f"quantile_{own:.12g}": belief.quantile(own) for own in self.quantiles}
        found |= {f"above_{own:.12g}": 1 - belief.cdf(own) for own in self.thresholds}
        names = model.target_names_
        return {
            f"{name}_{ending}": values.reshape(-1, len(names))[:, place]
            for place, name in enumerate(names)
            for ending, values in found.items()
        }


def _effects(model: Predictor[Any], rows: Table, target: str | None) -> dict[str, Floats]:
    explanation = model.explain(rows, target)
    name = model.target_names_[0] if len(model.target_names_) == 1 else explanation.target
    is_class = model.fitted_.targets.head.classifies and len(model.target_names_) == 1
    found = {}
    for part in PARTS:
        frame = getattr(explanation, part)
        predicted = f"prob_{explanation.target}" if is_class else "pred"
        start = f"{name}_{predicted if part == 'prediction' else part}"
        found[f"{start}_baseline"] = np.full(len(frame), explanation.baseline[part])
        found |= {f"{start}_from_{column}": own.to_numpy() for column, own in frame.items()}
    return found
