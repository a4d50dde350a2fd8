"""A target that is a class."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import Labels
from dubio._base.checks import as_tensor, listed
from dubio.calibration import rescaling
from dubio.calibration.conformal import Conformal, Groups
from dubio.files.cells import Dialect
from dubio.files.table import TableLike
from dubio.likelihoods import Categorical
from dubio.predictive import ClassPredictive, Predictive
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable
from dubio.tabular.problem import Head, Problem, Trained

MAX_CLASSES = 1000


@storable("class_target")
@dataclass(frozen=True, eq=False)
class ClassTarget:
    """A target's labels in order, their NumPy type, and the temperature that divides the logits."""

    names: list[str]
    labels: list[str | float]
    dtype: str
    temperature: float = 1.0

    discrete = True
    target_map = TargetMap.build()  # Classes have no units.

    @classmethod
    def infer(cls, outcomes: pd.DataFrame) -> Self:
        name = outcomes.columns[0]
        try:
            labels = sorted(outcomes[name].unique().tolist())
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
        return cls([name], labels, np.dtype(dtype).str)

    @cached_property
    def classes(self) -> Labels:
        return np.array(self.labels, dtype=self.dtype)

    @property
    def head(self) -> Head:
        return Head.of(Categorical(), len(self.labels))

    def read(self, y: TableLike, dialect: Dialect) -> TableLike:
        """Labels have no units, so later ones are read as the first were."""
        return y

    def observed(self, outcomes: pd.DataFrame) -> Labels:
        return outcomes.iloc[:, 0].to_numpy()

    def as_numbers(self, outcomes: pd.DataFrame) -> Tensor:
        """Each row's class position."""
        return as_tensor(pd.Index(self.classes).get_indexer(self.observed(outcomes)))

    def latent(self, outcomes: pd.DataFrame) -> tuple[Tensor, None, Tensor]:
        """Each row's class position. Classes have no spans, and no outliers."""
        positions = self.as_numbers(outcomes)
        return positions, None, positions < 0

    def calibrated(self, problem: Problem, trained: Trained) -> Self:
        held_out, rows = trained.held_out, trained.rows
        assert isinstance(held_out, ClassPredictive)
        temperature = rescaling.fit_temperature(held_out, problem.y[rows], problem.weight[rows])
        return replace(self, temperature=temperature)

    def finish(self, latent: Predictive) -> ClassPredictive:
        """A method's prediction, calibrated and with the user's labels."""
        assert isinstance(latent, ClassPredictive)
        return replace(
            latent,
            logits=latent.logits.double() / self.temperature,
            classes=self.classes,
            dtype=torch.float64,
        )

    def answers(
        self,
        predictive: Predictive,
        conformal: Conformal,
        level: float,
        by: Groups,
        novelty: Tensor,
        per_class: bool | None,
    ) -> pd.DataFrame:
        assert isinstance(predictive, ClassPredictive)
        probs = predictive.probs.numpy()
        covering = conformal.label_set(predictive, level, per_class, by).numpy()
        sets, which = np.unique(covering, axis=0, return_inverse=True)
        written = np.array(["|".join(map(str, self.classes[own])) for own in sets], dtype=object)
        found = {"pred": self.classes[probs.argmax(1)]}
        found |= {f"prob_{label}": own for label, own in zip(self.labels, probs.T, strict=True)}
        found |= {"set": written[which.ravel()], "aleatoric": predictive.aleatoric.numpy()}
        found |= {"epistemic": predictive.epistemic.numpy(), "novelty": novelty.numpy()}
        return pd.DataFrame({f"{self.names[0]}_{ending}": own for ending, own in found.items()})
