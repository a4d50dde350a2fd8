"""Calibrating a `Model` on rows that training never saw."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor
from dubio._base.grid import Grid
from dubio._base.randomness import private_randomness
from dubio._base.sampling import Sample
from dubio.calibration import rescaling
from dubio.calibration.conformal import Conformal
from dubio.calibration.risk_control import RiskControl, has_many_outcomes
from dubio.likelihoods import Categorical
from dubio.model.opinions import BATCH_ROWS, Output, gather, mean_of, rows_of
from dubio.predictive import ClassPredictive, Predictive
from dubio.predictive.latent import Latent

if TYPE_CHECKING:
    from dubio.model.model import Model

Scored = Iterator[tuple[Output, Tensor]]

# The positions that set a temperature. Wrong pixels are rare, so it takes many more than rows.
_MAX_POSITIONS, _MAX_VALUES, _MIN_POSITIONS = 200_000, 1 << 22, 500


def calibration(
    model: "Model", x: batches.Inputs, y: TensorLike | None, temperature: bool
) -> Conformal | RiskControl:
    """With `temperature`, the model's own is fitted too."""
    scored = _scored(model, x, y)
    first = next(scored)
    predictive = model.likelihood.predictive(mean_of(first[0])[:, :1])
    if temperature and not isinstance(predictive, ClassPredictive):
        raise ValueError("temperature scaling is for classes")
    calibrate = _of_many_outcomes if has_many_outcomes(predictive) else _of_rows
    return calibrate(model, chain([first], scored), temperature)


def for_risk_control(model: "Model", output: Output) -> Predictive:
    """Classes are scored without a temperature, so every row can serve for both in one pass."""
    raw = model.likelihood.predictive(mean_of(output)[:, :0])
    if not isinstance(raw, ClassPredictive):
        return model.predictive(output)
    model.check_output(output)
    return model.likelihood.predictive(mean_of(output))


def _scored(model: "Model", x: batches.Inputs, y: TensorLike | None) -> Scored:
    pairs: Iterable[tuple[Iterable[batches.Inputs], Tensor]]
    if y is not None:
        pairs = [(batches.chunks(x, BATCH_ROWS, model.network), as_tensor(y))]
    elif isinstance(x, Iterable):
        pairs = (([inputs], targets) for inputs, targets in batches.pairs(x))
    else:
        raise TypeError("pass both x and y, or a DataLoader of (x, y) batches")
    opinions = model.opinions()
    for inputs, targets in pairs:
        done = 0
        for output in model.stream(inputs, opinions):
            n_rows = mean_of(output).shape[1]
            if done + n_rows <= len(targets):
                yield output, targets[done : done + n_rows]
            done += n_rows
        if done != len(targets):
            raise ValueError(f"y has shape {list(targets.shape)}, but x has {done} rows")


def _of_rows(model: "Model", scored: Scored, temperature: bool) -> Conformal:
    outputs, targets = zip(*scored, strict=True)
    output, y = gather(outputs), torch.cat(targets)
    counted = model.likelihood.counted(Grid((len(y),)), y)[1]
    if not counted.all():
        output, y = rows_of(output, counted), y[counted]
    if temperature and len(y):
        with private_randomness(0):
            first, rest = torch.randperm(len(y)).tensor_split(2)
        _fit_temperature(model, rows_of(output, first), y[first])
        output, y = rows_of(output, rest), y[rest]
    return Conformal.fit(model.predictive(output), y)


def _of_many_outcomes(model: "Model", scored: Scored, temperature: bool) -> RiskControl:
    control = RiskControl.empty()
    sample: Sample[Output] = Sample(_MAX_POSITIONS, rows_of)
    for output, y in scored:
        is_map = model.likelihood.grid(mean_of(output)).is_map
        control = control.with_rows(for_risk_control(model, output), y)
        if temperature:
            positions, outcomes = _counted_positions(model, output, y)
            width = mean_of(positions)[:, :1].numel()
            sample.max_rows = min(max(_MAX_VALUES // max(width, 1), _MIN_POSITIONS), _MAX_POSITIONS)
            sample.add(positions, outcomes)
    if not len(control.scores):
        raise ValueError("calibration needs at least one outcome; got none that counts")
    if temperature:
        outputs, targets = zip(*sample.parts, strict=True)
        _fit_temperature(model, gather(outputs), torch.cat(targets), of_maps=is_map)
    return control


def _counted_positions(model: "Model", output: Output, y: Tensor) -> tuple[Output, Tensor]:
    grid = model.likelihood.grid(mean_of(output))
    outcomes, counted = model.likelihood.counted(grid, y)
    if isinstance(output, Latent):
        output = replace(output, grid=None)
    elif grid.is_map:
        output = grid.flattened(output)
    return (output, outcomes) if counted.all() else (rows_of(output, counted), outcomes[counted])


def _fit_temperature(model: "Model", output: Output, y: Tensor, *, of_maps: bool = False) -> None:
    likelihood = model.likelihood
    if isinstance(likelihood, Categorical) and likelihood.absorbed_variance is not None:
        assert isinstance(output, Latent)
        plain = likelihood.predictive(output.mean)
        positions = plain.positions(y)
        predictive = likelihood.moderate(output, positions, of_maps=of_maps)
        model.temperature = 1.0
    else:
        found = model.predictive(output)
        assert isinstance(found, ClassPredictive)
        predictive, positions = found, found.positions(y)
    logits, positions = predictive.logits.flatten(1, -2), positions.flatten()
    known = positions >= 0
    model.temperature *= rescaling.fit_temperature(
        ClassPredictive(logits[:, known]),
        positions[known],
        torch.ones(int(known.sum())),
        max_rows=max(_MAX_VALUES // logits[:, :1].numel(), _MIN_POSITIONS),
    )
