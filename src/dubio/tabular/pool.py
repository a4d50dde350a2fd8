"""The one rule that weighs members: the proper score of their mixture on held-out rows.

Numbers are scored by CRPS in the target's units, and classes by log loss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.evaluation.scores import moments
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.joining import pooled
from dubio.storage import storable
from dubio.tabular.members.base import Candidate, Member
from dubio.tabular.problem import MemberScore, Problem, Rows, Trained

# From rows of weights, `[choices, members]`, to their scores and the scores' gradients.
Score = Callable[[Tensor], tuple[Tensor, Tensor]]

# More rows and quantiles weigh more exactly, and take longer.
_MAX_ROWS, _MAX_CLASS_ROWS, _QUANTILES = 3000, 40_000, 16
# Every member is predicted with, so each must improve the score by this share, and weigh
# this much.
_MIN_GAIN, _MIN_WEIGHT = 5e-4, 0.03
# As many rows as this vouch for equal weights, which few real rows can only move a little.
_PRIOR_ROWS = 1.0
_MIN_ESSENTIAL_WEIGHT = 0.1
_STEPS = 150
_CHECKED_ROWS, _MAX_ROUNDING = 200, 3e-6
_CHECKED_PROBITS = torch.tensor([-1.0, 1.0], dtype=torch.float64)


@storable("core.pool")
@dataclass(frozen=True, eq=False)
class Pool:
    """`is_single` says that its networks and trees run in single precision, which is quicker."""

    members: list[Member]
    weights: list[float]
    is_single: bool = False

    def in_single_if_harmless(self, rows: Rows) -> Self:
        """Rounding depends on a row's batch, so it must stay far below the spread of these rows."""
        single = replace(self, is_single=True)
        exact, rounded = self.predict(rows), single.predict(rows)
        if isinstance(exact, RegressionPredictive) and isinstance(rounded, RegressionPredictive):
            ends = [own.latent_quantiles(_CHECKED_PROBITS) for own in (exact, rounded)]
            errors = (ends[0] - ends[1]) / ends[0].diff(dim=0)
        else:
            errors = moments(exact.as_tensors())[0] - moments(rounded.as_tensors())[0]
        return single if errors.abs().max() < _MAX_ROUNDING else self

    def predict(self, rows: Rows) -> Predictive:
        rows = replace(rows, x=rows.x.float()) if self.is_single else rows
        return pooled([member.predict(rows) for member in self.members], self.weights)


def trained(
    problem: Problem, rows: Tensor, candidates: list[Candidate], essential: Sequence[Candidate] = ()
) -> Trained:
    """The pool of those `candidates` that earn their cost, and the best of the `essential` ones."""
    score, unit = _score(problem, rows, [candidate.held_out for candidate in candidates])
    alone = score(torch.eye(len(candidates), dtype=torch.float64))[0]
    ranked = [candidates[i] for i in alone.argsort().tolist()]
    staying = next((candidates.index(own) for own in ranked if own in essential), None)
    weights = _weights(score, len(candidates), len(rows), staying).tolist()
    kept = [own for own, weight in zip(candidates, weights, strict=True) if weight]
    shares = [weight for weight in weights if weight]
    noise_shares = (own.noise_share for own in ranked if own in kept)
    checked = problem.rows(rows[:: math.ceil(len(rows) / _CHECKED_ROWS)])
    pool = Pool([own.member for own in kept], shares)
    return Trained(
        pool if not essential else pool.in_single_if_harmless(checked),
        rows,
        pooled([own.held_out for own in kept], shares),
        noise_share=next((share for share in noise_shares if share is not None), None),
        members=list(
            map(MemberScore, (c.name for c in candidates), weights, (alone * unit).tolist())
        ),
        holds_rows=any(own.holds_rows for own in kept),
    )


