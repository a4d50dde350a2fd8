"""What the nearest training rows say, as inputs. It catches structure too fine for a network."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio._base.neighbours import fewest_apart, nearest, nearest_apart
from dubio.storage import storable
from dubio.tabular.folds import same_rows
from dubio.tabular.problem import Problem

# A search takes time in proportion to the square of the rows, and too few rows have no neighbours.
_MIN_ROWS, _MAX_ROWS = 100, 100_000
# More neighbours give a steadier mean, and blur the fine structure that they are there for.
_NEIGHBOURS = 16
# Under a log, it keeps exact copies from being infinitely near.
_LOG_FLOOR = 1e-4
# The metric has few parameters, so a short search on a sample finds it.
_METRIC_STEPS, _METRIC_BATCH, _METRIC_POINTS = 40, 256, 16_000
_PROBE_ROWS = 4000


@storable("neighbour_metric")
@dataclass(frozen=True, eq=False)
class Metric:
    """Distance after multiplying by `stretch`. A neighbour weighs (distance^2 + floor)^-power."""

    stretch: Tensor
    power: Tensor
    floor: Tensor

    def weights(self, squares: Tensor) -> Tensor:
        return (-self.power * (squares + self.floor).log()).softmax(1)[..., None]

    @classmethod
    def fit(cls, points: Tensor, values: Tensor, blocks: Tensor) -> Self:
        """Make the neighbours' weighted mean predict each row (Weinberger and Tesauro 2007)."""
        some = torch.randperm(len(points))[:_METRIC_POINTS]
        points, values, blocks = points[some], values[some], blocks[some]
        start = torch.tensor([1.6 / points.shape[1] ** 0.5] * points.shape[1] + [2, 0.01])
        logs = start.log().requires_grad_()
        optimizer = torch.optim.Adam([logs], betas=(0.8, 0.95), fused=True)
        k = min(2 * _NEIGHBOURS, fewest_apart(blocks))
        kinds = blocks.unique()
        turns = max(min(len(kinds), len(points) // _METRIC_BATCH), 2)
        for step in range(_METRIC_STEPS):
            optimizer.param_groups[0]["lr"] = 0.25 * (1 - step / _METRIC_STEPS)
            asked = torch.isin(blocks, kinds[torch.randperm(len(kinds))[::turns]])
            rows, others = asked.nonzero()[:, 0], (~asked).nonzero()[:, 0]
            rows = rows[torch.randperm(len(rows))[:_METRIC_BATCH]]
            with torch.enable_grad():
                metric = cls(logs[:-2].exp(), logs[-2].exp(), logs[-1].exp())
                stretched = points * metric.stretch.detach()
                found = others[nearest(stretched[rows], stretched[others], min(k, len(others)))[1]]
                squares = (points[found] - points[rows, None]).square() @ metric.stretch.square()
                errors = values[rows] - (metric.weights(squares) * values[found]).sum(1)
                loss = (errors.square().sum(1) + 0.01).sqrt().mean()
                (logs.grad,) = torch.autograd.grad(loss, logs)
            optimizer.step()
        fitted = logs.detach().exp()
        return cls(fitted[:-2], fitted[-2], fitted[-1])


@dataclass(frozen=True, eq=False)
class NeighbourSearch:
    """The training rows under a learned metric, before it is known whether they will be of use."""

    problem: Problem
    metric: Metric
    points: Tensor

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        folds = problem.folds
        if folds.ordered or len(problem) > _MAX_ROWS or fewest_apart(folds.blocks) < _MIN_ROWS:
            return None
        points = problem.layout.coordinates(problem.x).nan_to_num()
        metric = Metric.fit(points, problem.values(), folds.blocks)
        return cls(problem, metric, points * metric.stretch)

    def agreement(self, rows: Tensor, residuals: Tensor) -> float:
        """How well neighbours foretell the `residuals` of `rows`: a correlation, less its error."""
        some = torch.randperm(len(rows))[:_PROBE_ROWS]
        rows, residuals = rows[some], residuals[some]
        points, blocks, values = self.points, self.problem.folds.blocks, self.problem.values()
        squares, found = nearest_apart(points[rows], blocks[rows], points, blocks, _NEIGHBOURS)
        advice = (self.metric.weights(squares) * values[found]).sum(1) - values[rows] + residuals
        # Signs, so that a few outliers do not decide.
        agreement = (advice.sign() * residuals.sign()).mean()
        return float(agreement) - len(rows) ** -0.5

    def neighbourhood(self) -> tuple["Neighbourhood", Tensor] | None:
        """The neighbourhood, and each training row's inputs, found without its related rows."""
        values, blocks = self.problem.values(), self.problem.folds.blocks
        # Rows at one place in one block merge, and jitter breaks the remaining ties, so that
        # rounding cannot decide which neighbours a row gets.
        merged = same_rows(self.points, blocks)
        first = torch.empty(int(merged.max()) + 1, dtype=torch.long)
        first.scatter_reduce_(0, merged, torch.arange(len(merged)), "amin", include_self=False)
        if len(same_rows(self.points).unique()) < len(merged) / 2:
            return None
        points = self.points[first] + 1e-3 * torch.randn_like(self.points[first])
        means = values.new_zeros(len(first), values.shape[1]).index_add_(0, merged, values)
        means /= merged.bincount()[:, None]
        found = nearest_apart(self.points, blocks, points, blocks[first], _NEIGHBOURS)
        raw = _summary(self.metric, means, *found, _LOG_FLOOR)
        limits = torch.stack([raw.amin(0), raw.amax(0)])
        spread = raw.std(0).clamp(min=0.1)
        near = Neighbourhood(self.metric, points, means, raw.mean(0), spread, limits)
        return near, near.standardised(raw)


@storable("neighbourhood")
@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """From a row to a standardised summary of its nearest `points` and their `values`."""

    metric: Metric
    points: Tensor
    values: Tensor
    centre: Tensor
    spread: Tensor
    limits: Tensor
    n_neighbours: int = _NEIGHBOURS
    log_floor: float = _LOG_FLOOR

    def __call__(self, points: Tensor) -> Tensor:
        found = nearest(points.nan_to_num() * self.metric.stretch, self.points, self.n_neighbours)
        raw = _summary(self.metric, self.values.to(points), *found, self.log_floor)
        return self.standardised(raw)

    def standardised(self, raw: Tensor) -> Tensor:
        # No row counts as closer than training saw. Further is left to show as disagreement.
        return (raw.maximum(self.limits[0]) - self.centre) / self.spread


def _summary(
    metric: Metric, values: Tensor, squares: Tensor, found: Tensor, floor: float
) -> Tensor:
    near, weights = values[found], metric.weights(squares)
    mean = (weights * near).sum(1)
    variance = (weights * (near - mean[:, None]).square()).sum(1)
    logs = (torch.cat([variance, squares[:, [0, 1, -1]]], 1) + floor).log()
    return torch.cat([mean, near.mean(1), near[:, 0], near[:, 1], logs], 1)
