"""The distribution of each group's total.

Its variance is the sum of the rows' variances, plus the covariance of every pair of rows. Each
source of shared error gives rows a loading and a key. Rows with one key err together, so their
loadings add before they are squared.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.checks import as_matrix, as_tensor
from dubio._base.chunks import chunk_slices
from dubio.calibration.online.drift import Part, corrected
from dubio.evaluation.scores import moments
from dubio.predictive import ClassPredictive, RegressionPredictive
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.labels import FittedLabels
from dubio.tabular.totals.record import sums_by

_CHUNK_ROWS = 4096
_ROUNDING = 1e-6
_MAX_LEAST_SHARE = 0.1
_NODES, _WEIGHTS = (torch.tensor(own) for own in np.polynomial.hermite_e.hermegauss(7))


@dataclass(frozen=True, eq=False)
class _Rows:
    """`[N, D]`, with two `ends` of each row's own interval in standard deviations from its mean.

    The shares are of the variance: ignorance near the training rows, and that `guessed` for rows
    unlike them. The `drift` has a share for each of its parts. `log_at_bounds` has the log
    probabilities of lying on the lower and on the upper bound.
    """

    mean: Tensor
    std: Tensor
    skew: Tensor
    ends: Tensor
    epistemic_share: Tensor
    guessed_share: Tensor
    drift: Tensor
    log_at_bounds: Tensor


@dataclass(frozen=True, eq=False)
class _Sums:
    """`[groups, D]`. `local` is the covariance of rows that err together, and `broad` the rest."""

    n_rows: Tensor
    mean: Tensor
    shift: Tensor
    variance: Tensor
    extra_variance: Tensor
    local: Tensor
    broad: Tensor
    cubes: Tensor
    fourths: Tensor
    weighted_skew: Tensor
    weighted_ends: Tensor
    log_at_bounds: Tensor

    def __add__(self, other: Self) -> Self:
        return type(self)(*(vars(self)[f.name] + vars(other)[f.name] for f in fields(self)))


def summed(
    fitted: Fitted[Targets], inputs: Inputs, groups: Tensor, units: Tensor | None, level: float
) -> Tensor:
    """`[groups, D, 3]`: each total's mean and interval. `units` are `fit`'s groups, if known."""
    if isinstance(fitted, FittedLabels):
        each = [summed(own, inputs, groups, units, level)[:, 1] for own in fitted.labels]
        return torch.stack(each, 1)
    if not len(inputs):
        raise ValueError("a total needs at least one row; got none")
    n_groups = int(groups.max()) + 1
    parts = []
    for model, rows, own in fitted.by_model(inputs):
        own = fitted.among_training(own) if model is fitted else own
        own_units = None if units is None else units[rows]
        parts.append(_sums(model, own, groups[rows], n_groups, own_units, level))
    sums = reduce(operator.add, parts)
    degrees = max(fitted.shared.n_units - 1, 1) if fitted.shared else np.inf
    ends: Tensor = _ends(sums, level, degrees, has_own_ends=not fitted.targets.head.classifies)
    target_map = fitted.targets.target_map
    lower, upper = target_map.lower, target_map.upper
    whole: Tensor = target_map.whole
    if fitted.targets.head.classifies:
        lower, upper, whole = torch.zeros(()), torch.ones(()), torch.tensor(True)
    bounds: Tensor = torch.stack([sums.n_rows * lower, sums.n_rows * upper])
    ends = _toward_bounds(ends.clamp(*bounds), bounds, sums, level)
    return torch.stack([sums.mean, *ends.round().where(whole, ends).clamp(*bounds)], -1) + 0.0


def _toward_bounds(ends: Tensor, bounds: Tensor, sums: _Sums, level: float) -> Tensor:
    """Three moments miss a pile at a bound, such as that of a few claims which are all zero."""
    tail, std = (1 - level) / 2, (sums.variance + sums.local + sums.broad).sqrt()
    room = (sums.mean - bounds).abs().nan_to_num(posinf=0.0)
    shape = (room / std).square().clamp(min=1e-9)
    near = room * as_tensor(scipy.stats.gamma.ppf(tail, shape.numpy())) / shape
    distances = (ends - bounds).abs()
    # One row keeps its own interval.
    distances = distances.minimum(near).where((sums.n_rows > 1) & (room > 0), distances)
    is_at_bound = (sums.log_at_bounds.movedim(-1, 0) >= math.log(tail)) & (sums.n_rows > 1)
    distances = distances.masked_fill(is_at_bound | (distances < _ROUNDING * std), 0)
    moved = bounds + distances * ends.new_tensor([1, -1])[:, None, None]
    return moved.where(bounds.isfinite(), ends)


def _ends(sums: _Sums, level: float, degrees: float, *, has_own_ends: bool) -> Tensor:
    """`[2, groups, D]`, from a gamma distribution with the total's first three moments.

    A total that one row dominates, or whose rows move as one, keeps their calibrated interval.
    """
    tiny = torch.finfo(torch.float64).tiny
    own = sums.variance.clamp(min=tiny)
    variance = own + sums.local + sums.broad
    skew = (sums.cubes + sums.weighted_skew / own * sums.local**1.5) / (variance**1.5).clamp(tiny)
    tails = np.array([1 - level, 1 + level])[:, None, None] / 2
    widening = scipy.stats.t.ppf(tails[1], degrees) / scipy.stats.norm.ppf(tails[1])
    quantiles = as_tensor(scipy.stats.pearson3.ppf(tails, skew.numpy()) * widening)
    of_many = sums.shift + quantiles * (variance + sums.extra_variance).sqrt()
    if not has_own_ends:
        return sums.mean + of_many
    of_one = sums.weighted_ends.movedim(-1, 0) / own * variance.sqrt()
    oneness = (sums.fourths + sums.local.square()) / variance.square().clamp(min=tiny)
    return sums.mean + of_many.lerp(of_one, oneness.clamp(max=1))


def _sums(
    model: Fitted[Targets],
    inputs: Inputs,
    groups: Tensor,
    n_groups: int,
    units: Tensor | None,
    level: float,
) -> _Sums:
    chunks = [_rows(model, inputs[own], level) for own in chunk_slices(inputs.cells, _CHUNK_ROWS)]
    columns = zip(*(vars(own).values() for own, _ in chunks), strict=True)
    rows, drift = _Rows(*map(torch.cat, columns)), chunks[0][1]
    variance, shared = rows.std.square(), model.shared

    def total(values: Tensor) -> Tensor:
        return sums_by(groups, values, n_groups)

    def covariance(share: Tensor, *keys: Tensor) -> Tensor:
        return _covariance(rows.std * share.sqrt(), groups, n_groups, keys)

    n_rows = total(torch.ones_like(rows.std))
    local = covariance(rows.guessed_share)
    for part, share in zip(drift, rows.drift.unbind(-1), strict=True):
        local += covariance(share, *_drift_keys(part, inputs, groups, n_groups))
    shift, extra = torch.zeros_like(local), torch.zeros_like(local)
    if shared is None:  # Format 1 recorded nothing, so all ignorance is taken to be shared.
        broad = covariance(rows.epistemic_share + 1 / model.rows["held out"])
    else:
        broad = covariance(shared.bias_variance)
        broad += _among_similar_rows(model, inputs, rows, groups, n_groups)
        for correlation, key in zip(shared.correlations, model.keys_of(inputs).T, strict=False):
            local += covariance(correlation, key) if correlation.any() else 0
        if units is not None:
            local += covariance(shared.unit_correlation, units)
        else:
            n_others = n_rows.clamp(1, shared.unit_size) - 1
            local += shared.unit_correlation * n_others * total(variance)
        extra = (shared.variance_ratio - 1) * total(variance)
        if model.drift is None:  # Updates correct the bias themselves.
            shift = shared.bias * total(rows.std)
    return _Sums(
        n_rows=n_rows,
        mean=total(rows.mean),
        shift=shift,
        variance=total(variance),
        extra_variance=extra,
        local=local,
        broad=broad,
        cubes=total(rows.skew * rows.std**3),
        fourths=total(variance.square()),
        weighted_skew=total(rows.skew * variance),
        weighted_ends=total(rows.ends * variance[..., None]),
        log_at_bounds=total(rows.log_at_bounds),
    )


def _covariance(
    loadings: Tensor, groups: Tensor, n_groups: int, keys: tuple[Tensor, ...]
) -> Tensor:
    """Summed over each group's pairs of different rows that are equal in all the `keys`."""
    blocks = groups
    for key in keys:
        codes = key.nan_to_num(-torch.inf).unique(return_inverse=True)[1]
        blocks = (blocks * len(codes) + codes).unique(return_inverse=True)[1]
    others = sums_by(blocks, loadings)[blocks] - loadings
    return sums_by(groups, loadings * others, n_groups).clamp(min=0)


