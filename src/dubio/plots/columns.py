"""Which columns lie behind a prediction and its uncertainty."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from dubio.plots.style import BLUE, GREY, ORANGE

if TYPE_CHECKING:
    import pandas as pd

_PARTS = ("prediction", "aleatoric", "epistemic", "novelty")


class _Explained(Protocol):
    @property
    def prediction(self) -> "pd.DataFrame": ...

    @property
    def target(self) -> object: ...


def explanation(
    explained: _Explained, *, max_columns: int = 8, axes: NDArray[np.object_] | None = None
) -> NDArray[np.object_]:
    """Bars for each part of what `explain` gives. Returns the four Axes.

    One row's bars show what each column adds or takes away. For several rows they show its mean
    size. The columns shown are those with the largest share of any part.
    """
    frames = {part: getattr(explained, part) for part in _PARTS}
    is_one = len(explained.prediction) == 1
    effects = {part: own.iloc[0] if is_one else own.abs().mean() for part, own in frames.items()}
    shares = np.max([own.abs() / (own.abs().sum() or 1) for own in effects.values()], 0)
    shown = np.argsort(shares, kind="stable")[-max_columns:]
    if axes is None:
        from matplotlib import pyplot

        inches = (10, 0.3 * len(shown) + 1)
        axes = pyplot.subplots(1, 4, figsize=inches, sharey=True, layout="constrained")[1]
    assert axes is not None
    for ax, (part, own) in zip(axes, effects.items(), strict=True):
        values = own.iloc[shown]
        ax.barh(range(len(shown)), values, color=np.where(values > 0, ORANGE, BLUE))
        ax.axvline(0, color=GREY, lw=1)
        ax.set_yticks(range(len(shown)), values.index, parse_math=False)
        title = f"{part} of {explained.target}" if part == "prediction" else part
        ax.set_title(title, parse_math=False)
        ax.set(xlabel="adds" if is_one else "mean size of effect")
        ax.locator_params("x", nbins=3)
        ax.spines[["top", "right"]].set_visible(False)
    return axes
