"""A classifier that says how plausible each class is, and tells ignorance from conflict."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio._base.checks import check_choice
from dubio._base.neighbours import nearest
from dubio.files import cells
from dubio.files.frames import as_frame
from dubio.inference import plausibility
from dubio.inference.gp import signs_of
from dubio.inference.plausibility import Plausibility
from dubio.storage import storable
from dubio.tabular.estimators.base import TableEstimator
from dubio.tabular.estimators.classifier import Labelled
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.targets.outcomes import Classes

_MAX_WEIGHTS = 300


@storable
@dataclass(frozen=True, eq=False)
class Evidence:
    """The training rows, and either each class's best logistic weights or a radius."""

    encoder: Encoder
    outcomes: Classes
    design: Tensor
    positions: Tensor
    weights: Tensor | None
    radius: float
    rows: dict[str, int]

    def counts(self, x: Tensor) -> Tensor:
        one_hot = torch.nn.functional.one_hot(self.positions).double()
        size, reach = max((1 << 22) // len(self.design), 1), self.radius * (1 + 1e-6) + 1e-6
        return torch.cat(
            [(torch.cdist(rows, self.design) <= reach).double() @ one_hot for rows in x.split(size)]
        )


class PlausibilityClassifier(Labelled, TableEstimator[Evidence]):
    """Reliable classification (Senge et al. 2014). It keeps its training rows.

    Args:
        model: "logistic" weighs every logistic model by its likelihood. "local" counts the classes
            within `radius`, so a row with no neighbour is pure ignorance.
        radius: In standard deviations. The default reaches about the square root of the rows.
    """

    def __init__(
        self,
        model: str = "logistic",
        *,
        radius: float | None = None,
        categorical: Any = None,
        dialect: cells.Dialect | None = None,
    ) -> None:
        self.model = model
        self.radius = radius
        self.categorical = categorical
        self.dialect = dialect

    def fit(self, X: Any, y: Any) -> Self:
        check_choice("model", self.model, ("logistic", "local"))
        if self.radius is not None and not self.radius > 0:
            raise ValueError(f"radius must be positive; got {self.radius!r}")
        frame, named = as_frame(X)
        kept, targets, _ = self._usable_rows(frame, y, None, 2)
        outcomes, frame = self._infer_outcomes(targets), frame[kept]
        encoder = Encoder.fit(
            frame, named, self._categorical(frame), self.dialect or cells.Dialect(), {}
        )
        design = encoder.linear(encoder.read(frame), _MAX_WEIGHTS)
        positions = outcomes.latent(targets)[0]
        weights, radius = None, self.radius or 0.0
        if self.model == "logistic":
            signs = signs_of(positions, len(outcomes.labels))
            weights = torch.stack([plausibility.most_likely(design, own) for own in signs])
        elif not radius:
            some = design[:: len(design) // 1000 + 1]
            k = min(int(len(design) ** 0.5) + 1, len(design))
            radius = float(nearest(some, design, k)[0][:, -1].median().sqrt())
        rows = {"used": len(frame), "left out": int((~kept).sum())}
        self.fitted_ = Evidence(encoder, outcomes, design, positions, weights, radius, rows)
        return self

    def plausibility(self, X: Any) -> Plausibility:
        """Each class's support and preference `[N, K]`, and the two uncertainties `[N]`."""
        fitted, x = self._fitted(), self._design(X)
        if fitted.weights is None:
            counts = fitted.counts(x)
            support = plausibility.support_from_counts(counts, counts.sum(1, keepdim=True) - counts)
            return Plausibility(support.numpy())
        problems = list(
            zip(signs_of(fitted.positions, len(self.classes_)), fitted.weights, strict=True)
        )
        sides = [(*problem, x) for problem in problems]
        sides = [(*problems[0], -x), *sides] if len(problems) == 1 else sides
        supports = [plausibility.logistic_support(fitted.design, *side) for side in sides]
        return Plausibility(torch.stack(supports, 1).numpy())

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The best hypothesis's probabilities, or the neighbours' shares with half a row added."""
        fitted, x = self._fitted(), self._design(X)
        if fitted.weights is None:
            return (fitted.counts(x) + 0.5).log().softmax(1).numpy()
        log_odds = x @ fitted.weights.T
        log_odds = torch.cat([-log_odds, log_odds], 1) if len(fitted.weights) == 1 else log_odds
        return torch.nn.functional.logsigmoid(log_odds).softmax(1).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        positions = self.predict_proba(X).argmax(1)
        return self.classes_[positions]

    def predict_frame(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """Every answer about each row, as `dubio predict` writes them. `level` is unused."""
        found, labels = self.plausibility(X), self.classes_.tolist()
        answers = {"pred": self.predict(X)}
        answers |= {f"support_{label}": s for label, s in zip(labels, found.support.T, strict=True)}
        answers |= {"aleatoric": found.aleatoric, "epistemic": found.epistemic}
        frame = pd.DataFrame(answers, index=X.index if isinstance(X, pd.DataFrame) else None)
        return frame.add_prefix(f"{self.target_names_[0]}_")

    def _design(self, X: Any) -> Tensor:
        return self._fitted().encoder.linear(self.read_cells(X), _MAX_WEIGHTS)
