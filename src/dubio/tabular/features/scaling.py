"""Numeric features, in the forms that a network learns from most easily."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dubio._base.arrays import Floats
from dubio._base.checks import as_tensor
from dubio._base.comparing import count_below
from dubio._base.privacy import MIN_ROWS, blurred
from dubio.storage import storable

_SAMPLE = 200_000
# A flag, or a code of its own, lets a network memorise any fewer rows than this.
_MIN_ROWS = 10
# Standard deviations. A wider range keeps tails linear, and lets one extreme row dominate.
_LINEAR_RANGE = 3.0
# A feature with up to this many values is learned well without ranks or codes.
_FEW_VALUES = 16
# Ranks are added where scaled values follow them less closely than this correlation.
_KNOTS, _EVEN = 33, 0.9
# Codes are added where the average value has enough rows to learn an effect of its own.
_ROWS_PER_VALUE = 100


@storable("scaling")
@dataclass(frozen=True, eq=False)
class Scaling:
    """A feature is standardised, and grows logarithmically past `linear_range`. It may also give:

    - a gap flag, if training saw enough gaps to learn from. Other gaps stay NaN;
    - its rank, interpolated between `knots`, if most of its values crowd into a small range;
    - a code for the nearest of its repeated values, split at `edges`, if it takes few values.
    """

    centre: float
    spread: float
    linear_range: float
    binary: bool
    saw_gaps: bool
    flags_gaps: bool
    knots: Tensor | None
    edges: Tensor | None

    @classmethod
    def fit(cls, values: Floats) -> Self:
        gaps = np.isnan(values)
        seen = np.sort(values[~gaps][:: max(len(values) // _SAMPLE, 1)])
        seen = seen if len(seen) else np.zeros(1)
        distinct, counts = np.unique(seen, return_counts=True)
        binary = len(distinct) <= 2
        centre, spread = _centre_and_spread(seen, binary)
        if 0 < len(seen) - counts.max() < MIN_ROWS <= counts.max():  # They would show those rows.
            centre, spread = float(distinct[counts.argmax()]), float(2 ** np.log2(spread).round())
        knots = edges = None
        if len(distinct) > _FEW_VALUES:
            ranks = np.linspace(0, 1, _KNOTS)
            quantiles = as_tensor(np.quantile(blurred(distinct), ranks))
            scaled = _asinh((quantiles - centre) / (spread * _LINEAR_RANGE))
            knots = quantiles if np.corrcoef(scaled.numpy(), ranks)[0, 1] < _EVEN else None
            repeated = distinct[counts >= _MIN_ROWS]
            if len(distinct) * _ROWS_PER_VALUE <= len(seen) and len(repeated) > _FEW_VALUES:
                edges = as_tensor((repeated[1:] + repeated[:-1]) / 2)
        n_gaps = int(gaps.sum())
        return cls(
            centre, spread, _LINEAR_RANGE, binary, n_gaps > 0, n_gaps >= _MIN_ROWS, knots, edges
        )

    @property
    def code_size(self) -> int:
        return 0 if self.edges is None else len(self.edges) + 1


class Scalings:
    """Many features' scalings, applied at once to `[features, N]`.

    Each `*_of` lists the features behind one of the results.
    """

    def __init__(self, scalings: list[Scaling]) -> None:
        knots = {index: s.knots for index, s in enumerate(scalings) if s.knots is not None}
        edges = {index: s.edges for index, s in enumerate(scalings) if s.edges is not None}
        gaps_of = [index for index, scaling in enumerate(scalings) if scaling.flags_gaps]
        self.gaps_of, self.ranks_of, self.codes_of = (
            torch.tensor(list(own), dtype=torch.long) for own in (gaps_of, knots, edges)
        )
        self.edges = pad_sequence(list(edges.values()), True, np.inf) if edges else None
        self.ranks = _Ranks(torch.stack(list(knots.values()))) if knots else None
        # As tensors, because an exported graph would round plain numbers to float32.
        numbers = [(s.centre, s.spread * s.linear_range, s.linear_range) for s in scalings]
        columns = torch.tensor(numbers, dtype=torch.float64).T.contiguous()
        self.centres, self.widths, self.linear_ranges = columns[..., None]
        self.fills = self.centres[self.gaps_of]

    def __call__(self, values: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Every feature scaled; and then any gap flags, ranks of unit variance, and codes."""
        extras = []
        if len(self.gaps_of):
            flagged = values.index_select(0, self.gaps_of)
            gaps = flagged.isnan()
            extras.append(gaps)
            values = values.index_copy(0, self.gaps_of, torch.where(gaps, self.fills, flagged))
        if self.ranks is not None:
            extras.append(self.ranks(values.index_select(0, self.ranks_of)))
        if self.edges is not None:
            coded = values.index_select(0, self.codes_of)
            extras.append(torch.searchsorted(self.edges, coded) + coded * 0)  # NaN stays NaN
        standard = (values - self.centres).div_(self.widths).to(dtype)
        scaled = _asinh(standard).mul_(self.linear_ranges.to(dtype))
        return [scaled, *(extra.to(dtype) for extra in extras)]


class _Ranks:
    """Centred and of unit variance, by interpolation between each feature's `knots`."""

    def __init__(self, knots: Tensor) -> None:
        self.starts, self.inner = knots, knots[:, 1:-1].contiguous()
        self.widths = knots.diff().clamp(min=1e-300)

    def __call__(self, values: Tensor) -> Tensor:
        steps = count_below(self.inner, values).long()
        within = (values - self.starts.gather(1, steps)) / self.widths.gather(1, steps)
        return ((steps + within.clamp(0, 1)) / self.widths.shape[1] - 0.5) * 12**0.5


def _centre_and_spread(ordered: Floats, binary: bool) -> tuple[float, float]:
    """The mean and standard deviation with the outer 0.5% winsorised; for two values, their gap."""
    trim = min(max(len(ordered) // 200, 1), (len(ordered) - 1) // 10)
    inner = ordered.clip(ordered[trim], ordered[-1 - trim])
    inner = inner if inner[-1] > inner[0] else ordered
    centre, extent = float(inner.mean()), float(inner[-1] - inner[0])
    if extent == 0:  # Any change in a constant is large.
        return float(ordered[0]), abs(float(ordered[0])) * 1e-3 or 1e-3
    return centre, extent if binary else extent * float(((inner - centre) / extent).std())


def _asinh(values: Tensor) -> Tensor:
    """Written out, because torch's own is several times slower."""
    size = values.abs().clamp_(max=1e18)
    return (size * size).add_(1).sqrt_().add_(size).log_().mul_(values.sign())
