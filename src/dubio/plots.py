"""Plots of predictions. Each draws on `ax`, or on a new figure, and returns the Axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from dubio import decisions, metrics
from dubio._base.checks import as_tensor
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.training import History

__all__ = [
    "bands",
    "coverage",
    "draws",
    "history",
    "novelty",
    "pit",
    "reliability",
    "risk_coverage",
    "split",
]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_BLUE, _SKY, _ORANGE, _GREY = "#0072B2", "#56B4E9", "#E69F00", "#555555"


def bands(
    x: Any,
    predictive: RegressionPredictive,
    *,
    data: Any = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The credible interval along one input, and inside it the part due to ignorance.

    `data` is a pair `(x, y)` to show as dots.
    """
    from scipy.stats import norm

    ax, order = _axes(ax, "x", "y"), _flat(x).argsort()
    x, belief = _flat(x)[order], predictive[order].as_arrays()
    lower, upper = belief.credible_interval(level).T
    reach = norm.ppf((1 + level) / 2) * belief.epistemic_std
    inner = (belief.mean - reach).clip(min=lower), (belief.mean + reach).clip(max=upper)
    ax.fill_between(
        x, lower, upper, color=_SKY, alpha=0.4, lw=0, label=f"{level:.0%}, with noise (aleatoric)"
    )
    ax.fill_between(x, *inner, color=_ORANGE, alpha=0.8, lw=0, label="ignorance alone (epistemic)")
    ax.plot(x, belief.mean, color=_BLUE, lw=1.2, label="mean")
    return _finished(ax, data)


def draws(x: Any, functions: Any, *, data: Any = None, ax: Axes | None = None) -> Axes:
    """A bundle of functions `[n, N]`, as `sample_functions` gives."""
    ax, order = _axes(ax, "x", "y"), _flat(x).argsort()
    lines = ax.plot(_flat(x)[order], _array(functions).T[order], color=_BLUE, alpha=0.3, lw=1)
    lines[0].set_label("posterior draws")
    return _finished(ax, data)


def reliability(
    y: Any, predictive: ClassPredictive, *, bins: int = 10, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence, in bins of equal count, with two standard errors."""
    ax, probs = _axes(ax, "confidence", "accuracy"), predictive.as_arrays().probs
    right, confidence = probs.argmax(1) == _array(predictive.positions(y)), probs.max(1)
    groups = np.array_split(confidence.argsort(), min(bins, len(probs)))
    stated, found = (np.array([v[rows].mean() for rows in groups]) for v in (confidence, right))
    errors = 2 * np.sqrt(stated * (1 - stated) / [len(rows) for rows in groups])
    _diagonal(ax, min(stated.min(), found.min()))
    ax.errorbar(stated, found, errors, color=_BLUE, marker="o", label="observed")
    return _finished(ax, corner="lower right")


def pit(
    y: Any, predictive: RegressionPredictive, *, bins: int = 10, ax: Axes | None = None
) -> Axes:
    """Where outcomes fall in their own distributions. A U shape means overconfidence."""
    ax = _axes(ax, "predicted probability of a lower outcome", "density")
    heights = 1 + np.diff(
        _array(metrics.calibration_gaps(y, predictive, bins)), prepend=0, append=0
    ) * bins * (bins - 1)
    chance = 2 * np.sqrt((bins - 1) / len(predictive))
    ax.bar(
        np.arange(bins) / bins,
        heights,
        1 / bins,
        align="edge",
        color=_SKY,
        edgecolor="white",
        label="observed",
    )
    ax.axhspan(
        max(1 - chance, 0),
        1 + chance,
        color=_GREY,
        alpha=0.2,
        lw=0,
        label="calibrated, within chance",
    )
    ax.margins(y=0.3)
    return _finished(ax)


def coverage(y: Any, regions_at: Any, *, classes: Any = None, ax: Axes | None = None) -> Axes:
    """Coverage against level. `regions_at(level)` gives the intervals or sets."""
    ax, levels = _axes(ax, "level", "coverage"), [0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
    found = [metrics.coverage(y, regions_at(level), classes=classes) for level in levels]
    _diagonal(ax, 0)
    ax.plot(levels, found, color=_BLUE, marker="o", label="observed")
    return _finished(ax, corner="lower right")


def risk_coverage(doubt: Any, losses: Any, *, ax: Axes | None = None) -> Axes:
    """The mean loss among accepted rows, as more doubtful ones are accepted."""
    ax = _axes(ax, "share of rows accepted", "mean loss")
    (shares, risks) = decisions.risk_coverage(doubt, losses)
    ax.plot(
        shares[shares >= 0.05], risks[shares >= 0.05], color=_BLUE, label="least doubtful first"
    )
    ax.axhline(risks[-1], color=_GREY, ls="--", lw=1, label="at random")
    ax.set(xlim=(0, 1), ylim=(0, 1.35 * risks[shares >= 0.05].max() or 1))
    return _finished(ax)


def split(predictive: Predictive, *, ax: Axes | None = None) -> Axes:
    """Each row's two uncertainties."""
    belief, numbers = predictive.as_arrays(), isinstance(predictive, RegressionPredictive)
    unit, power = ("standard deviation", 0.5) if numbers else ("nats", 1)
    ax = _axes(ax, f"aleatoric ({unit})", f"epistemic ({unit})")
    ax.scatter(
        belief.aleatoric**power, belief.epistemic**power, 8, _BLUE, alpha=0.4, lw=0, rasterized=True
    )
    ax.set(xlim=(0, None), ylim=(0, None))
    return ax


def novelty(scores: Any, *, ax: Axes | None = None) -> Axes:
    """Novelty scores, which are spread evenly for rows like the training rows."""
    ax = _axes(ax, "novelty", "density")
    ax.hist(
        _flat(scores),
        bins=10,
        range=(0, 1),
        density=True,
        color=_SKY,
        edgecolor="white",
        label="these rows",
    )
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


def _finished(ax: Axes, data: Any = None, corner: Any = "upper left") -> Axes:
    if data is not None:
        ax.scatter(
            _flat(data[0]),
            _flat(data[1]),
            s=5,
            c="black",
            alpha=0.6,
            lw=0,
            label="data",
            zorder=1.5,
        )
    ax.legend(frameon=False, fontsize="small", loc=corner)
    return ax


def _array(values: Any) -> NDArray[Any]:
    return as_tensor(values).detach().cpu().numpy()


def _flat(values: Any) -> NDArray[Any]:
    return _array(values).ravel()
