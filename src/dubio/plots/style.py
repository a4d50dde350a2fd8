"""The colours, axes and legends that all plots share."""

from typing import Literal

from matplotlib.axes import Axes

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_array

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, SKY, ORANGE, GREY = "#0072B2", "#56B4E9", "#E69F00", "#555555"

Points = tuple[TensorLike, TensorLike] | None
Corner = Literal["upper left", "upper right", "lower right"]


def labelled_axes(ax: Axes | None, across: str, up: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=across, ylabel=up)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def finished(ax: Axes, data: Points = None, corner: Corner = "upper left") -> Axes:
    if data is not None:
        x, y = flat(data[0]), flat(data[1])
        ax.scatter(x, y, s=5, c="black", alpha=0.6, lw=0, label="data", zorder=1.5)
    ax.legend(frameon=False, fontsize="small", loc=corner)
    return ax


def flat(values: TensorLike) -> Floats:
    return as_array(values).ravel()
