"""Filling the cells that a model cannot use, from the row's other cells.

Each column becomes its rank, and the ranks are taken to be jointly Gaussian.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.checks import as_tensor
from dubio._base.privacy import blurred
from dubio.storage import storable

_QUANTILES = 25
_SHRINKAGE = 0.02  # Keeps columns that are copies of each other from giving no solution.


@storable("filling")
@dataclass(frozen=True, eq=False)
class Filling:
    """`quantiles` (`[columns, Q]`) hold each column's values, or a category's codes, in order.

    `precision` is the inverse of the ranks' correlation. Its systems are solved in `n_steps`.
    """

    quantiles: Tensor
    is_category: Tensor
    precision: Tensor
    n_steps: int = 10

    @classmethod
    def fit(cls, values: Tensor, is_category: Tensor, answer: Tensor) -> Self:
        """A category's levels are ordered by their mean `answer`, so that ranks mean something."""
        columns = zip(values.T, is_category.tolist(), strict=True)
        quantiles = torch.stack(
            [_quantiles(own, answer if flag else None) for own, flag in columns]
        )
        identity = torch.eye(len(quantiles), dtype=torch.float64)
        ranks = cls(quantiles, is_category, identity).ranks(values)
        # Few rows show correlations by chance.
        shrinkage = max(_SHRINKAGE, 0.5 * len(identity) / (len(identity) + len(ranks)))
        covariance = torch.lerp(ranks.T @ ranks / len(ranks), identity, shrinkage)
        return cls(quantiles, is_category, torch.linalg.inv(covariance))

    def ranks(self, values: Tensor) -> Tensor:
        """Centred, and of about unit variance. A gap, or a very rare level, is zero."""
        count = self.quantiles.shape[1]
        places = (torch.arange(count).double() + 0.5) / count - 0.5
        equal = (values[..., None] == self.quantiles).double()
        of_level = (equal * places).sum(-1) / equal.sum(-1).clamp(min=1)
        above = (values[..., None] > self.quantiles).double()
        of_number = (above + equal / 2).mean(-1) - 0.5
        return of_level.where(self.is_category, of_number).where(~values.isnan(), 0) * 12**0.5

    def filled(self, values: Tensor, lost: Tensor) -> Tensor:
        """With each `lost` cell at the rank that the others make likeliest."""
        unknown = (lost | values.isnan()).double()
        ranks = self._solve(unknown, -(self.ranks(values) * (1 - unknown)) @ self.precision)
        count = self.quantiles.shape[1]
        # The nudge keeps rounding from choosing between two quantiles.
        places = ((ranks / 12**0.5 + 0.5) * count + 1e-6).floor().clamp(0, count - 1).long()
        return self.quantiles.T.gather(0, places).where(lost, values)

    def variance_left(self, slopes: Tensor, unknown: Tensor) -> Tensor:
        """Of a linear function of the ranks, given all but the `unknown` ones."""
        return (self._solve(unknown, slopes) * slopes).sum(1)

    def _solve(self, unknown: Tensor, wanted: Tensor) -> Tensor:
        """The precision among each row's `unknown` columns, by conjugate gradients."""
        residual = direction = wanted * unknown
        solution = torch.zeros_like(residual)
        size = residual.square().sum(1, keepdim=True)
        for _ in range(self.n_steps):
            turned = (direction @ self.precision) * unknown
            step = size / (direction * turned).sum(1, keepdim=True).clamp(min=1e-20)
            solution, residual = solution + step * direction, residual - step * turned
            last, size = size, residual.square().sum(1, keepdim=True)
            direction = residual + direction * size / last.clamp(min=1e-20)
        return solution


def _quantiles(values: Tensor, answer: Tensor | None) -> Tensor:
    known = ~values.isnan()
    if not known.any():
        return values.new_zeros(_QUANTILES)
    values = values[known]
    if answer is None:
        ordered = as_tensor(blurred(values.sort().values.numpy()))
    else:
        codes = values.long()
        means = codes.bincount(answer[known]) / codes.bincount()
        ordered = values.sort().values
        ordered = ordered[means[ordered.long()].argsort(stable=True)]
    return ordered[((torch.arange(_QUANTILES) + 0.5) * len(ordered) / _QUANTILES).long()]
