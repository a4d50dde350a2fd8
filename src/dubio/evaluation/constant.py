"""The baseline that ignores the inputs, and answers as training's outcomes were spread."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from dubio import metrics
from dubio._base.arrays import Floats
from dubio._base.checks import as_array, as_tensor
from dubio._base.privacy import blurred
from dubio.storage import storable

_QUANTILES = 100


@storable("constant")
@dataclass(frozen=True, eq=False)
class Constant:
    """Each target's `mean` and even `quantiles` (`[count, D]`), or each class's share as `mean`."""

    mean: Tensor
    quantiles: Tensor | None

    @classmethod
    def fit(cls, outcomes: Tensor, weight: Tensor, *, classifies: bool) -> Self:
        """`outcomes` is `[N, D]`, and one-hot for classes."""
        mean = weight.double() @ outcomes.double() / weight.sum()
        if classifies:
            return cls(mean, None)
        ordered = np.sort(as_array(outcomes)[metrics.resampled(weight)], 0)
        ranks = (_levels(_QUANTILES) * len(ordered)).astype(int)
        return cls(mean, as_tensor(np.stack([blurred(own)[ranks] for own in ordered.T], 1)))

    def scores(self, outcomes: Tensor, level: float) -> dict[str, float]:
        """Under the names of the model's own."""
        if self.quantiles is None:
            return self._class_scores(outcomes, level)
        errors = self.mean - outcomes
        levels, quantiles = _levels(len(self.quantiles)), self.quantiles.numpy()
        ends = [np.interp([(1 - level) / 2, (1 + level) / 2], levels, own) for own in quantiles.T]
        intervals = as_tensor(np.array(ends)).expand(len(outcomes), -1, 2)
        return {
            "rmse": float(errors.square().mean().sqrt()),
            "bias": float(errors.mean()),
            "crps": float(self.losses(outcomes).mean()),
            "coverage": metrics.coverage(outcomes, intervals),
            "width": metrics.width(intervals),
            "interval_score": metrics.interval_score(outcomes, intervals, level),
        }

    def _class_scores(self, outcomes: Tensor, level: float) -> dict[str, float]:
        squares = (self.mean - outcomes).square().sum(1).mean()
        chosen = self.label_set(level)
        return {
            "log_loss": float(self.losses(outcomes).mean()),
            "accuracy": float(outcomes[:, self.mean.argmax()].mean()),
            "brier": float(squares / 2 if len(self.mean) == 2 else squares),
            "coverage": float(outcomes[:, chosen].sum(1).mean()),
            "set_size": float(chosen.sum()),
        }

    def label_set(self, level: float) -> Tensor:
        """The commonest classes, until they reach the level."""
        ordered, order = self.mean.sort(descending=True)
        return (ordered.cumsum(0) - ordered < level)[order.argsort()]

    def losses(self, outcomes: Tensor) -> Tensor:
        """Each row's log loss, or its CRPS, which is twice the mean pinball loss."""
        if self.quantiles is None:
            return -(outcomes @ self.mean).clamp(min=1e-12).log()
        gaps = outcomes[:, None] - self.quantiles
        levels = as_tensor(_levels(len(self.quantiles)))[:, None]
        return 2 * (gaps * (levels - (gaps < 0).double())).mean((1, 2))


def _levels(count: int) -> Floats:
    return (np.arange(count) + 0.5) / count
