"""Telling the user when a fit has ended worse than ignoring the inputs."""

import warnings

import torch
from torch import Tensor

from dubio._base import batches
from dubio._base.linalg import in_float64
from dubio.model import Model
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.training.data import Batch

# A model of pure noise is about as good as a constant, so a fit must be clearly worse.
_WORSE_BY, _STANDARD_ERRORS = 0.1, 2
_TIED_WITHIN = 0.01  # A tie is reported only when the units explain it.
_MAX_ROWS, _DRAWS = 512, 16  # More would detect smaller failures, at the cost of predicting them.
_MAX_POSITIONS = 1 << 16
_USUAL_SIZES = (0.02, 30)  # Values outside these are far from what layers are initialised for.


def warn_if_worse_than_constant(model: Model, sample: Batch) -> None:
    x, y, weight = sample.take(slice(_MAX_ROWS)) if len(sample.y) > _MAX_ROWS else sample
    n_rows = max(_MAX_POSITIONS // y[0].numel(), 2)
    if len(y) > n_rows:
        x, y, weight = sample.take(slice(n_rows))
    losses = _losses(model.predictive(model.opinions(_DRAWS)(x)), y)
    if losses is None:
        return
    own, constant = (in_float64(part).reshape(len(y), -1).nan_to_num().mean(1) for part in losses)
    if weight is not None:
        weight = in_float64(weight).reshape(len(y), -1).mean(1)
        own, constant = own * weight, constant * weight
    margin = _STANDARD_ERRORS * (own - constant).std(correction=0) / len(y) ** 0.5
    if not constant.any():
        return
    ratio = _ratio((own, constant))
    units = _unusual_units(x, model.likelihood.mean_targets(y))
    if (own - constant).mean() > margin and ratio > 1 + _WORSE_BY:
        finding = f"worse than a constant, with {ratio:.3g} times its error on the training rows"
    elif units is not None and ratio > 1 - _TIED_WITHIN:
        finding = "no better than a constant"
    else:
        return
    cause = units or "the learning rate: try a smaller or larger lr, or more steps"
    warnings.warn(f"the fit is {finding}. The likely cause is {cause}", stacklevel=4)


def _losses(predictive: Predictive, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each row's error under the model, and under the best constant. It is NaN if ignored."""
    if isinstance(predictive, ClassPredictive):
        probs = predictive.logits.softmax(-1).mean(0)
        if y.shape == probs.shape:
            observed = y.to(probs)
        else:
            positions = predictive.positions(y).to(probs.device)[..., None]
            observed = (positions == torch.arange(probs.shape[-1]).to(positions)).to(probs)
            observed = observed.where(positions >= 0, torch.nan)
        axes = [0, *range(1, probs.ndim - 1)] if type(predictive) is ClassPredictive else [0]
        return (probs - observed).square(), (observed.nanmean(axes, True) - observed).square()
    if isinstance(predictive, RegressionPredictive):
        y = predictive.outcomes(y)
        squared = (
            (predictive.mean - y).square(),
            (y.nanmean([0, *predictive.map_axes], True) - y).square(),
        )
        if _ratio(squared) < 1 - _TIED_WITHIN or predictive.is_map:
            return squared
        # A likelihood with heavy tails aims at the median, so the kinder measure counts.
        absolute = (predictive.quantile(0.5) - y).abs(), (y.median(0).values - y).abs()
        return squared if _ratio(squared) < _ratio(absolute) else absolute
    return None


def _ratio(losses: tuple[Tensor, Tensor]) -> float:
    own, constant = losses
    return float(own.nanmean() / constant.nanmean())


def _unusual_units(x: batches.Inputs, targets: Tensor | None) -> str | None:
    low, high = _USUAL_SIZES
    found = []
    for name, values in (("x", batches.first(x)), ("y", targets)):
        if values is None or not (values.is_floating_point() or name == "y"):
            continue
        size = float(in_float64(values).square().nan_to_num().mean(0).max().sqrt())
        if not low <= size <= high:
            found.append(f"{name} (of size {size:.3g})")
    advice = "subtract each column's mean, and divide by its standard deviation"
    return f"the units of {' and '.join(found)}: {advice}" if found else None