def _weights(score: Score, n_members: int, n_rows: int, staying: int | None) -> Tensor:
    """Members leave one at a time, for as long as the score hardly misses them."""
    present = torch.ones(n_members, dtype=torch.bool)
    weights = present.double()
    while present.sum() > 1:
        leaving = [i for i in present.nonzero()[:, 0].tolist() if i != staying]
        choices = present.repeat(1 + len(leaving), 1)
        choices[range(1, len(choices)), leaving] = False
        found = _best_weights(score, choices, _PRIOR_ROWS / n_rows)
        scores = score(found)[0]
        best = 1 + int(scores[1:].argmin())
        is_missed = scores[best] > scores[0] * (1 + _MIN_GAIN)
        is_missed &= found[0, leaving[best - 1]] >= _MIN_WEIGHT
        weights = found[0 if is_missed else best]
        if is_missed:
            break
        present = choices[best]
    if staying is not None and weights[staying] < _MIN_ESSENTIAL_WEIGHT:
        weights *= (1 - _MIN_ESSENTIAL_WEIGHT) / (1 - weights[staying])
        weights[staying] = _MIN_ESSENTIAL_WEIGHT
    return weights


def _best_weights(score: Score, present: Tensor, prior: float) -> Tensor:
    """For each choice of members at once, by Adam's steps on the weights' logs."""
    logs = torch.zeros(present.shape, dtype=torch.float64).masked_fill(~present, -math.inf)
    size = torch.zeros_like(logs[:, :1])
    for step in range(_STEPS):
        weights = logs.softmax(1)
        value, slope = score(weights)
        slope = slope / value[:, None].clamp(min=1e-300)
        slope = weights * (slope - (weights * slope).sum(1, keepdim=True))
        slope -= prior * (present.double() - weights * present.sum(1, keepdim=True))
        size = 0.8 * size + 0.2 * slope.square().sum(1, keepdim=True)
        logs -= 0.5 * (1 - step / _STEPS) * slope / (size.sqrt() + 1e-12)
    return logs.softmax(1)


def _score(problem: Problem, rows: Tensor, held_out: list[Predictive]) -> tuple[Score, float]:
    """The score, and what to multiply it by to show it in the targets' units."""
    max_rows = _MAX_CLASS_ROWS if problem.head.classifies else _MAX_ROWS
    some = slice(None, None, math.ceil(len(rows) / max_rows))
    y, weight = problem.y[rows[some]], problem.weight[rows[some]].double()
    weight = weight / weight.sum()
    if problem.head.classifies:
        classes = [own[some].as_tensors() for own in held_out if isinstance(own, ClassPredictive)]
        chances = torch.stack([own.probs.gather(1, y[:, None])[:, 0] for own in classes])
        return _log_loss(chances.clamp(min=1e-12), weight), 1.0
    # Even quantiles stand in for draws.
    probits = torch.special.ndtri((torch.arange(_QUANTILES).double() + 0.5) / _QUANTILES)
    numbers = [own[some] for own in held_out if isinstance(own, RegressionPredictive)]
    draws = torch.stack([problem.target_map(own.latent_quantiles(probits)) for own in numbers])
    outcomes = problem.target_map(y).reshape(len(y), -1)
    # Several targets count equally, whatever their units.
    spreads = outcomes.std(0, correction=0).clamp(min=1e-300)
    errors = (draws.reshape(*draws.shape[:3], -1) - outcomes) / spreads
    return _crps(errors.float(), weight.float()), float(spreads.mean())


def _log_loss(chances: Tensor, row_weights: Tensor) -> Score:
    """From each member's probability of each row's own class."""

    def score(weights: Tensor) -> tuple[Tensor, Tensor]:
        mixed = weights @ chances
        return -mixed.log() @ row_weights, -(row_weights / mixed) @ chances.T

    return score


def _crps(errors: Tensor, row_weights: Tensor) -> Score:
    """E|X - y| - E|X - X'| / 2, from `[members, draws, N, D]`. It is quadratic in the weights."""

    def mean_size(values: Tensor) -> Tensor:
        return values.abs().mean((-3, -1)) @ row_weights

    misses = mean_size(errors).double()
    distances = torch.stack([sum(mean_size(errors - draw) for draw in own) for own in errors])  # type: ignore[misc]
    distances = distances.double() / errors.shape[1]

    def score(weights: Tensor) -> tuple[Tensor, Tensor]:
        apart = weights @ distances
        return weights @ misses - (apart * weights).sum(-1) / 2, misses - apart

    return score
