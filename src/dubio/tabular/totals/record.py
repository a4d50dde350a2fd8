"""What a model's errors have in common, as its held-out rows show it."""

from dataclasses import dataclass, replace
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from dubio._base.checks import as_matrix, as_tensor
from dubio._base.randomness import new_generator
from dubio.evaluation.scores import moments
from dubio.files import cells
from dubio.predictive import Predictive
from dubio.storage import storable

_FREQUENCIES = 64  # More tell similar rows from others more exactly, and take more memory.
_MAX_ROWS, _MAX_KEY_CELLS = 5000, 1_000_000
_MAX_ERROR = 6.0  # In standard deviations. Two larger errors would make a correlation alone.
_STANDARD_ERRORS = 3.0


@storable("totals.similarity")
@dataclass(frozen=True, eq=False)
class Similarity:
    """Random waves, whose products say how alike two rows are (Rahimi and Recht 2007).

    They are centred on the training rows, since what all rows share is measured apart.
    """

    frequencies: Tensor
    centre: Tensor

    @classmethod
    def fit(cls, points: Tensor, held_out: Predictive) -> Self:
        some = torch.arange(0, len(points), len(points) // _MAX_ROWS + 1)
        points, epistemic = points[some].nan_to_num(), as_matrix(held_out[some].epistemic)
        spread = points.float().var(0, correction=0).sum().sqrt().clamp(min=1e-6)
        frequencies = (
            torch.randn(points.shape[1], _FREQUENCIES, generator=new_generator(0)) / spread
        )
        weights = epistemic.sqrt().mean(1).float() + 1e-20
        return cls(frequencies, weights @ _waves(points, frequencies) / weights.sum())

    def __call__(self, points: Tensor) -> Tensor:
        """`[N, features]`, each of length one."""
        return torch.nn.functional.normalize(_waves(points, self.frequencies) - self.centre)


def _waves(points: Tensor, frequencies: Tensor) -> Tensor:
    angles = points.nan_to_num().float() @ frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


@storable("totals.shared_errors")
@dataclass(frozen=True, eq=False)
class SharedErrors:
    """Each tensor has a last axis for the targets or classes, and is in standard deviations.

    Outcomes lie `bias` above predictions on average. `n_units` held-out units leave that uncertain
    by `bias_variance`. Errors' variances are `variance_ratio` times what the model says.

    Rows with an equal key, such as a day or a category, have the `correlations` of that key. Rows
    of one of `fit`'s groups have the `unit_correlation`. Those groups were in the `unit_column`,
    and a typical row's had `unit_size` rows.
    """

    similarity: Similarity
    bias: Tensor
    bias_variance: Tensor
    variance_ratio: Tensor
    correlations: Tensor
    n_units: float
    unit_correlation: Tensor
    unit_column: str | None = None
    unit_size: float = 1.0

    @classmethod
    def of_ignorance(cls, points: Tensor, held_out: Predictive) -> Self:
        """For a forecast, whose drift has the errors that are shared over time."""
        zero = torch.zeros(1, dtype=torch.float64)
        similarity = Similarity.fit(points, held_out)
        return cls(similarity, zero, zero, zero + 1, zero[None][:0], torch.inf, zero)

    @classmethod
    def fit(
        cls,
        points: Tensor,
        held_out: Predictive,
        outcomes: Tensor,
        weight: Tensor,
        keys: Tensor,
        units: Tensor,
    ) -> Self:
        """All are for the held-out rows. `units` numbers those that were held out together."""
        means, variances = moments(held_out)
        weight, stds = weight.double()[:, None], variances.sqrt()
        errors = outcomes - means
        scale = (weight * stds).sum(0).clamp(min=1e-300)
        bias = (weight * errors).sum(0) / scale
        errors = errors - bias * stds
        # Few rows seldom show a long tail, which the model's own variances allow for.
        claimed = (weight.square() * variances).sum(0)
        found = sums_by(units, weight * errors).square().sum(0)
        ratio = (weight * errors.square()).sum(0) / (weight * variances).sum(0).clamp(min=1e-300)
        standard = (errors / stds.clamp(min=1e-300)).clamp(-_MAX_ERROR, _MAX_ERROR)
        some = slice(max(_MAX_KEY_CELLS // max(keys.shape[1], 1), 1))
        correlations = [_correlation(key[some], standard[some]) for key in keys.T]
        sizes = units.bincount().double()
        return replace(
            cls.of_ignorance(points, held_out),
            bias=bias,
            bias_variance=found.maximum((found + claimed) / 2) / scale.square(),
            variance_ratio=ratio.maximum((ratio + 1) / 2),
            correlations=torch.stack(correlations) if correlations else bias[None][:0],
            n_units=float((sizes > 0).sum()),
            unit_correlation=_correlation(units.double(), standard),
            unit_size=float(sizes.square().sum() / sizes.sum()),
        )

    def units_of(self, frame: pd.DataFrame) -> Tensor | None:
        if self.unit_column not in frame:
            return None
        return as_tensor(cells.keys(frame[self.unit_column], exact_case=True)[0]).double()


def _correlation(key: Tensor, errors: Tensor) -> Tensor:
    """Between the errors of rows with one key, or zero if chance could explain it."""
    is_known = ~key.isnan()
    groups = key[is_known].unique(return_inverse=True)[1]
    errors = errors[is_known] - errors.mean(0)
    sizes = groups.bincount().double()
    n_pairs = (sizes * (sizes - 1)).sum().clamp(min=1)
    products = sums_by(groups, errors).square().sum(0) - errors.square().sum(0)
    found = products / n_pairs / errors.square().mean(0).clamp(min=1e-300)
    return found.where(found > _STANDARD_ERRORS * (2 / n_pairs).sqrt(), 0).clamp(max=1)


def sums_by(groups: Tensor, values: Tensor, n_groups: int | None = None) -> Tensor:
    if n_groups is None:
        n_groups = int(groups.max()) + 1 if len(groups) else 0
    return values.new_zeros(n_groups, *values.shape[1:]).index_add_(0, groups, values)
