"""Dated rows: how a model has fared as time went by, and whether to update or refit it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from dubio import plots
from dubio._base.arrays import Floats, Positions
from dubio._base.checks import readable
from dubio.evaluation.scores import Assessment
from dubio.evaluation.verdicts import MIN_ROWS, Verdict
from dubio.predictive import ClassPredictive, RegressionPredictive

_STRETCHES = 30
_WORTHWHILE = 0.93  # Of the score without updates.
_SHORTFALL, _STANDARD_ERRORS = 0.03, 2.0
_WORN_OUT = 1.5  # Times the score of the backtests.


@dataclass(frozen=True, eq=False)
class History:
    """Each row's time, as a date or a number, and two proper scores to compare the model's with.

    `backtest_score` is from training, scaled up for any larger spread of the forecasts.
    `updated_scores` are what updates along the way would give,
    for each of the `stretches`.
    """

    times: NDArray[np.generic]
    backtest_score: float
    updated_scores: list[float]


def stretches(times: NDArray[np.generic]) -> list[Positions]:
    """Rows in order of time, in parts of about equal size. Rows of one time stay together."""
    earlier = np.searchsorted(np.sort(times), times)
    parts = earlier * _STRETCHES // len(times)
    return [np.flatnonzero(parts == own) for own in np.unique(parts)]


def independent_share(assessment: Assessment, times: NDArray[np.generic]) -> float:
    """What a row is worth as evidence of coverage, since misses come in runs."""
    covered, parts = assessment.covered, stretches(times)
    if len(parts) < 5 or not covered.var():
        return 1.0
    between = sum(len(rows) * (covered[rows].mean() - covered.mean()) ** 2 for rows in parts)
    return float(min(covered.var() * (len(parts) - 1) / max(between, 1e-12), 1))


def upkeep(assessment: Assessment, history: History) -> Verdict:
    question = "Is it time to update or refit?"
    if len(history.times) < MIN_ROWS:
        return Verdict(question, "note", "Too few rows to tell.")
    name, score = assessment.proper_score
    parts = stretches(history.times)
    sizes, n_latest = [len(rows) for rows in parts], max(len(parts) // 4, 1)
    latest = np.concatenate(parts[-n_latest:])
    updated = float(np.average(history.updated_scores, weights=sizes))
    lately = np.average(history.updated_scores[-n_latest:], weights=sizes[-n_latest:])
    covered, level = assessment.covered[latest].mean(), assessment.level
    n_rows = len(latest) * independent_share(assessment, history.times)
    allowed = max(_SHORTFALL, _STANDARD_ERRORS * (level * (1 - level) / n_rows) ** 0.5)
    details = [
        f"The {name} is {readable(score)}. Updates along the way would have made it "
        f"{readable(updated)}, and training's backtests suggest "
        f"{readable(history.backtest_score)}.",
        f"The latest {len(latest):,} rows are covered {covered:.0%} of the time.",
    ]
    if isinstance(assessment.predictive, RegressionPredictive):
        means, outcomes = _forecasts(assessment)
        bias = float((means - outcomes)[latest].mean())
        way = "high" if bias > 0 else "low"
        details.append(f"On them, forecasts are {readable(abs(bias))} too {way} on average.")
    if min(score, updated, lately) > _WORN_OUT * history.backtest_score:
        answer = "Refit. Even with updates, the errors are well above those of training."
    elif covered < level - allowed:
        answer = "Update. The latest rows are covered too seldom."
    elif updated < _WORTHWHILE * score:
        return Verdict(
            question,
            "note",
            "Update. The latest rows are covered, but the forecasts would improve.",
            tuple(details),
        )
    else:
        return Verdict(
            question, "pass", "No. It does about as well as updates would.", tuple(details)
        )
    return Verdict(question, "fail", answer, tuple(details))


def drawings(assessment: Assessment, times: NDArray[np.generic]) -> dict[str, Callable[..., Axes]]:
    """By their captions. They show the first target, or the last class."""
    means, outcomes = _forecasts(assessment)
    intervals, subject = None, "Outcomes and forecasts"
    if isinstance(assessment.predictive, ClassPredictive):
        assert assessment.predictive.classes is not None
        subject = f"The share of the class {assessment.predictive.classes[-1]} and its forecast"
    else:
        intervals = assessment.regions.reshape(len(means), -1, 2)[:, 0]
    return {
        f"{subject}. Rows that are close in time are averaged.": partial(
            plots.forecast, times, means, intervals, outcomes
        ),
        "Coverage should stay near the line as time goes by.": partial(
            plots.over_time, times, assessment.covered, "coverage", assessment.level
        ),
        "Bias that stays on one side of zero is what an update corrects.": partial(
            plots.over_time, times, means - outcomes, "forecast less outcome", 0
        ),
    }


def _forecasts(assessment: Assessment) -> tuple[Floats, Floats]:
    """And the outcomes."""
    place = -1 if isinstance(assessment.predictive, ClassPredictive) else 0
    return assessment.means[:, place].numpy(), assessment.outcomes[:, place].numpy()
