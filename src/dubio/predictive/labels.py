"""The predictive distribution of several labels, each of which a row has or lacks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_tensor
from dubio._base.grid import Grid
from dubio.predictive.base import Values, widened
from dubio.predictive.classification import ClassPredictive

_MEANINGS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), 1)
_MEANINGS |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), 0)


def in_order(y: Any, names: Iterable[object] | None) -> Any:
    """A frame's columns are matched by name, if they are these."""
    wanted = [] if names is None else list(names)
    columns = list(getattr(y, "columns", ()))
    return y[wanted] if len(wanted) > 1 and set(columns) == set(wanted) else y


def zeros_and_ones(y: TensorLike) -> Tensor:
    """Labels may be written as words, such as yes and no."""
    if isinstance(y, Tensor) or np.asarray(y).dtype.kind in "biuf":
        return as_tensor(y)
    words = np.asarray(y).astype(str)
    distinct, places = np.unique(words, return_inverse=True)
    for word in distinct.tolist():
        if word.strip().lower() not in _MEANINGS:
            raise ValueError(f"a label must be 0 or 1, true or false, or yes or no; got {word!r}")
    meanings = np.array([_MEANINGS[word.strip().lower()] for word in distinct], dtype=int)
    return as_tensor(meanings[places].reshape(words.shape))


@dataclass(frozen=True, eq=False, repr=False)
class LabelPredictive(ClassPredictive[Values]):
    """Built from each opinion's logits of no and yes for each label, `[S, N, K, 2]`.

    Outcomes are 0 or 1. They, `probs` and both uncertainties have the shape `[N, K]`, or that of
    the network's output for maps, which have their labels on `label_axis`.
    """

    label_axis: int = -1
    names: list[str] | None = None

    @property
    def is_map(self) -> bool:
        return self.logits.ndim > 4

    @property
    def _members(self) -> Tensor:
        return widened(self.logits).softmax(-1)[..., 1]

    @property
    def probs(self) -> Values:
        """The probability of each label, `[N, K]`."""
        return self._export(self._summary[0][..., 1])

    def positions(self, y: TensorLike) -> Tensor:
        outcomes = zeros_and_ones(in_order(y, self.names))
        if outcomes.shape != self._shape:
            shapes = list(outcomes.shape), list(self._shape)
            raise ValueError("y has shape {}, but the labels have {}".format(*shapes))
        return super().positions(outcomes)

    def arranged(self, grid: Grid) -> Self:
        both = grid.arranged(self.logits.movedim(-1, 0), n_leading=2)
        unexplained = None if self.unexplained is None else grid.arranged(self.unexplained)
        return replace(
            self, logits=both.movedim(0, -1), label_axis=grid.axis, unexplained=unexplained
        )

    def _columns(self) -> dict[str, Floats]:
        arrays = self.as_arrays()
        parts = {"prob": arrays.probs, "aleatoric": arrays.aleatoric, "epistemic": arrays.epistemic}
        names = self.names or range(self._shape[self.label_axis])
        return {
            f"{part}_{name}": column
            for part, values in parts.items()
            for name, column in zip(names, np.moveaxis(values, self.label_axis, 0), strict=True)
        }

    def __repr__(self) -> str:
        typical = self._typical("aleatoric", "epistemic")
        return f"LabelPredictive(shape={list(self._shape)}{typical})"
