"""Plots of predictions along one input or along time, and of training."""

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from numpy.typing import ArrayLike

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_array
from dubio.plots.style import BLUE, GREY, ORANGE, SKY, Points, finished, flat, labelled_axes
from dubio.predictive import RegressionPredictive
from dubio.predictive.base import Values
from dubio.training import History

_FORECAST_POINTS = 200


def bands(
    x: TensorLike,
    predictive: RegressionPredictive[Values],
    *,
    data: Points = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The credible interval along one input, and inside it the epistemic part.

    `x` is `[N]` or `[N, 1]`, with a value for each row of `predictive`.

    `data` is a pair `(x, y)` to show as dots.
    """
    ax = labelled_axes(ax, "x", "y")
    order = flat(x).argsort()
    x = flat(x)[order]
    belief = predictive[order].as_arrays()
    lower, upper = belief.credible_interval(level).T
    radius = scipy.stats.norm.ppf((1 + level) / 2) * belief.epistemic_std
    inner = (belief.mean - radius).clip(min=lower), (belief.mean + radius).clip(max=upper)
    label = f"{level:.0%}, with noise (aleatoric)"
    ax.fill_between(x, lower, upper, color=SKY, alpha=0.4, lw=0, label=label)
    ax.fill_between(x, *inner, color=ORANGE, alpha=0.8, lw=0, label="ignorance alone (epistemic)")
    ax.plot(x, belief.mean, color=BLUE, lw=1.2, label="mean")
    return finished(ax, data)


def draws(
    x: TensorLike, functions: TensorLike, *, data: Points = None, ax: Axes | None = None
) -> Axes:
    """A bundle of functions `[n, N]`, as `sample_functions` gives."""
    ax = labelled_axes(ax, "x", "y")
    order = flat(x).argsort()
    lines = ax.plot(flat(x)[order], as_array(functions).T[order], color=BLUE, alpha=0.3, lw=1)
    lines[0].set_label("posterior draws")
    return finished(ax, data)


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
    ax = labelled_axes(ax, "", "outcome")
    parts = _Stretches(times, _FORECAST_POINTS)
    if intervals is not None:
        lower, upper = map(parts.means, as_array(intervals).T)
        ax.fill_between(parts.middles, lower, upper, color=SKY, alpha=0.4, lw=0, label="interval")
    if outcomes is not None:
        ax.plot(parts.middles, parts.means(outcomes), ".", color=GREY, ms=3, label="outcome")
    ax.plot(parts.middles, parts.means(means), color=BLUE, lw=1, label="forecast")
    return finished(parts.labelled(ax))


def over_time(
    times: ArrayLike, values: TensorLike, name: str, target: float, *, ax: Axes | None = None
) -> Axes:
    """The mean of some value for each row, such as being covered, in twelve stretches of time.

    `times` and `values` are `[N]`.
    """
    ax = labelled_axes(ax, "", name)
    parts = _Stretches(times, 12)
    ax.axhline(target, color=GREY, ls="--", lw=1, label="aim")
    ax.plot(parts.middles, parts.means(values), color=BLUE, marker="o", label="observed")
    return finished(parts.labelled(ax))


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
        return np.bincount(self.parts, flat(values)) / np.bincount(self.parts)

    def labelled(self, ax: Axes) -> Axes:
        if self.middles.dtype.kind == "M":
            dates = ConciseDateFormatter(ax.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_formatter(dates)
        return ax


def history(record: History, *, ax: Axes | None = None) -> Axes:
    """The losses that `fit` recorded."""
    ax = labelled_axes(ax, "step", "loss")
    ax.plot(record.steps, record.loss, color=BLUE, label="training")
    if record.validation_loss:
        ax.plot(record.steps, record.validation_loss, color=ORANGE, ls="--", label="validation")
        ax.axvline(record.best_step, color=GREY, ls=":", lw=1, label="weights kept")
    return finished(ax, corner="upper right")
