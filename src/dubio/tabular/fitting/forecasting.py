"""Fitting the model of rows that are later than training.

It is a second model, which is not told the time and is scored on whole stretches of it. A `Drift`
follows its errors through the training dates, and carries their level on.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dubio._base.privacy import MIN_ROWS
from dubio.calibration.conformal import Conformal
from dubio.calibration.online.drift import Drift, corrected
from dubio.calibration.online.errors import Answers, Errors, latent_outcomes
from dubio.evaluation.scores import held_out_scores
from dubio.predictive import Predictive, RegressionPredictive
from dubio.tabular.fitting.fitted import Fitted, Forecast, Targets
from dubio.tabular.fitting.learning import Learner, learn
from dubio.tabular.fitting.training_set import TrainingSet
from dubio.tabular.folds import Folds
from dubio.tabular.members.own.given import take
from dubio.tabular.problem import Problem, Rows
from dubio.tabular.time import backtests
from dubio.tabular.time.calendar import YEAR
from dubio.tabular.time.detrending import slow_level, steadying_weights
from dubio.tabular.time.inputs import ForecastInputs, periods
from dubio.tabular.time.timeline import Timeline
from dubio.tabular.totals.record import SharedErrors

_MAX_ROWS = 60_000  # Half are the latest, and half are spread over the rest.


def fit_forecast(
    learner: Learner, data: TrainingSet[Targets], first: Problem, timeline: Timeline
) -> Forecast[Targets]:
    """`data` has the targets as they were calibrated, and `first` is its problem for usual rows."""
    stamps = timeline.stamps(data.table, data.cells)
    rows = _history(timeline, timeline.times(stamps))
    stamps, cells = stamps[rows], data.cells[rows]
    times = timeline.times(stamps)
    inputs, encoder = ForecastInputs.fit(data.encoder, cells, timeline, times)
    data = data.of_rows(rows, encoder, inputs.of(cells, times))
    # The user's model reads the time, so only later rows can show how it forecasts.
    reads_time = learner.asking is not None and not learner.asking.frozen
    folds = Folds.in_time(times) if reads_time else Folds.in_stretches(times)
    problem = replace(
        data.problem(folds, first.device),
        deadline=first.deadline,
        keep_rows=first.keep_rows,
        forecasts=True,
    )
    spans, level = problem.spans, torch.zeros(())
    has_seasons = "sine of the season" in inputs.features
    if spans is None and learner.asking is None:
        problem = replace(
            problem, weight=steadying_weights(problem, times, has_seasons=has_seasons)
        )
    elif spans is not None and learner.asking is None:
        level = slow_level(problem, times, has_seasons=has_seasons)
        problem = replace(problem, y=problem.y - level, spans=spans - level[..., None])
    learned = learn(learner, data, problem)

    order = learned.rows.argsort()
    scored, held_out = learned.rows[order], learned.held_out[order]
    steps, keys = timeline.steps(stamps), timeline.keys(stamps)

    def errors_of(predictive: Predictive, own: Tensor) -> Errors:
        answers = Answers.of(predictive, steps[own], keys[own])
        if not isinstance(predictive, RegressionPredictive):
            return Errors.of_classes(answers, problem.y[own])
        assert problem.spans is not None
        latent = latent_outcomes(predictive, problem.spans[own])
        return Errors.of_numbers(answers, latent + level.expand_as(problem.y)[own])

    errors = errors_of(held_out, scored)
    in_steps = [period / timeline.step for period in periods(timeline, times)]
    start, drift, backtest = backtests.backtested(errors, in_steps, bool(timeline.series))
    if reads_time:
        own = _as_trained(learned.fitted, learned.learner, data, scored)
        drift = _as_unsure_as(errors, backtests.settled(start.learned(errors_of(own, scored))))
    span = float(times[-1] - times[0])
    is_short = "number" not in timeline.parts and span < 2 * YEAR
    drift = backtests.with_untested_doubts(drift, span / timeline.step, is_short=is_short)
    if not problem.keep_rows:
        drift = _without_rare_series(drift, keys)

    observed = data.targets.observed(data.outcomes)
    tested, is_near = scored[backtest.rows], backtest.is_near
    forecasts = corrected(held_out[backtest.rows], backtest.belief)
    near = tested[is_near]
    conformal = Conformal.fit(forecasts[is_near], observed[near.numpy()], data.weight[near])
    conformal = conformal.unlinked()
    scores = held_out_scores(forecasts, conformal, observed, tested, data.weight)
    shared = SharedErrors.of_ignorance(data.layout.coordinates(data.x[scored]), held_out)
    return Forecast(
        inputs,
        replace(learned.fitted, drift=drift, conformal=conformal, held_out=scores, shared=shared),
    )


def _history(timeline: Timeline, times: Tensor) -> Tensor:
    """Rows that have a time, in its order."""
    rows = times.argsort(stable=True)
    rows = rows[timeline.is_within(times[rows])]
    n_earlier = max(len(rows) - _MAX_ROWS // 2, 0)
    earlier = torch.randperm(n_earlier)[: _MAX_ROWS // 2].sort().values
    return torch.cat([rows[earlier], rows[n_earlier:]])


def _as_trained(
    fitted: Fitted[Targets], learner: Learner, data: TrainingSet[Targets], rows: Tensor
) -> Predictive:
    """By the user's final model, which has already taken up some of the level."""
    assert fitted.given is not None
    answers = fitted.given.answers(learner.final, take(data.inputs, rows.numpy()))
    return fitted.believed(Rows(data.x[rows].double(), None, answers))


def _as_unsure_as(errors: Errors, drift: Drift) -> Drift:
    """Until outcomes come, the user's model may be as far off as its copies were on later rows."""
    residuals, noise = errors.around(torch.zeros_like(errors.outcomes))
    excess = (residuals.square() - noise * drift.noise_factors[:, None]).mean(1).clamp(min=0)
    shared = drift.levels[0].less_sure(torch.zeros(1, dtype=torch.long), excess)
    return replace(drift, levels=[shared, *drift.levels[1:]])


def _without_rare_series(drift: Drift, keys: Tensor) -> Drift:
    """The level of a series with few rows would give their outcomes away."""
    distinct, counts = keys.unique(return_counts=True)
    return replace(
        drift, levels=[own.of_series(distinct[counts >= MIN_ROWS]) for own in drift.levels]
    )
