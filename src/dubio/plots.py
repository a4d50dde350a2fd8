"""Plots of predictions. Each draws on `ax`, or on a new figure, and returns the Axes."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from numpy.typing import ArrayLike

from dubio import decisions, metrics
from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_array
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values
from dubio.training import History

__all__ = [
    "bands",
    "coverage",
    "draws",
    "forecast",
    "history",
    "novelty",
    "over_time",
    "pit",
    "reliability",
    "risk_coverage",
    "split",
]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_BLUE, _SKY, _ORANGE, _GREY = "#0072B2", "#56B4E9", "#E69F00", "#555555"
_FORECAST_POINTS = 200
_MIN_ACCEPTED = 0.05  # The mean loss of a smaller share of rows is too noisy to draw.

Points = tuple[TensorLike, TensorLike] | None
Corner = Literal["upper left", "upper right", "lower right"]


def bands(
    x: TensorLike,
    predictive: RegressionPredictive[Values],
    *,
    data: Points = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The credible interval along one input, and inside it the epistemic part.

    `data` is a pair `(x, y)` to show as dots.
    """
    ax = _axes(ax, "x", "y")
    order = _flat(x).argsort()
    x = _flat(x)[order]
    belief = predictive[order].as_arrays()
    lower, upper = belief.credible_interval(level).T
    radius = scipy.stats.norm.ppf((1 + level) / 2) * belief.epistemic_std
    inner = (belief.mean - radius).clip(min=lower), (belief.mean + radius).clip(max=upper)
    label = f"{level:.0%}, with noise (aleatoric)"
    ax.fill_between(x, lower, upper, color=_SKY, alpha=0.4, lw=0, label=label)
    ax.fill_between(x, *inner, color=_ORANGE, alpha=0.8, lw=0, label="ignorance alone (epistemic)")
    ax.plot(x, belief.mean, color=_BLUE, lw=1.2, label="mean")
    return _finished(ax, data)


def draws(
    x: TensorLike, functions: TensorLike, *, data: Points = None, ax: Axes | None = None
) -> Axes:
    """A bundle of functions `[n, N]`, as `sample_functions` gives."""
    ax = _axes(ax, "x", "y")
    order = _flat(x).argsort()
    lines = ax.plot(_flat(x)[order], as_array(functions).T[order], color=_BLUE, alpha=0.3, lw=1)
    lines[0].set_label("posterior draws")
    return _finished(ax, data)


