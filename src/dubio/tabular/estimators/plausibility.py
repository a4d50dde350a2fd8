"""A classifier that says how plausible each class is, and tells ignorance from conflict."""

from dataclasses import dataclass
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import Floats
from dubio._base.checks import check_choice
from dubio._base.neighbours import nearest
from dubio.files import cells
from dubio.files.table import TableLike, as_table
from dubio.inference import plausibility
from dubio.inference.gp import signs_of
from dubio.inference.plausibility import Plausibility
from dubio.storage import storable
from dubio.tabular.estimators.base import ColumnChoice, TableEstimator
from dubio.tabular.estimators.classifier import Labelled
from dubio.tabular.features.columns import Category
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.targets.classes import ClassTarget

# Each row's support takes Newton steps, whose time grows as the cube of the inputs.
_MAX_INPUTS = 300
# Keeps the best hypothesis finite where the classes can be separated, and is otherwise unseen.
_RIDGE = 1e-9
# In standard deviations: beyond any radius, and far enough for any weight to decide the class.
_UNSEEN_DISTANCE = 100.0


@storable("fitted_plausibility")
@dataclass(frozen=True, eq=False)
class FittedPlausibility:
    """The training rows, and either each class's best logistic weights or a radius."""

    encoder: Encoder
    targets: ClassTarget
    design: Tensor
    positions: Tensor
    weights: Tensor | None
    radius: float
    rows: dict[str, int]
    ridge: float = _RIDGE
    unseen_distance: float = _UNSEEN_DISTANCE
    pseudo_count: float = 0.5  # Jeffreys' prior

    def counts(self, x: Tensor) -> Tensor:
        """Of each class's training rows within the radius, `[N, K]`."""
        one_hot = torch.nn.functional.one_hot(self.positions).double()
        radius = self.radius * (1 + 1e-6) + 1e-6  # Rounding must not lose a row on the boundary.
        chunks = x.split(max((1 << 22) // len(self.design), 1))
        return torch.cat(
            [(torch.cdist(own, self.design) <= radius).double() @ one_hot for own in chunks]
        )


@storable("estimator.plausibility")
class PlausibilityClassifier(Labelled, TableEstimator[FittedPlausibility]):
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
        categorical: ColumnChoice = None,
        dialect: cells.Dialect | None = None,
    ) -> None:
        self.model = model
        self.radius = radius
        self.categorical = categorical
        self.dialect = dialect

    def fit(self, X: TableLike, y: TableLike) -> Self:
        """Learn from a table `[N, columns]` and its labels `[N]`."""
        check_choice("model", self.model, ("logistic", "local"))
        if self.radius is not None and not self.radius > 0:
            raise ValueError(f"radius must be positive; got {self.radius!r}")
        table = as_table(X)
        kept, outcomes, _ = self._usable_rows(len(table.frame), self._required_outcomes(y), None, 2)
        table = table.holding(table.frame[kept])
        target = ClassTarget.infer(outcomes)
        encoder = self._fit_encoder(table, {}, keep_rows=True)
        _check_width(encoder)
        design = encoder.design_matrix(encoder.read(table), _UNSEEN_DISTANCE)
        positions = target.latent(outcomes)[0]
        weights = None
        radius = self.radius or 0.0
        if self.model == "logistic":
            signs = signs_of(positions, len(target.labels))
            weights = torch.stack([plausibility.most_likely(design, own, _RIDGE) for own in signs])
        elif not radius:
            some = design[:: len(design) // 1000 + 1]
            k = min(int(len(design) ** 0.5) + 1, len(design))
            radius = float(nearest(some, design, k)[0][:, -1].median().sqrt())
        rows = {"used": len(design), "left out": int((~kept).sum())}
        self.fitted_ = FittedPlausibility(encoder, target, design, positions, weights, radius, rows)
        return self

    def _holds_rows_unasked(self) -> bool:
        return True

    def plausibility(self, X: TableLike) -> Plausibility:
        """Each class's support and preference `[N, K]`, and the two uncertainties `[N]`."""
        fitted, x = self._fitted(), self._design(X)
        if fitted.weights is None:
            counts = fitted.counts(x)
            support = plausibility.support_from_counts(counts, counts.sum(1, keepdim=True) - counts)
            return Plausibility(support.numpy())
        signs = signs_of(fitted.positions, len(self.classes_))
        sides = [(own, best, x) for own, best in zip(signs, fitted.weights, strict=True)]
        if len(sides) == 1:  # Support for the first of two classes is that of the negated row.
            sides.insert(0, (signs[0], fitted.weights[0], -x))
        supports = [
            plausibility.logistic_support(fitted.design, *own, fitted.ridge) for own in sides
        ]
        return Plausibility(torch.stack(supports, 1).numpy())

    def predict_proba(self, X: TableLike) -> Floats:
        """The best hypothesis's probabilities, or the neighbours' shares with half a row added.

        The result is `[N, K]`.
        """
        fitted, x = self._fitted(), self._design(X)
        if fitted.weights is None:
            return (fitted.counts(x) + fitted.pseudo_count).log().softmax(1).numpy()
        log_odds = x @ fitted.weights.T
        log_odds = torch.cat([-log_odds, log_odds], 1) if len(fitted.weights) == 1 else log_odds
        return torch.nn.functional.logsigmoid(log_odds).softmax(1).numpy()

    def predict_frame(self, X: TableLike, level: float = 0.9) -> pd.DataFrame:
        """Every answer about each row, as `dubio predict` writes them. `level` is unused."""
        found, labels = self.plausibility(X), self.classes_.tolist()
        answers = {"pred": self.predict(X)}
        answers |= {f"support_{label}": s for label, s in zip(labels, found.support.T, strict=True)}
        answers |= {"aleatoric": found.aleatoric, "epistemic": found.epistemic}
        frame = pd.DataFrame(answers, index=X.index if isinstance(X, pd.DataFrame) else None)
        return frame.add_prefix(f"{self.target_names_[0]}_")

    def _design(self, X: TableLike) -> Tensor:
        fitted = self._fitted()
        return fitted.encoder.design_matrix(self.read_cells(X), fitted.unseen_distance)


def _check_width(encoder: Encoder) -> None:
    pairs = zip(encoder.columns, encoder.scalings, strict=True)
    sizes = {c.name: c.size if isinstance(c, Category) else len(own) for c, own in pairs}
    if sum(sizes.values()) > _MAX_INPUTS:
        raise ValueError(
            f"the columns make {sum(sizes.values())} inputs, and the limit is {_MAX_INPUTS}; "
            f"{max(sizes, key=sizes.__getitem__)!r} makes most"
        )
