"""Taking the slow movement of the level out of the outcomes, before a forecast's model learns.

Left in, it would be learned as noise, or blamed on whichever input happened to move with it.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dubio.tabular.members import boosting
from dubio.tabular.problem import Problem, Rows
from dubio.tabular.time.calendar import YEAR

_ROUNDS, _MAX_ROWS, _MIN_TREE_ROWS = 5, 6000, 50
_PLAN = boosting.Plan(n_trees=40, rate=0.25)
_KNOTS, _TIMES_A_KNOT = 16, 4
_MAX_WEIGHT = 6.0
_FEW_YEARS = 2.5
# An input follows the season if the time explains this share of it: less, if it has few values.
_SEASONAL, _SEASONAL_IF_FEW, _FEW_VALUES = 0.98, 0.6, 12


def steadying_weights(problem: Problem, times: Tensor, *, has_seasons: bool) -> Tensor:
    """Weights under which class shares have no trend, which takes it off the logits."""
    passed = (times - times[0]) / (times[-1] - times[0])
    shapes = _wave_and_line(times, passed)[:, 0 if has_seasons else -1 :]
    shapes = shapes - shapes.mean(0)
    one_hot, weight = problem.values().double(), problem.weight.double()
    shares = (weight @ one_hot / weight.sum()).clamp(1e-3, 1 - 1e-3)
    slopes = _ridge(shapes, one_hot - shares, weight)[-1]
    # A slope within chance is left alone.
    slopes = slopes * slopes.square() / (slopes.square() + 2 * shares / len(times))
    trending = (shares + shapes[:, -1:] * slopes).maximum(shares / _MAX_WEIGHT)
    weights = weight * (shares / trending).gather(1, problem.y[:, None])[:, 0]
    return (weights / weights.mean()).float()


def _wave_and_line(times: Tensor, passed: Tensor) -> Tensor:
    angles = math.tau * times / YEAR
    return torch.stack([angles.sin(), angles.cos(), 4 * passed - 2], 1)


def slow_level(problem: Problem, times: Tensor, *, has_seasons: bool) -> Tensor:
    """For each row, on the latent scale. Trees and a line in pieces take turns to explain it.

    The level may add to the answer or multiply it.
    """
    y, weight = problem.values().double(), problem.weight.double()
    n_knots = max(min(_KNOTS, len(times.unique()) // _TIMES_A_KNOT), 2)
    passed = (times - times[0]) / (times[-1] - times[0])
    hats = (1 - (passed[:, None] * (n_knots - 1) - torch.arange(n_knots)).abs()).clamp(min=0)
    hats = hats - hats.mean(0)
    # Over so few years, trees would take growth for a season. Only a smooth wave is left to it.
    is_short = has_seasons and bool(times[-1] - times[0] < _FEW_YEARS * YEAR)
    if is_short:
        problem = _without_seasons(problem, hats)
    zero = problem.target_map.invert(torch.zeros_like(problem.target_map.centre))[0]
    some = torch.randperm(len(y))[:_MAX_ROWS]
    level = torch.zeros_like(y)
    for _ in range(_ROUNDS):
        means = _quick_means(problem, some, y - level)
        sizes = (means - zero).abs()
        sizes = sizes / sizes.mean(0).clamp(min=1e-12) - 1
        level = _explained(y - means, hats, sizes, weight).sum(-1)
    if is_short:
        wave_and_line = _wave_and_line(times, passed)
        level = level - _explained(level, wave_and_line, sizes, weight)[..., :2].sum(-1)
    return level.reshape(problem.y.shape)


def _explained(y: Tensor, shapes: Tensor, sizes: Tensor, weight: Tensor) -> Tensor:
    """`[N, targets, shapes]`: what each shape explains, as it is and times the answer's size."""
    parts = []
    for own, size in zip(y.T, sizes.T, strict=True):
        design = torch.cat([shapes, shapes * size[:, None], torch.ones_like(shapes[:, :1])], 1)
        terms = design * _ridge(design, own, weight)
        parts.append(terms[:, :-1].unflatten(1, (2, -1)).sum(1))
    return torch.stack(parts, 1)


def _without_seasons(problem: Problem, hats: Tensor) -> Problem:
    x = problem.x.double().nan_to_num()
    x = x - x.mean(0)
    left = x - hats @ _ridge(hats, x, problem.weight.double())
    has_few = torch.tensor([len(own.unique()) <= _FEW_VALUES for own in x[:: len(x) // 1000 + 1].T])
    is_seasonal = 1 - left.var(0) / x.var(0) > torch.where(has_few, _SEASONAL_IF_FEW, _SEASONAL)
    return replace(problem, x=problem.x.masked_fill(is_seasonal, 0))


def _quick_means(problem: Problem, some: Tensor, y: Tensor) -> Tensor:
    """From trees that are trained on `some` rows."""
    x = problem.x[some].nan_to_num()
    if len(x) < _MIN_TREE_ROWS or (x == x[0]).all() or (y[some].std(0) < 1e-6).any():
        return y.mean(0).expand_as(y)
    own = replace(problem.of_rows(some), y=y[some].reshape(-1, *problem.y.shape[1:]))
    return boosting.forest_on_all(own, _PLAN)(Rows(problem.x.double()))


def _ridge(design: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    weighted = design.T * weight
    penalty = torch.eye(design.shape[1]) * (1e-2 + 1e-4 * len(y) / design.shape[1])
    return torch.linalg.solve(weighted @ design + penalty, weighted @ y)
