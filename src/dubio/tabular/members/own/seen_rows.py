"""Telling that a frozen model was trained on the rows that are meant to test it.

Its errors there are too small, so its intervals would be far too narrow. A model that had far more
rows is entitled to small errors, so they count only beside a sign of training. A model that fits
its rows loosely may show none.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dubio.tabular.members import boosting
from dubio.tabular.members.points import as_classes, held_out_answers, varies_in_every_fold
from dubio.tabular.problem import Problem

_MIN_ROWS, _MAX_ROWS = 60, 50_000
_BINS, _MAX_REGIONS, _ROWS_PER_REGION = 6, 150, 6
_CERTAIN, _UNLIKELY = 1e-7, 3e-3  # Chances of a sign on fresh rows.
_LEANING_ERRORS = 4.0  # Standard errors.
_EXACT_SHARE = 0.8  # Of the rows.
_TOO_GOOD = 0.7  # Of the squared error of trees that are held out from the same rows.


def check_unseen(problem: Problem, answers: Tensor, kind: str) -> None:
    if len(problem) < _MIN_ROWS:
        return
    outcome, answer = _outcomes_and_answers(problem, problem.y, answers)
    some = slice(None, None, len(problem) // _MAX_ROWS + 1)
    errors, regions = (outcome - answer)[some], _regions(problem.x[some])
    chance = _chance_of_balance(errors, regions)
    # An overall mean error of zero is what least squares leaves behind.
    is_balanced = chance < _UNLIKELY or errors.sum().abs() < _UNLIKELY * errors.norm()
    is_exact = (errors.abs() < 0.02 * outcome.std()).double().mean() > _EXACT_SHARE
    has_sign = is_balanced or is_exact or _leaning(errors, answer[some], regions) > _LEANING_ERRORS
    if chance < _CERTAIN or (has_sign and _is_too_good(problem, outcome - answer)):
        raise ValueError(
            f"the frozen {kind} seems to have been trained on these rows, where its errors are too "
            "small; give rows that it has not seen, or pass it without FrozenEstimator"
        )


def _outcomes_and_answers(problem: Problem, y: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Of the first target in its own units, or of whether a row has the commonest class."""
    if problem.head.classifies:
        label = problem.y.bincount().argmax()
        return (y == label).double(), as_classes(answers[None]).probs[:, label]
    both = problem.target_map.unrounded(torch.stack([y, answers.view_as(y)]))
    outcome, answer = both.reshape(2, len(y), -1)[..., 0]
    return outcome, answer


def _chance_of_balance(errors: Tensor, regions: Tensor) -> float:
    """Training makes errors cancel within each region. With random signs, that is chi-squared."""
    from scipy.stats import chi2

    basis = _basis(regions * errors[:, None])
    is_judged = basis.shape[1] > 0
    return float(chi2.cdf(float(basis.sum(0).square().sum()), basis.shape[1])) if is_judged else 1.0


def _leaning(errors: Tensor, answer: Tensor, regions: Tensor) -> float:
    """A model leans toward noise that it has seen, in detail that the regions do not foretell."""
    basis = _basis(regions)
    broad = basis @ (basis.T @ answer)
    detail, broad = answer - broad, broad - broad.mean()
    # A model that is merely too cautious errs as much in step with its broad answers.
    slope, broad_slope = (own @ errors / own.square().sum() for own in (detail, broad))
    slope_std = (detail * (errors - slope * detail)).norm() / detail.square().sum()
    return float((slope - broad_slope.clamp(min=0)) / slope_std)


def _is_too_good(problem: Problem, errors: Tensor) -> bool:
    planned = boosting.plan(problem)
    if planned is None or not varies_in_every_fold(problem):
        return False
    rows = problem.folds.rows
    own = held_out_answers(problem, boosting.boosted_folds(problem, planned)[0])
    outcome, answer = _outcomes_and_answers(problem, problem.y[rows], own)
    return bool(errors[rows].square().mean() < _TOO_GOOD * (outcome - answer).square().mean())


def _regions(x: Tensor) -> Tensor:
    """A constant, each column, and its bins, as far as the rows allow."""
    x = x[:, :_MAX_REGIONS].double().nan_to_num()
    edges = x[:: len(x) // 5000 + 1].quantile(torch.arange(1, _BINS).double() / _BINS, dim=0)
    above = (x[:, None] > edges).flatten(1).double()
    distinct = above[:, above.mean(0) > 0].unique(dim=1)
    regions = functional.pad(
        torch.cat([distinct[:, torch.randperm(distinct.shape[1])], x], 1), (1, 0), value=1
    )
    return regions[:, : min(_MAX_REGIONS, len(x) // _ROWS_PER_REGION)]


def _basis(columns: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(columns.T @ columns)
    kept = values > 1e-9 * values[-1]
    return columns @ (vectors[:, kept] / values[kept].sqrt())
