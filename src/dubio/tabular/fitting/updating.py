"""Learning from outcomes as they arrive, without training again."""

import operator
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from dubio._base.chunks import chunk_slices
from dubio.calibration.conformal import Conformal
from dubio.calibration.online import banks
from dubio.calibration.online.drift import corrected
from dubio.calibration.online.errors import Errors, latent_outcomes
from dubio.calibration.online.misses import Misses, tracking
from dubio.calibration.online.seen import SeenRows
from dubio.calibration.overlap import labelled_hashes, row_hashes
from dubio.evaluation.scores import Outcomes
from dubio.predictive import ClassPredictive, RegressionPredictive
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs

_CHUNK_ROWS = 4096


def new_rows(fitted: Fitted[Targets], inputs: Inputs, outcomes: Tensor) -> tuple[Tensor, SeenRows]:
    """Which rows the model has not yet learned from, and its memory with them."""
    is_later, sketch = fitted.is_later(inputs), fitted.sketch
    hashes = sketched = labelled_hashes(inputs.cells, outcomes)
    steps = torch.full([len(inputs)], -torch.inf, dtype=torch.float64)
    if fitted.timeline is not None and inputs.stamps is not None:
        # Single precision would not tell one minute from the next.
        hashes = sketched + row_hashes(inputs.stamps.nan_to_num().contiguous().view(torch.int16))
        if is_later.any():
            steps = fitted.timeline.steps(inputs.stamps).where(is_later, steps)
    is_usable = torch.ones_like(is_later)
    if sketch is not None and not is_later.all():
        if fitted.forecast is None:
            sketch.check_fresh(sketched, "update it with", often=True)
        elif sketch.training_share(sketched[~is_later.numpy()]):
            is_usable = is_later  # A table that has grown still begins with the training rows.
    may_repeat = sketch is not None and sketch.repeats_by_chance and not is_later.any()
    seen = fitted.seen or SeenRows.none()
    is_new = seen.are_new(hashes, steps, may_repeat=may_repeat) & is_usable
    return is_new, seen.with_rows(hashes, steps, is_new)


def updated(fitted: Fitted[Targets], inputs: Inputs, y: Outcomes) -> Fitted[Targets]:
    result = fitted
    for model, rows, own in fitted.by_model(inputs):
        if model is fitted:
            result = _updated(fitted, fitted.among_training(own), y[rows.numpy()])
        else:
            assert fitted.forecast is not None
            _check_dates(fitted, model, own)
            forecast = replace(fitted.forecast, model=_updated(model, own, y[rows.numpy()]))
            result = replace(result, forecast=forecast)
    return result


def _check_dates(fitted: Fitted[Targets], model: Fitted[Targets], inputs: Inputs) -> None:
    assert fitted.timeline is not None
    assert model.drift is not None
    assert inputs.steps is not None
    fitted.timeline.check_no_leap(torch.cat([model.drift.levels[0].times, inputs.steps]))


def _updated(model: Fitted[Targets], inputs: Inputs, y: Outcomes) -> Fitted[Targets]:
    """Every row is judged by the model as it stood before any of them, as its prediction was."""
    head = model.targets.head
    conformal = tracking(model.conformal, head.size if head.classifies else None)
    assert conformal.tracked is not None
    chunks = chunk_slices(inputs.cells, _CHUNK_ROWS)
    judged = [_judged(model, conformal, inputs[rows], y[rows]) for rows in chunks]
    errors = Errors.joined([own for own, _ in judged])
    misses = reduce(operator.add, (own for _, own in judged))
    n_updated, lead = model.n_updated + len(errors), model.lead
    if inputs.steps is None:
        # With no clock, each row is a step, and the next batch is taken to be as long as this.
        arrivals = torch.arange(model.n_updated, n_updated).double() + 1
        errors = replace(errors, answers=replace(errors.answers, times=arrivals))
        lead = (len(errors) + 1) / 2
    has_series = model.timeline is not None and bool(model.timeline.series)
    drift = model.drift or banks.for_any_errors(errors, has_series=has_series)
    return replace(
        model,
        drift=drift.learned(errors[errors.answers.times.argsort(stable=True)]),
        conformal=replace(
            conformal, tracked=conformal.tracked.learned(misses.missed, misses.counts)
        ),
        n_updated=n_updated,
        lead=lead,
    )


def _judged(
    model: Fitted[Targets], conformal: Conformal, inputs: Inputs, y: Outcomes
) -> tuple[Errors, Misses]:
    issued = model.unmoved(inputs)
    answers = model.answers(issued, inputs)
    if model.drift is not None:
        issued = corrected(issued, model.drift.belief(answers))
    misses = Misses.of(conformal, issued, y)
    if isinstance(issued, ClassPredictive):
        return Errors.of_classes(answers, issued.positions(y)), misses
    assert isinstance(issued, RegressionPredictive)
    spans = torch.stack(issued.target_map.preimage(issued.outcomes(y)), -1)
    return Errors.of_numbers(answers, latent_outcomes(issued, spans, model.n_updated)), misses
