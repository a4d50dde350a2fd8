"""One numeric feature, in the forms that a network learns from most easily."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio.checks import as_tensor
from dubio.storage import storable

_SAMPLE = 200_000
_MIN_GAPS = 10
_SQUASH = 3.0
_KNOTS = 33
_ROWS_PER_VALUE = 100


@storable
@dataclass(frozen=True, eq=False)
class Scaling:
    """A feature is standardised, and its tails grow only logarithmically. It may also give:

    - a gap flag, if training saw enough gaps to learn from. Other gaps stay NaN;
    - its rank, interpolated between `knots`, if most of its values crowd into a small range;
    - a code for the nearest of its repeated values, split at `edges`, if it takes few values.
    """

    centre: float
    spread: float
    binary: bool
    gaps: int
    knots: Tensor | None
    edges: Tensor | None

    @classmethod
    def fit(cls, values: NDArray[np.float64]) -> Self:
        gaps = np.isnan(values)
        seen = np.sort(values[~gaps][:: max(len(values) // _SAMPLE, 1)])
        seen = seen if len(seen) else np.zeros(1)
        distinct, counts = np.unique(seen, return_counts=True)
        trim = min(max(len(seen) // 200, 1), (len(seen) - 1) // 10)
        inner = seen.clip(seen[trim], seen[-1 - trim])
        inner = inner if inner[-1] > inner[0] else seen
        centre, spread = float(inner.mean()), float(inner[-1] - inner[0])
        if spread == 0:  # Any change in a constant is large.
            centre, spread = float(seen[0]), abs(float(seen[0])) * 1e-3 or 1e-3
        elif len(distinct) > 2:
            spread *= float(((inner - centre) / spread).std())
        knots = edges = None
        if len(distinct) > 16:
            quantiles = np.quantile(distinct, np.linspace(0, 1, _KNOTS))
            ranks = np.linspace(0, 1, _KNOTS)
            evenness = np.corrcoef(_squash((quantiles - centre) / spread), ranks)[0, 1]
            knots = as_tensor(quantiles) if evenness < 0.9 else None
            repeated = distinct[counts >= _MIN_GAPS]
            if len(distinct) * _ROWS_PER_VALUE <= len(seen) and len(repeated) > 16:
                edges = as_tensor((repeated[1:] + repeated[:-1]) / 2)
        return cls(centre, spread, len(distinct) <= 2, int(gaps.sum()), knots, edges)

    @property
    def saw_gaps(self) -> bool:
        return self.gaps > 0

    @property
    def flags_gaps(self) -> bool:
        return self.gaps >= _MIN_GAPS

    @property
    def code_size(self) -> int:
        return 0 if self.edges is None else len(self.edges) + 1

    def __call__(self, values: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Numbers, flags and codes."""
        # As tensors, because an exported graph would round plain numbers to float32.
        gaps, centre = values.isnan(), values.new_tensor(self.centre)
        if self.flags_gaps:
            values = values.where(~gaps, centre)
        scaled = _SQUASH * ((values - centre) / values.new_tensor(self.spread * _SQUASH)).asinh()
        numbers, flags = ([], [scaled]) if self.binary else ([scaled], [])
        if self.flags_gaps:
            flags.append(gaps.to(values))
        if self.knots is not None:
            passed = (values[:, None] - self.knots[:-1]) / self.knots.diff().clamp(min=1e-300)
            numbers.append((passed.clamp(0, 1).mean(1) - 0.5) * 12**0.5)
        if self.edges is None:
            return numbers, flags, []
        if torch.compiler.is_exporting():
            code = (values[:, None] > self.edges).to(values).sum(1)
        else:
            code = torch.bucketize(values.contiguous(), self.edges).to(values)
        return numbers, flags, [code.where(~values.isnan(), values)]


def _squash(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return _SQUASH * np.arcsinh(values / _SQUASH)
