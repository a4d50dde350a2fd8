"""Plots of predictions. Each draws on `ax`, or on a new figure, and returns the Axes."""

from dubio.plots.checks import coverage, novelty, pit, reliability, risk_coverage, split
from dubio.plots.columns import explanation
from dubio.plots.curves import bands, draws, forecast, history, over_time
from dubio.plots.images import maps

__all__ = [
    "bands",
    "coverage",
    "draws",
    "explanation",
    "forecast",
    "history",
    "maps",
    "novelty",
    "over_time",
    "pit",
    "reliability",
    "risk_coverage",
    "split",
]