def forecast(
    times: ArrayLike,
    means: TensorLike,
    intervals: TensorLike | None = None,
    outcomes: TensorLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Forecasts `[N]` and their intervals `[N, 2]` along dates or numbers, beside the outcomes.

    Rows of one time are averaged, and so are neighbours once there are over 200 times.
    """
    ax = _axes(ax, "", "outcome")
    parts = _Stretches(times, _FORECAST_POINTS)
    if intervals is not None:
        lower, upper = map(parts.means, as_array(intervals).T)
        ax.fill_between(parts.middles, lower, upper, color=_SKY, alpha=0.4, lw=0, label="interval")
    if outcomes is not None:
        ax.plot(parts.middles, parts.means(outcomes), ".", color=_GREY, ms=3, label="outcome")
    ax.plot(parts.middles, parts.means(means), color=_BLUE, lw=1, label="forecast")
    return _finished(parts.labelled(ax))


def over_time(
    times: ArrayLike, values: TensorLike, name: str, target: float, *, ax: Axes | None = None
) -> Axes:
    """The mean of some value for each row, such as being covered, in twelve stretches of time."""
    ax = _axes(ax, "", name)
    parts = _Stretches(times, 12)
    ax.axhline(target, color=_GREY, ls="--", lw=1, label="aim")
    ax.plot(parts.middles, parts.means(values), color=_BLUE, marker="o", label="observed")
    return _finished(parts.labelled(ax))


class _Stretches:
    """Rows in at most `count` runs of time."""

    def __init__(self, times: ArrayLike, count: int) -> None:
        times = np.asarray(times)
        times = times.astype("datetime64[s]") if times.dtype.kind in "OU" else times
        distinct, ranks = np.unique(times, return_inverse=True)
        count = min(count, len(distinct))
        self.parts = ranks * count // len(distinct)
        self.middles = distinct[((np.arange(count) + 0.5) * len(distinct) / count).astype(int)]

    def means(self, values: TensorLike) -> Floats:
        return np.bincount(self.parts, _flat(values)) / np.bincount(self.parts)

    def labelled(self, ax: Axes) -> Axes:
        if self.middles.dtype.kind == "M":
            dates = ConciseDateFormatter(ax.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_formatter(dates)
        return ax


def reliability(
    y: TensorLike, predictive: ClassPredictive[Values], *, bins: int = 10, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence, in bins of equal count, with two standard errors."""
    ax = _axes(ax, "confidence", "accuracy")
    probs = predictive.as_arrays().probs
    right = probs.argmax(1) == as_array(predictive.positions(y))
    confidence = probs.max(1)
    groups = np.array_split(confidence.argsort(), min(bins, len(probs)))
    stated, found = (np.array([v[rows].mean() for rows in groups]) for v in (confidence, right))
    errors = 2 * np.sqrt(stated * (1 - stated) / [len(rows) for rows in groups])
    _diagonal(ax, min(stated.min(), found.min()))
    ax.errorbar(stated, found, errors, color=_BLUE, marker="o", label="observed")
    return _finished(ax, corner="lower right")


def pit(
    y: TensorLike,
    predictive: RegressionPredictive[Values],
    *,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Where outcomes fall in their own distributions. A U shape means overconfidence."""
    ax = _axes(ax, "predicted probability of a lower outcome", "density")
    gaps = as_array(metrics.calibration_gaps(y, predictive, bins))
    heights = 1 + np.diff(gaps, prepend=0, append=0) * bins * (bins - 1)
    edges = np.arange(bins) / bins
    ax.bar(edges, heights, 1 / bins, align="edge", color=_SKY, ec="white", label="observed")
    chance = 2 * np.sqrt((bins - 1) / len(predictive))
    label = "calibrated, within chance"
    ax.axhspan(max(1 - chance, 0), 1 + chance, color=_GREY, alpha=0.2, lw=0, label=label)
    ax.margins(y=0.3)
    return _finished(ax)


def coverage(
    y: TensorLike,
    regions_at: Callable[[float], TensorLike],
    *,
    classes: TensorLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Coverage against level. `regions_at(level)` gives the intervals or sets."""
    ax = _axes(ax, "level", "coverage")
    levels = [0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
    found = [metrics.coverage(y, regions_at(level), classes=classes) for level in levels]
    _diagonal(ax, 0)
    ax.plot(levels, found, color=_BLUE, marker="o", label="observed")
    return _finished(ax, corner="lower right")


def risk_coverage(doubt: TensorLike, losses: TensorLike, *, ax: Axes | None = None) -> Axes:
    """The mean loss among accepted rows, as more doubtful ones are accepted."""
    ax = _axes(ax, "share of rows accepted", "mean loss")
    shares, risks = decisions.risk_coverage(doubt, losses)
    shown = shares >= _MIN_ACCEPTED
    ax.plot(shares[shown], risks[shown], color=_BLUE, label="least doubtful first")
    ax.axhline(risks[-1], color=_GREY, ls="--", lw=1, label="at random")
    ax.set(xlim=(0, 1), ylim=(0, 1.35 * risks[shown].max() or 1))
    return _finished(ax)


def split(predictive: Predictive[Values], *, ax: Axes | None = None) -> Axes:
    """Each row's two uncertainties."""
    belief = predictive.as_arrays()
    numbers = isinstance(predictive, RegressionPredictive)
    unit, power = ("standard deviation", 0.5) if numbers else ("nats", 1)
    ax = _axes(ax, f"aleatoric ({unit})", f"epistemic ({unit})")
    aleatoric, epistemic = belief.aleatoric**power, belief.epistemic**power
    ax.scatter(aleatoric, epistemic, 8, _BLUE, alpha=0.4, lw=0, rasterized=True)
    ax.set(xlim=(0, None), ylim=(0, None))
    return ax


def novelty(scores: TensorLike, *, ax: Axes | None = None) -> Axes:
    """Novelty scores, which are spread evenly for rows like the training rows."""
    ax = _axes(ax, "novelty", "density")
    edges = np.linspace(0, 1, 11).tolist()
    ax.hist(_flat(scores), edges, density=True, color=_SKY, ec="white", label="these rows")
    ax.axhline(1, color=_GREY, ls="--", lw=1, label="rows like the training rows")
    ax.margins(y=0.3)
    return _finished(ax)


def history(record: History, *, ax: Axes | None = None) -> Axes:
    """The losses that `fit` recorded."""
    ax = _axes(ax, "step", "loss")
    ax.plot(record.steps, record.loss, color=_BLUE, label="training")
    if record.validation_loss:
        ax.plot(record.steps, record.validation_loss, color=_ORANGE, ls="--", label="validation")
        ax.axvline(record.best_step, color=_GREY, ls=":", lw=1, label="weights kept")
    return _finished(ax, corner="upper right")


def _axes(ax: Axes | None, across: str, up: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=across, ylabel=up)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _diagonal(ax: Axes, start: float) -> None:
    ax.plot([start, 1], [start, 1], color=_GREY, ls="--", lw=1, label="calibrated")


def _finished(ax: Axes, data: Points = None, corner: Corner = "upper left") -> Axes:
    if data is not None:
        x, y = _flat(data[0]), _flat(data[1])
        ax.scatter(x, y, s=5, c="black", alpha=0.6, lw=0, label="data", zorder=1.5)
    ax.legend(frameon=False, fontsize="small", loc=corner)
    return ax


def _flat(values: TensorLike) -> Floats:
    return as_array(values).ravel()
