"""Telling the user when a fit has ended worse than ignoring the inputs."""

import warnings

from torch import Tensor
from torch.nn.functional import one_hot

from dubio._base import batches
from dubio._base.linalg import in_float64
from dubio.model import Model
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.training.data import Batch

# A model of pure noise is about as good as a constant, so a fit must be clearly worse.
_WORSE_BY, _STANDARD_ERRORS = 0.1, 2
_TIED_WITHIN = 0.01  # A tie is reported only when the units explain it.
_MAX_ROWS, _DRAWS = 512, 16  # More would detect smaller failures, at the cost of predicting them.
_USUAL_SIZES = (0.02, 30)  # Values outside these are far from what layers are initialised for.


def warn_if_worse_than_constant(model: Model, sample: Batch) -> None:
    x, y, weight = sample.take(slice(_MAX_ROWS)) if len(sample.y) > _MAX_ROWS else sample
    losses = _losses(model.predictive(model.opinions(_DRAWS)(x)), y)
    if losses is None:
        return
    own, constant = (in_float64(part).reshape(len(y), -1).mean(1) for part in losses)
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
    """Each row's error under the model, and under the best constant."""
    if isinstance(predictive, ClassPredictive):
        probs = predictive.logits.softmax(-1).mean(0)
        observed = (
            y if y.shape == probs.shape else one_hot(predictive.positions(y), probs.shape[-1])
        )
        observed = observed.to(probs)
        return (probs - observed).square(), (observed.mean(0) - observed).square()
    if isinstance(predictive, RegressionPredictive):
        y = predictive.outcomes(y)
        squared = (predictive.mean - y).square(), (y.mean(0) - y).square()
        if _ratio(squared) < 1 - _TIED_WITHIN:
            return squared
        # A likelihood with heavy tails aims at the median, so the kinder measure counts.
        absolute = (predictive.quantile(0.5) - y).abs(), (y.median(0).values - y).abs()
        return squared if _ratio(squared) < _ratio(absolute) else absolute
    return None


def _ratio(losses: tuple[Tensor, Tensor]) -> float:
    own, constant = losses
    return float(own.mean() / constant.mean())


def _unusual_units(x: batches.Inputs, targets: Tensor | None) -> str | None:
    low, high = _USUAL_SIZES
    found = []
    for name, values in (("x", batches.first(x)), ("y", targets)):
        if values is None or not (values.is_floating_point() or name == "y"):
            continue
        size = float(in_float64(values).square().mean(0).max().sqrt())
        if not low <= size <= high:
            found.append(f"{name} (of size {size:.3g})")
    advice = "subtract each column's mean, and divide by its standard deviation"
    return f"the units of {' and '.join(found)}: {advice}" if found else None
