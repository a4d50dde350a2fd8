"""What the nearest training rows say, as inputs. It catches structure too fine for a network."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.neighbours import fewest_apart, nearest, nearest_apart
from dubio.storage import storable
from dubio.tabular.folds import same_rows
from dubio.tabular.problem import Problem

MAX_ROWS = 100_000
_NEIGHBOURS = 16
_METRIC_STEPS, _METRIC_BATCH, _METRIC_POINTS = 40, 256, 16_000
_PROBE_ROWS = 4000


@storable
@dataclass(frozen=True, eq=False)
class Metric:
    """Distance after multiplying by `stretch`. A neighbour weighs (distance^2 + floor)^-power."""

    stretch: Tensor
    power: Tensor
    floor: Tensor

    def weights(self, squares: Tensor) -> Tensor:
        return (-self.power * (squares + self.floor).log()).softmax(1)[..., None]

    @classmethod
    def fit(cls, places: Tensor, values: Tensor, slices: Tensor) -> Self:
        """Make the neighbours' weighted mean predict each row, by gradient descent."""
        some = torch.randperm(len(places))[:_METRIC_POINTS]
        places, values, slices = places[some], values[some], slices[some]
        start = torch.tensor([1.6 / places.shape[1] ** 0.5] * places.shape[1] + [2, 0.01])
        logs = start.log().requires_grad_()
        optimizer = torch.optim.Adam([logs], betas=(0.8, 0.95), fused=True)
        k, kinds = min(2 * _NEIGHBOURS, fewest_apart(slices)), slices.unique()
        turns = max(min(len(kinds), len(places) // _METRIC_BATCH), 2)
        for step in range(_METRIC_STEPS):
            optimizer.param_groups[0]["lr"] = 0.25 * (1 - step / _METRIC_STEPS)
            asked = torch.isin(slices, kinds[torch.randperm(len(kinds))[::turns]])
            rows, others = asked.nonzero()[:, 0], (~asked).nonzero()[:, 0]
            rows = rows[torch.randperm(len(rows))[:_METRIC_BATCH]]
            with torch.enable_grad():
                metric = cls(logs[:-2].exp(), logs[-2].exp(), logs[-1].exp())
                stretched = places * metric.stretch.detach()
                found = others[nearest(stretched[rows], stretched[others], min(k, len(others)))[1]]
                squares = (places[found] - places[rows, None]).square() @ metric.stretch.square()
                errors = values[rows] - (metric.weights(squares) * values[found]).sum(1)
                loss = (errors.square().sum(1) + 0.01).sqrt().mean()
                (logs.grad,) = torch.autograd.grad(loss, logs)
            optimizer.step()
        fitted = logs.detach().exp()
        return cls(fitted[:-2], fitted[-2], fitted[-1])


@dataclass(frozen=True, eq=False)
class Survey:
    """The training rows under a learned metric, before it is known whether they will be of use."""

    problem: Problem
    metric: Metric
    points: Tensor

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        folds = problem.folds
        if folds.ordered or len(problem) > MAX_ROWS or fewest_apart(folds.slices) < 100:
            return None
        places = problem.layout.places(problem.x).nan_to_num()
        metric = Metric.fit(places, problem.values(), folds.slices)
        return cls(problem, metric, places * metric.stretch)

    def explained(self, rows: Tensor, residuals: Tensor) -> float:
        """How well neighbours foretell the `residuals` of `rows`: a correlation, less its error."""
        some = torch.randperm(len(rows))[:_PROBE_ROWS]
        slices, rows, residuals = self.problem.folds.slices, rows[some], residuals[some]
        squares, found = nearest_apart(
            self.points[rows], slices[rows], self.points, slices, _NEIGHBOURS
        )
        values = self.problem.values()
        advice = (self.metric.weights(squares) * values[found]).sum(1) - values[rows] + residuals
        # Signs, so that a few wild rows do not decide.
        agreement = (advice.sign() * residuals.sign()).mean()
        return float(agreement) - len(rows) ** -0.5

    def finish(self) -> tuple["Neighbourhood", Tensor] | None:
        """The neighbourhood, and each training row's inputs, found without its related rows."""
        values, slices = self.problem.values(), self.problem.folds.slices
        # Rows at one place in one slice merge, and jitter breaks the remaining ties, so that
        # rounding cannot decide which neighbours a row gets.
        merged = same_rows(self.points, slices)
        first = torch.empty(int(merged.max()) + 1, dtype=torch.long)
        first.scatter_reduce_(0, merged, torch.arange(len(merged)), "amin", include_self=False)
        if len(same_rows(self.points).unique()) < len(merged) / 2:
            return None
        points = self.points[first] + 1e-3 * torch.randn_like(self.points[first])
        means = values.new_zeros(len(first), values.shape[1]).index_add_(0, merged, values)
        means /= merged.bincount()[:, None]
        found = nearest_apart(self.points, slices, points, slices[first], _NEIGHBOURS)
        raw = _summary(self.metric, means, *found)
        limits = torch.stack([raw.amin(0), raw.amax(0)])
        near = Neighbourhood(
            self.metric, points, means, raw.mean(0), raw.std(0).clamp(min=0.1), limits
        )
        return near, near.standardised(raw)


@storable
@dataclass(frozen=True, eq=False)
class Neighbourhood:
    metric: Metric
    points: Tensor
    values: Tensor
    centre: Tensor
    spread: Tensor
    limits: Tensor

    def __call__(self, places: Tensor) -> Tensor:
        found = nearest(places.nan_to_num() * self.metric.stretch, self.points, _NEIGHBOURS)
        return self.standardised(_summary(self.metric, self.values.to(places), *found))

    def standardised(self, raw: Tensor) -> Tensor:
        # No row counts as closer than training saw. Further is left to show as disagreement.
        return (raw.maximum(self.limits[0]) - self.centre) / self.spread


def _summary(metric: Metric, values: Tensor, squares: Tensor, found: Tensor) -> Tensor:
    near, weights = values[found], metric.weights(squares)
    mean = (weights * near).sum(1)
    variance = (weights * (near - mean[:, None]).square()).sum(1)
    logs = (torch.cat([variance, squares[:, [0, 1, -1]]], 1) + 1e-4).log()
    return torch.cat([mean, near.mean(1), near[:, 0], near[:, 1], logs], 1)