def _drift_keys(part: Part, inputs: Inputs, groups: Tensor, n_groups: int) -> Iterator[Tensor]:
    """Spans of time are counted from each group's first row."""
    if part.by_series and inputs.series is not None:
        yield inputs.series
    if inputs.steps is not None:
        first = inputs.steps.new_zeros(n_groups)
        first.scatter_reduce_(0, groups, inputs.steps, "amin", include_self=False)
        yield ((inputs.steps - first[groups]) / part.span).floor()


def _among_similar_rows(
    model: Fitted[Targets], inputs: Inputs, rows: _Rows, groups: Tensor, n_groups: int
) -> Tensor:
    assert model.shared is not None
    # A model that shrinks toward the average agrees with itself more than the rows warrant.
    least_share = min(2 * len(model.encoder.leads) / model.rows["used"], _MAX_LEAST_SHARE)
    loadings = rows.std * rows.epistemic_share.clamp(min=least_share).sqrt()
    units = loadings.amax(0).clamp(min=1e-300)  # So that single precision can hold them.
    sums = torch.zeros(n_groups, loadings.shape[1], len(model.shared.similarity.centre))
    for own in chunk_slices(loadings, _CHUNK_ROWS // loadings.shape[1]):
        points = model.layout.coordinates(model.encoder.encode(inputs.cells[own]))
        features = model.shared.similarity(points)
        sums.index_add_(
            0, groups[own], (loadings[own] / units).float()[..., None] * features[:, None]
        )
    together = sums.square().sum(-1) * units.square()
    return (together - sums_by(groups, loadings.square(), n_groups)).clamp(min=0)


def _rows(model: Fitted[Targets], inputs: Inputs, level: float) -> tuple[_Rows, list[Part]]:
    predictive = before = model.unmoved(inputs)
    parts = []
    if model.drift is not None:
        answers = model.answers(before, inputs)
        predictive = corrected(before, model.drift.belief(answers))
        parts = model.drift.parts(answers)
    mean, variance = moments(predictive)
    std = variance.sqrt().clamp(min=1e-100)
    if isinstance(predictive, ClassPredictive):
        assert isinstance(before, ClassPredictive)
        # A small doubt about a logit moves the probability by p (1 - p) times as much.
        per_latent, skew = variance, (1 - 2 * mean) / std
        spread = (predictive.members - mean).square()
        epistemic = torch.tensordot(predictive.weights, spread, 1) / std.square()
        guessed = 2 * _as_share(before.guessed, mean)
        epistemic += 2 * _as_share(before.unexplained, mean) - guessed
        ends, at_bounds = mean.new_zeros(*mean.shape, 2), torch.stack([1 - mean, mean], -1)
    else:
        assert isinstance(predictive, RegressionPredictive)
        per_latent, skew = 1 / as_matrix(predictive.mixture.variance()), _skew(predictive)
        guessed = _as_share(predictive.guessed_share, mean)
        epistemic = as_matrix(predictive.epistemic) / std.square() - guessed
        epistemic -= per_latent * sum(part.variance.T for part in parts)
        ends = (_interval(model, predictive, level) - mean[..., None]) / std[..., None]
        at_bounds = _at_bounds(predictive)
    shares = [(part.variance.T * per_latent).clamp(max=1) for part in parts]
    drift = torch.stack(shares, -1) if parts else mean.new_zeros(*mean.shape, 0)
    return _Rows(
        mean, std, skew, ends, epistemic.clamp(0, 1), guessed.clamp(max=1), drift, at_bounds.log()
    ), parts


def _as_share(values: Tensor | None, like: Tensor) -> Tensor:
    return (
        torch.zeros_like(like) if values is None else as_matrix(values).clamp(0, 1).expand_as(like)
    )


def _interval(model: Fitted[Targets], predictive: RegressionPredictive, level: float) -> Tensor:
    """The model's own belief stands in where too few rows support the level."""
    found = model.conformal.interval(predictive, level)
    if not found.isfinite().all():
        found = found.where(found.isfinite(), predictive.credible_interval(level))
    return found.reshape(len(predictive), -1, 2)


def _at_bounds(predictive: RegressionPredictive) -> Tensor:
    own = predictive.target_map
    edges = (
        own.preimage(own.lower.nan_to_num(neginf=0))[1],
        own.preimage(own.upper.nan_to_num(posinf=0))[0],
    )
    below = predictive.latent_cdfs(torch.stack([edge.expand(predictive.shape) for edge in edges]))
    found = below[0] * own.lower.isfinite(), (1 - below[1]) * own.upper.isfinite()
    return torch.stack([as_matrix(part) for part in found], -1)


def _skew(predictive: RegressionPredictive) -> Tensor:
    values = predictive.target_map(predictive.latent_quantiles(_NODES))
    values = values.reshape(len(_NODES), len(predictive), -1)
    weights = _WEIGHTS / _WEIGHTS.sum()
    deviations = values - torch.tensordot(weights, values, 1)
    second, third = (torch.tensordot(weights, deviations**power, 1) for power in (2, 3))
    return third / (second**1.5).clamp(min=1e-300)
