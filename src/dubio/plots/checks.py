"""Plots that show whether predictions can be trusted."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes

from dubio import decisions, metrics
from dubio._base.arrays import TensorLike
from dubio._base.checks import as_array
from dubio.plots.style import BLUE, GREY, SKY, finished, flat, labelled_axes
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values

_MIN_ACCEPTED = 0.05  # The mean loss of a smaller share of rows is too noisy to draw.


def reliability(
    y: TensorLike, predictive: ClassPredictive[Values], *, bins: int = 10, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence, in bins of equal count, with two standard errors.

    `y` is `[N]`.
    """
    ax = labelled_axes(ax, "confidence", "accuracy")
    predictive, y = predictive.observed(y)
    probs = predictive.as_arrays().probs
    right = probs.argmax(1) == as_array(predictive.positions(y))
    confidence = probs.max(1)
    groups = np.array_split(confidence.argsort(), min(bins, len(probs)))
    stated, found = (np.array([v[rows].mean() for rows in groups]) for v in (confidence, right))
    errors = 2 * np.sqrt(stated * (1 - stated) / [len(rows) for rows in groups])
    _diagonal(ax, min(stated.min(), found.min()))
    ax.errorbar(stated, found, errors, color=BLUE, marker="o", label="observed")
    return finished(ax, corner="lower right")


def pit(
    y: TensorLike,
    predictive: RegressionPredictive[Values],
    *,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Where outcomes fall in their own distributions. A U shape means overconfidence.

    `y` is `[N]`.
    """
    ax = labelled_axes(ax, "predicted probability of a lower outcome", "density")
    gaps = as_array(metrics.calibration_gaps(y, predictive, bins))
    heights = 1 + np.diff(gaps, prepend=0, append=0) * bins * (bins - 1)
    edges = np.arange(bins) / bins
    ax.bar(edges, heights, 1 / bins, align="edge", color=SKY, ec="white", label="observed")
    chance = 2 * np.sqrt((bins - 1) / len(predictive))
    label = "calibrated, within chance"
    ax.axhspan(max(1 - chance, 0), 1 + chance, color=GREY, alpha=0.2, lw=0, label=label)
    ax.margins(y=0.3)
    return finished(ax)


def coverage(
    y: TensorLike,
    regions_at: Callable[[float], TensorLike],
    *,
    classes: TensorLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Coverage against level. `regions_at(level)` gives the intervals or sets.

    `y` is `[N]`, intervals are `[N, 2]`, and sets are `[N, K]`.
    """
    ax = labelled_axes(ax, "level", "coverage")
    levels = [0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
    found = [metrics.coverage(y, regions_at(level), classes=classes) for level in levels]
    _diagonal(ax, 0)
    ax.plot(levels, found, color=BLUE, marker="o", label="observed")
    return finished(ax, corner="lower right")


def risk_coverage(doubt: TensorLike, losses: TensorLike, *, ax: Axes | None = None) -> Axes:
    """The mean loss among accepted rows, as more doubtful ones are accepted.

    `doubt` and `losses` are `[N]`.
    """
    ax = labelled_axes(ax, "share of rows accepted", "mean loss")
    shares, risks = decisions.risk_coverage(doubt, losses)
    shown = shares >= _MIN_ACCEPTED
    ax.plot(shares[shown], risks[shown], color=BLUE, label="least doubtful first")
    ax.axhline(risks[-1], color=GREY, ls="--", lw=1, label="at random")
    ax.set(xlim=(0, 1), ylim=(0, 1.35 * risks[shown].max() or 1))
    return finished(ax)


def split(predictive: Predictive[Values], *, ax: Axes | None = None) -> Axes:
    """Each row's two uncertainties."""
    belief = predictive.as_arrays()
    numbers = isinstance(predictive, RegressionPredictive)
    unit, power = ("standard deviation", 0.5) if numbers else ("nats", 1)
    ax = labelled_axes(ax, f"aleatoric ({unit})", f"epistemic ({unit})")
    aleatoric, epistemic = belief.aleatoric**power, belief.epistemic**power
    ax.scatter(aleatoric, epistemic, 8, BLUE, alpha=0.4, lw=0, rasterized=True)
    ax.set(xlim=(0, None), ylim=(0, None))
    return ax


def novelty(scores: TensorLike, *, ax: Axes | None = None) -> Axes:
    """Novelty scores, which are spread evenly for rows like the training rows.

    `scores` is `[N]`.
    """
    ax = labelled_axes(ax, "novelty", "density")
    edges = np.linspace(0, 1, 11).tolist()
    ax.hist(flat(scores), edges, density=True, color=SKY, ec="white", label="these rows")
    ax.axhline(1, color=GREY, ls="--", lw=1, label="rows like the training rows")
    ax.margins(y=0.3)
    return finished(ax)


def _diagonal(ax: Axes, start: float) -> None:
    ax.plot([start, 1], [start, 1], color=GREY, ls="--", lw=1, label="calibrated")
