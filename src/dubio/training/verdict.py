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
_MAX_ROWS, _DRAWS = 512, 16  # More would detect smaller failures, at the cost of predicting them.
_USUAL_SIZES = (0.02, 30)  # Values outside these are far from what layers are initialised for.


def warn_if_worse_than_constant(model: Model, sample: Batch) -> None:
    x, y, weight = sample.take(slice(_MAX_ROWS))
    losses = _losses(model.predictive(model.opinions(_DRAWS)(x)), y)
    if losses is None:
        return
    own, constant = (in_float64(part).reshape(len(y), -1).mean(1) for part in losses)
    if weight is not None:
        weight = in_float64(weight).reshape(len(y), -1).mean(1)
        own, constant = own * weight, constant * weight
    margin = _STANDARD_ERRORS * (own - constant).std(correction=0) / len(y) ** 0.5
    if (own - constant).mean() > margin.maximum(_WORSE_BY * constant.mean()) and constant.any():
        warnings.warn(
            "the fit is worse than a constant: its error on the training rows is "
            f"{own.mean() / constant.mean():.3g} times as large, so do not use its predictions. "
            + _likely_cause(x, model.likelihood.mean_targets(y)),
            stacklevel=4,
        )


def _losses(predictive: Predictive, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each row's error under the model, and under the best constant."""
    if isinstance(predictive, ClassPredictive):
        positions = predictive.positions(y)
        probs = predictive.probs
        observed = positions[..., None] == torch.arange(probs.shape[-1], device=probs.device)
        observed = observed.to(probs)
        return (probs - observed).square(), (observed.mean(0) - observed).square()
    if isinstance(predictive, RegressionPredictive):
        y = predictive.outcomes(y)
        # A likelihood may aim at the mean or at the median, so the kinder measure counts.
        errors = predictive.mean - y
        squared = errors.square(), (y.mean(0) - y).square()
        absolute = errors.abs(), (y.median(0).values - y).abs()
        return min(squared, absolute, key=lambda pair: float(pair[0].mean() / pair[1].mean()))
    return None


def _likely_cause(x: batches.Inputs, targets: Tensor | None) -> str:
    low, high = _USUAL_SIZES
    for name, values in (("y", targets), ("x", batches.first(x))):
        if values is None or not (values.is_floating_point() or name == "y"):
            continue
        size = float(in_float64(values).square().mean(0).max().sqrt())
        if not low <= size <= high:
            return (
                f"The likely cause is the units of {name}, whose values are of size {size:.3g}: "
                "subtract each column's mean, and divide by its standard deviation"
            )
    return "The likely cause is the learning rate: try a smaller or larger lr, or more steps"
