"""Numeric features, in the forms that a network learns from most easily."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dubio._base.checks import as_tensor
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
            squashed = _squash(as_tensor((quantiles - centre) / spread)).numpy()
            evenness = np.corrcoef(squashed, ranks)[0, 1]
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


class Scalings:
    """Many features' scalings, applied at once to `[N, features]`. A category's code has none.

    Each `*_of` lists the features behind one of the results.
    """

    def __init__(self, scalings: list[Scaling | None]) -> None:
        own = {place: scaling for place, scaling in enumerate(scalings) if scaling is not None}
        self.gaps_of = [place for place, scaling in own.items() if scaling.flags_gaps]
        knots = {place: s.knots for place, s in own.items() if s.knots is not None}
        edges = {place: s.edges for place, s in own.items() if s.edges is not None}
        self.ranks_of, self.codes_of = list(knots), list(edges)
        # As tensors, because an exported graph would round plain numbers to float32.
        self.centres, self.spreads, self.fills = torch.tensor(
            [
                (s.centre, s.spread, s.centre if s.flags_gaps else np.nan) if s else (0, 1, np.nan)
                for s in scalings
            ],
            dtype=torch.float64,
        ).T.contiguous()
        self.knots = torch.stack(list(knots.values())) if knots else None
        self.edges = pad_sequence(list(edges.values()), True, np.inf) if edges else None

    def __call__(self, values: Tensor) -> list[Tensor]:
        """Every feature scaled; and then any gap flags, ranks and codes."""
        gaps = values.isnan()
        parts = [gaps[:, self.gaps_of].to(values)] if self.gaps_of else []
        values = values.where(~gaps, self.fills) if self.gaps_of else values
        if self.knots is not None:
            beyond = values[:, self.ranks_of, None] - self.knots[:, :-1]
            passed = beyond / self.knots.diff().clamp(min=1e-300)
            parts.append((passed.clamp(0, 1).mean(2) - 0.5) * 12**0.5)
        if self.edges is not None:
            coded = values[:, self.codes_of]
            if torch.compiler.is_exporting():
                codes = (coded[..., None] > self.edges).to(values).sum(2)
            else:
                codes = torch.searchsorted(self.edges, coded.T.contiguous()).T
            parts.append(codes + coded * 0)
        return [_squash((values - self.centres) / self.spreads), *parts]


def _squash(values: Tensor) -> Tensor:
    """asinh, written out because torch's own is several times slower."""
    size = (values / _SQUASH).abs().clamp(max=1e30)
    return (size + (size.square() + 1).sqrt()).log() * values.sign() * _SQUASH
