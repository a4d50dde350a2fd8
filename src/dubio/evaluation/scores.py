"""Predictions beside their outcomes. Every score that dubio prints or stores comes from here."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dubio import metrics
from dubio._base.arrays import Floats, Labels
from dubio._base.checks import as_matrix, as_tensor
from dubio.calibration.conformal import Conformal
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive

# Numbers, or a classifier's own labels.
Outcomes = NDArray[np.generic]

# For a fit's own scores. More rows make them steadier, and the fit slower.
_HELD_OUT_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Assessment:
    """Some rows' predictions and outcomes. Intervals and sets are judged at `level`."""

    predictive: Predictive
    y: Outcomes
    conformal: Conformal
    level: float = 0.9
    groups: Labels | None = None
    per_class: bool | None = None

    def regions_at(self, level: float) -> Tensor:
        """The intervals or sets."""
        if isinstance(self.predictive, ClassPredictive):
            return self.conformal.label_set(self.predictive, level, self.per_class, self.groups)
        return self.conformal.interval(self.predictive, level, by=self.groups)

    @cached_property
    def regions(self) -> Tensor:
        return self.regions_at(self.level)

    @cached_property
    def outcomes(self) -> Tensor:
        """`[N, D]`, and one-hot for classes."""
        if isinstance(self.predictive, ClassPredictive):
            n_classes = self.predictive.logits.shape[-1]
            return functional.one_hot(self.predictive.positions(self.y), n_classes).double()
        assert isinstance(self.predictive, RegressionPredictive)
        return as_matrix(self.predictive.outcomes(self.y))

    @cached_property
    def means(self) -> Tensor:
        """What is expected of the `outcomes`."""
        return moments(self.predictive.as_tensors())[0]

    @cached_property
    def covered(self) -> Floats:
        """The share of each row's outcomes that its intervals or its set hold."""
        if isinstance(self.predictive, ClassPredictive):
            return per_row(self.regions.gather(1, self.predictive.positions(self.y)[:, None]))
        lower, upper = self.regions.unbind(-1)
        y = as_tensor(self.y).view_as(lower)
        return per_row((lower <= y) & (y <= upper))

    @cached_property
    def errors(self) -> Tensor:
        """One for each wrong class, or each number's distance from the mean."""
        predictive = self.predictive.as_tensors()
        if isinstance(predictive, ClassPredictive):
            return (predictive.probs.argmax(1) != predictive.positions(self.y)).double()
        assert isinstance(predictive, RegressionPredictive)
        return (predictive.mean - predictive.outcomes(self.y)).abs()

    @property
    def proper_score(self) -> tuple[str, float]:
        """Its name, as a fit's own scores have it, and its value."""
        if isinstance(self.predictive, ClassPredictive):
            return "log loss", self.scorers["log_loss"]()
        return "CRPS", self.scorers["crps"]()

    @property
    def scorers(self) -> dict[str, Callable[[], float]]:
        """Each gives a mean over the rows, and is only worked out if it is called."""
        predictive, y = self.predictive, self.y
        if isinstance(predictive, ClassPredictive):
            return {
                "log_loss": lambda: metrics.nll(y, predictive),
                "accuracy": lambda: 1 - float(self.errors.mean()),
                "brier": lambda: metrics.brier(y, predictive),
                "coverage": lambda: float(self.covered.mean()),
                "set_size": lambda: metrics.width(self.regions),
            }
        assert isinstance(predictive, RegressionPredictive)
        return {
            "rmse": lambda: float(self.errors.square().mean().sqrt()),
            "bias": lambda: float((self.means - self.outcomes).mean()),
            "crps": lambda: metrics.crps(y, predictive),
            "nll": lambda: metrics.nll(y, predictive),
            "coverage": lambda: float(self.covered.mean()),
            "width": lambda: metrics.width(self.regions),
            "interval_score": lambda: metrics.interval_score(y, self.regions, self.level),
        }


def overall_scores(batches: Iterable[Assessment]) -> dict[str, float]:
    """Every score, and the count of `rows`, over batches that are held one at a time."""
    sums: Counter[str] = Counter()
    gaps = torch.zeros(())
    n_rows = 0
    for batch in batches:
        size = len(batch.y)
        n_rows += size
        sums.update({name: size * score() ** _power(name) for name, score in batch.scorers.items()})
        gaps = gaps + size * metrics.calibration_gaps(batch.y, batch.predictive)
    means = {name: (total / n_rows) ** (1 / _power(name)) for name, total in sums.items()}
    return {"rows": n_rows} | means | {"calibration_error": float((gaps / n_rows).abs().sum())}


def _power(name: str) -> int:
    """A root is taken after the mean."""
    return 2 if name == "rmse" else 1


def held_out_scores(
    held_out: Predictive, conformal: Conformal, y: Outcomes, rows: Tensor, weight: Tensor
) -> dict[str, tuple[float, float]]:
    """A fit's scores on its `rows` of `y`, each beside a baseline that predicts `y` as a whole."""
    truth = y[rows.numpy()]
    if (weight != weight[0]).any():
        picks = metrics.resampled(weight[rows])
        held_out = held_out[picks]
        y = truth = truth[picks]
    if isinstance(held_out, ClassPredictive):
        score = Assessment(held_out, truth, conformal).scorers
        shares = np.array([count for _, count in Counter(y.tolist()).most_common()]) / len(y)
        return {
            "accuracy": (score["accuracy"](), shares[0]),
            "log loss": (score["log_loss"](), -shares @ np.log(shares)),
            "size of 90% set": (score["set_size"](), float((shares.cumsum() < 0.9).sum() + 1)),
        }
    some = torch.randperm(len(truth))[:_HELD_OUT_ROWS].numpy()
    score = Assessment(held_out[some], truth[some], conformal).scorers
    ordered = np.sort(y.astype(float).reshape(len(y), -1), 0)
    errors = truth[some].astype(float).reshape(len(some), -1) - ordered.mean(0)
    # Against its own draws, a distribution's CRPS is the integral of F (1 - F).
    below = np.arange(1, len(y)) / len(y)
    return {
        "RMSE": (score["rmse"](), float(np.sqrt(np.mean(errors**2)))),
        "CRPS": (score["crps"](), float(np.mean(below * (1 - below) @ np.diff(ordered, axis=0)))),
        "width of 90% interval": (
            score["width"](),
            np.ptp(np.quantile(ordered, [0.05, 0.95], 0), 0).mean(),
        ),
    }


def per_row(values: Tensor) -> Floats:
    """The mean over each row's targets."""
    return values.double().reshape(len(values), -1).mean(1).numpy()


def moments(predictive: Predictive) -> tuple[Tensor, Tensor]:
    """The mean and variance of each target, or of each class's count, `[N, D]`."""
    if isinstance(predictive, ClassPredictive):
        return predictive.probs, predictive.probs * (1 - predictive.probs)
    assert isinstance(predictive, RegressionPredictive)
    return as_matrix(predictive.mean), as_matrix(predictive.total)
