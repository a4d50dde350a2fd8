"""What a graph does in place of the steps of a prediction that depend on the rows.

A graph has a fixed list of operations, whatever its rows hold and however many they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dubio._base.chunks import chunk_slices, merging_order, needed_for_any, rows_where
from dubio._base.comparing import as_bytes, compared, count_below
from dubio._base.neighbours import nearest
from dubio.predictive.families import Family, normal_cdf
from dubio.predictive.mixture import solve_quantiles, solve_roughly

# With one Newton step after them, they find a quantile to about 1e-7 of its bracket.
_HALVINGS = 12


def _nearest(queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    points = points.to(queries)
    found = (points.square().sum(1) - queries @ (2 * points.T)).topk(k, largest=False).indices
    return (points[found] - queries[:, None]).square().sum(-1), found


def _count_below(marks: Tensor, values: Tensor) -> Tensor:
    return (values[..., None] > marks[:, None]).to(values).sum(2)


def _solve_quantiles(
    family: Family,
    weights: Tensor,
    probits: Tensor,
    start: Tensor,
    low: Tensor,
    high: Tensor,
    _: float,
) -> Tensor:
    levels = normal_cdf(probits)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        short = (weights * family.cdf(middle)).sum(0) < levels
        low, high = middle.where(short, low), high.where(short, middle)
    middle = (low + high) / 2
    below, density = ((weights * part).sum(0) for part in family.cdf_and_density(middle))
    return (middle - (below - levels) / density.clamp(min=1e-30)).maximum(low).minimum(high)


def _solve_roughly(family: Family, weights: Tensor, probits: Tensor) -> Tensor:
    own = family.at_probit(probits)
    return _solve_quantiles(family, weights, probits, probits, own.amin(0), own.amax(0), 0)


_FORMS: dict[object, Callable[..., object]] = {
    chunk_slices: lambda values, size, axis=0: [slice(None)],
    needed_for_any: lambda mask: True,
    rows_where: lambda mask: slice(None),
    merging_order: lambda mask: (
        torch.arange(mask.shape[0]) + mask.long() * torch.ones_like(mask).sum()
    ),
    compared: lambda relation, left, right: relation(left, right),
    as_bytes: lambda flags: flags.to(torch.uint8),
    nearest: _nearest,
    solve_quantiles: _solve_quantiles,
    solve_roughly: _solve_roughly,
    count_below: _count_below,
    torch.searchsorted: _count_below,
}


class GraphForms(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return _FORMS.get(function, function)(*args, **kwargs or {})
