"""Several targets, each of which is yes or no."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from dubio._base.arrays import Floats, Labels
from dubio._base.checks import as_tensor
from dubio.calibration.conformal import Conformal, Groups
from dubio.predictive import Predictive
from dubio.predictive.labels import LabelPredictive, in_order, zeros_and_ones
from dubio.storage import storable
from dubio.tabular.targets.classes import ClassTarget


@storable("label_targets")
@dataclass(frozen=True, eq=False, kw_only=True)
class LabelTargets(ClassTarget):
    """The labels are the columns' names. `spellings` has each column's own no and yes."""

    spellings: list[list[str | float]]

    @classmethod
    def infer(cls, outcomes: pd.DataFrame) -> Self:
        names = list(outcomes.columns)
        spellings = []
        for name, meanings in as_binary(outcomes).items():
            if meanings.nunique() < 2:
                raise ValueError(f"the label {name!r} is the same in every row; leave it out")
            spellings.append([outcomes[name][meanings == own].tolist()[0] for own in (0, 1)])
        return cls(names, list(names), "O", spellings=spellings)

    def _matched(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        if outcomes.shape[1] != len(self.names):
            raise ValueError(f"y has {outcomes.shape[1]} columns; the model has {len(self.names)}")
        return in_order(outcomes, self.names)

    def observed(self, outcomes: pd.DataFrame) -> Labels:
        return as_binary(self._matched(outcomes)).to_numpy(int)

    def as_numbers(self, outcomes: pd.DataFrame) -> Tensor:
        return as_tensor(self.observed(outcomes))

    def likeliest(self, probs: Floats) -> pd.DataFrame:
        columns = zip(self.names, self.spellings, probs.T, strict=True)
        return pd.DataFrame({name: np.where(p > 0.5, yes, no) for name, (no, yes), p in columns})

    def answers(
        self,
        predictive: Predictive,
        conformal: Conformal,
        level: float,
        by: Groups,
        novelty: Tensor,
        per_class: bool | None,
    ) -> pd.DataFrame:
        assert isinstance(predictive, LabelPredictive)
        probs = predictive.probs.numpy()
        found = {
            "pred": self.likeliest(probs),
            "prob": pd.DataFrame(probs),
            "in_set": pd.DataFrame(conformal.label_set(predictive, level, by=by).numpy()),
            "aleatoric": pd.DataFrame(predictive.aleatoric.numpy()),
            "epistemic": pd.DataFrame(predictive.epistemic.numpy()),
        }
        columns = {
            f"{name}_{ending}": values.iloc[:, place]
            for place, name in enumerate(self.names)
            for ending, values in found.items()
        }
        return pd.DataFrame(columns | {"labels_novelty": novelty.numpy()})


def as_binary(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Ones and zeros, with NaN for a gap."""
    binary = np.full(outcomes.shape, np.nan)
    for place, (name, values) in enumerate(outcomes.items()):
        is_known = values.notna().to_numpy()
        try:
            binary[is_known, place] = zeros_and_ones(values[is_known].astype(str)).numpy()
        except ValueError as error:
            raise ValueError(
                f"several target columns are read as labels, and in {name!r} {error}. "
                "Fit one model for each column that has other classes"
            ) from None
    return pd.DataFrame(binary, outcomes.index, outcomes.columns)
