"""Scores of predictions. Each takes the outcomes first, and returns the mean over rows.

For maps and for several labels, the mean is over the positions and labels that have an outcome.

Lower is better, but for `coverage` and `auroc`. `scorer` makes one a scikit-learn scorer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio._base.arrays import Floats, Positions, TensorLike
from dubio._base.checks import (
    as_array,
    as_tensor,
    check_choice,
    check_finite,
    check_level,
    match_targets,
)
from dubio._base.grid import Grid
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values
from dubio.predictive.classification import IGNORED
from dubio.predictive.labels import in_order, zeros_and_ones

__all__ = [
    "auroc",
    "brier",
    "calibration_error",
    "coverage",
    "crps",
    "false_alarm_rate",
    "interval_score",
    "nll",
    "pinball",
    "scorer",
    "width",
]

# A Predictive, or bare probabilities as `probs` has them, or class 1's alone as `[N]` or `[N, 1]`.
Prediction = Predictive[Tensor] | Predictive[Floats] | TensorLike

# The CRPS is integrated between these quantiles. More knots or nodes trade time for accuracy.
_KNOT_PROBITS = torch.linspace(-5, 5, 21, dtype=torch.float64)
_NODES, _NODE_WEIGHTS = (torch.tensor(a) for a in np.polynomial.legendre.leggauss(4))
_WHOLE_WINDOW = 64  # Whole numbers over which it is summed exactly, at a pass of the CDF for each.
# How far rounding may take a probability outside 0 to 1, and a row's sum from 1.
_RANGE_TOLERANCE, _SUM_TOLERANCE = 1e-6, 0.025
_WEIGHTED_ROWS = 4000


def nll(y: TensorLike, predictive: Predictive[Values]) -> float:
    """The negative log-likelihood, in nats. For classes this is the log loss.

    `y` is `[N]`, or `[N, D]` for several targets.
    """
    predictive, y = predictive.observed(y)
    return -float(predictive.as_tensors().log_prob(y).mean())


def crps(y: TensorLike, predictive: RegressionPredictive[Values]) -> float:
    """The continuous ranked probability score: the integral of (F(t) - [y <= t])^2 over t.

    `y` is `[N]`, or `[N, D]` for several targets.
    """
    predictive, y = predictive.observed(y)
    outcomes = predictive.outcomes(y)
    target_map = predictive.target_map.to(outcomes.device)
    quantiles = target_map(predictive.latent_quantiles(_KNOT_PROBITS.to(outcomes)))

    def squared_gaps(t: Tensor) -> Tensor:
        below = predictive.latent_cdfs(target_map.preimage(t)[1])
        return (below - (outcomes <= t).double()).square()

    # Between neighbouring quantiles, and either side of the outcome, the integrand is smooth.
    knots = torch.cat([quantiles, outcomes[None]]).sort(0).values
    middles = (knots[1:] + knots[:-1]) / 2
    halves = knots.diff(dim=0) / 2
    scores = torch.zeros_like(outcomes)
    for node, weight in zip(_NODES.tolist(), _NODE_WEIGHTS.tolist(), strict=True):
        scores += weight * (halves * squared_gaps(middles + node * halves)).sum(0)
    # On a few whole numbers it is a staircase, and a sum is exact.
    first, last = quantiles[0], quantiles[-1]
    stairs = target_map.whole & (last - first <= _WHOLE_WINDOW) & (outcomes == outcomes.round())
    if stairs.any():
        steps = torch.stack([first + step for step in range(int((last - first)[stairs].max()) + 1)])
        outside = (first - outcomes).clamp(min=0) + (outcomes - last).clamp(min=0)
        scores = (outside + squared_gaps(steps).where(steps < last, 0).sum(0)).where(stairs, scores)
    return float(scores.mean())


def pinball(y: TensorLike, predictive: RegressionPredictive[Values], q: float = 0.5) -> float:
    """The pinball loss of the quantile at level `q`.

    `y` is `[N]`, or `[N, D]` for several targets.
    """
    from sklearn.metrics import mean_pinball_loss

    predictive, y = predictive.observed(y)
    quantile = predictive.as_arrays().quantile(check_level(q, "q"))
    return float(mean_pinball_loss(as_array(predictive.outcomes(y)), quantile, alpha=q))


def coverage(
    y: TensorLike,
    regions: TensorLike,
    *,
    classes: TensorLike | None = None,
    axis: int | None = None,
    ignore_index: int = IGNORED,
) -> float:
    """The share of outcomes inside their intervals `[N, ..., 2]` or boolean sets `[N, K]`.

    For sets, `classes` names the columns. Without it, `y` holds their positions. If `y` has the
    sets' shape, it holds several labels, and the result is the mean share of a row's true labels.
    `axis` and `ignore_index` are as in the likelihood.
    """
    regions = as_tensor(regions)
    if regions.dtype != torch.bool:
        outcomes, lower, upper = _against(y, regions)
        return float(((lower <= outcomes) & (outcomes <= upper)).double().mean())
    labels = None if classes is None else np.asarray(classes)
    if np.shape(y) == regions.shape and regions.shape[1] > 1:
        has_label = (zeros_and_ones(in_order(y, labels)).to(regions.device) == 1).flatten(1)
        return float(
            ((has_label & regions.flatten(1)).sum(1) / has_label.sum(1).double()).nanmean()
        )
    grid = Grid.of(regions.shape, axis)
    regions = grid.flattened(regions)
    y = grid.flattened_targets(as_tensor(y)) if grid.is_map else y
    positions = ClassPredictive(regions[None].float(), labels, ignore_index=ignore_index).positions(
        y
    )
    counted = positions >= 0
    return float(regions[counted].gather(-1, positions[counted, None]).double().mean())


def width(regions: TensorLike, *, axis: int | None = None) -> float:
    """The mean length of intervals, or the mean number of classes in boolean sets.

    It sees no outcomes, so leave out padding yourself, as in `width(sets[y != -100])`.
    """
    regions = as_tensor(regions)
    if regions.dtype == torch.bool:
        return float(regions.sum(Grid.of(regions.shape, axis).axis).double().mean())
    lengths = regions.diff(dim=-1).double()
    return float(lengths.nanmean() if regions.ndim > 2 else lengths.mean())


def interval_score(y: TensorLike, intervals: TensorLike, level: float = 0.9) -> float:
    """Width plus 2 / (1 - level) times the distance of a miss (Gneiting and Raftery 2007).

    `intervals` is `[N, 2]`, or `[N, D, 2]` for several targets, and `y` lacks the last axis.
    """
    outcomes, lower, upper = _against(y, as_tensor(intervals))
    miss = (lower - outcomes).clamp(min=0) + (outcomes - upper).clamp(min=0)
    return float((upper - lower + 2 * miss / (1 - check_level(level))).mean())


def brier(y: TensorLike, predictive: Prediction) -> float:
    """The squared error of the probabilities, summed over classes; for two, that of one class.

    `y` is `[N]`. For classes, `predictive` may be bare probabilities, `[N, K]`.
    """
    from sklearn.metrics import brier_score_loss

    probs, positions = _class_view(y, predictive)
    return float(brier_score_loss(positions.numpy(), as_array(probs), labels=range(probs.shape[1])))


def calibration_error(y: TensorLike, predictive: Prediction, bins: int = 10) -> float:
    """How far stated confidence is from the truth, from 0 to 1.

    `y` is `[N]`. For classes, `predictive` may be bare probabilities, `[N, K]`.

    For classes: the gap between the likeliest class's probability and its accuracy, averaged over
    `bins` equal bins by their rows (Naeini et al. 2015). For numbers: the mean gap between a level
    and the share of outcomes under that quantile, over the levels between `bins` equal bins.
    """
    return float(calibration_gaps(y, predictive, bins).abs().sum())


def calibration_gaps(y: TensorLike, predictive: Prediction, bins: int = 10) -> Tensor:
    """The signed terms of `calibration_error`. Unlike it, they can be averaged over batches."""
    if isinstance(predictive, RegressionPredictive):
        predictive, y = predictive.observed(y)
        ends = predictive.target_map.preimage(predictive.outcomes(y).cpu())
        like = predictive.mixture.log_weights
        below, upto = (predictive.latent_cdf(end.to(like)).flatten().cpu() for end in ends)
        levels = torch.arange(1, bins, dtype=torch.float64)[:, None] / bins
        # An outcome with a probability of its own counts as spread over that much of the levels.
        under = ((levels - below) / (upto - below).clamp(min=1e-300)).clamp(0, 1)
        return (under.mean(1) - levels[:, 0]) / len(levels)
    probs, positions = _class_view(y, predictive)
    confidence, chosen = probs.max(-1)
    which = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    gaps = confidence - (chosen == positions).double()
    return torch.bincount(which, gaps, minlength=bins) / len(positions)


def auroc(usual: TensorLike, strange: TensorLike) -> float:
    """The chance that a strange input scores above a usual one, from the scores of each.

    `usual` and `strange` are vectors of scores, of any two lengths.
    """
    from sklearn.metrics import roc_auc_score

    scores = [as_array(_scores(part)) for part in (usual, strange)]
    return float(roc_auc_score(np.repeat([0, 1], [len(s) for s in scores]), np.concatenate(scores)))


def false_alarm_rate(usual: TensorLike, strange: TensorLike, detection: float = 0.95) -> float:
    """The share of usual inputs flagged by the highest threshold that catches `detection`.

    `usual` and `strange` are vectors of scores, of any two lengths.
    """
    scores = _scores(strange).double().sort(descending=True).values
    rank = int(np.ceil(check_level(detection, "detection") * len(scores) * (1 - 1e-12)))
    return float((_scores(usual).to(scores) >= scores[rank - 1]).double().mean())


def _scores(values: TensorLike) -> Tensor:
    """Maps give a score for each position, and NaN where they were filled out."""
    scores = as_tensor(values)
    return scores[~scores.isnan()] if scores.ndim > 1 else scores


def scorer(name: str, **options: object) -> Callable[..., float]:
    """A metric as scikit-learn's `scoring=`, for a dubio estimator or a Pipeline ending in one.

    Losses are negated, so that greater is better. `coverage` is reported as it is.
    """
    check_choice("name", name, sorted(set(__all__) - {"scorer", "auroc", "false_alarm_rate"}))
    return _Scorer(name, options)


@dataclass(frozen=True)
class _Scorer:
    name: str
    options: dict[str, Any]

    def __call__(
        self, estimator: Any, X: Any, y: TensorLike, sample_weight: TensorLike | None = None
    ) -> float:
        if hasattr(estimator, "steps"):
            X = estimator[:-1].transform(X) if len(estimator) > 1 else X
            return self(estimator[-1], X, y, sample_weight)
        if hasattr(estimator, "best_estimator_"):
            return self(estimator.best_estimator_, X, y, sample_weight)
        if not hasattr(estimator, "predict_dist"):
            raise TypeError(
                f"a {type(estimator).__name__} gives no distribution to score; score dubio's own "
                "estimator, which needs no transformed target since it finds long tails itself"
            )
        rows = slice(None) if sample_weight is None else resampled(as_tensor(sample_weight))
        outcomes = np.asarray(in_order(y, estimator.target_names_))[rows]
        if self.name not in ("coverage", "width", "interval_score"):
            predictive = estimator.predict_dist(X)[rows]
            return -float(globals()[self.name](outcomes, predictive, **self.options))
        classes = getattr(estimator, "classes_", None)
        predict = estimator.predict_interval if classes is None else estimator.predict_set
        regions = predict(X, **self.options)[rows]
        if self.name == "coverage":
            return coverage(outcomes, regions, classes=classes)
        if self.name == "width":
            return -width(regions)
        return -interval_score(outcomes, regions, self.options.get("level", 0.9))

    def _accept_sample_weight(self) -> bool:
        """scikit-learn's searches ask this before they pass weights on."""
        return True

    def get_metadata_routing(self) -> object:
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        request.score.add_request(param="sample_weight", alias=True)
        return request


def resampled(weights: Tensor) -> Positions:
    """Rows repeated in proportion to their weights: exactly, if those are small whole numbers."""
    edges = weights.double().cumsum(0)
    count = max(_WEIGHTED_ROWS, 4 * len(weights))
    if (weights == weights.long()).all() and edges[-1] <= count:
        count = int(edges[-1])
    return torch.searchsorted(
        edges, (torch.arange(count).double() + 0.5) * edges[-1] / count
    ).numpy()


def _against(y: TensorLike, intervals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if intervals.ndim < 2 or intervals.shape[-1] != 2:
        raise ValueError(f"intervals must have shape [N, ..., 2]; got {list(intervals.shape)}")
    lower, upper = intervals.double().unbind(-1)
    outcomes = match_targets(as_tensor(y, like=lower), lower.shape)
    if outcomes.ndim == 1:
        return outcomes, lower, upper
    counted = ~outcomes.isnan()
    return outcomes[counted], lower[counted], upper[counted]


def _class_view(y: TensorLike, predictive: Prediction) -> tuple[Tensor, Tensor]:
    """Probabilities `[N, K]` and positions `[N]`, from a Predictive or from bare probabilities."""
    if isinstance(predictive, ClassPredictive):
        predictive, y = predictive.observed(y)
        return predictive.as_tensors().probs.cpu(), predictive.positions(y).cpu()
    if isinstance(predictive, Predictive):
        raise TypeError(f"this score needs class probabilities; got a {type(predictive).__name__}")
    values, y = as_tensor(predictive), as_tensor(y)
    if values.ndim > 2 and y.shape != values.shape:
        grid = Grid.of(values.shape)
        values, y = grid.flattened(values), grid.flattened_targets(y)
    elif y.shape == values.shape and not _sums_to_one(values, y):
        values, y = values.flatten(), y.flatten()
    if y.shape == values.shape[:1]:
        counted = y.long() != IGNORED
        values, y = values[counted], y[counted]
    probs = _as_probabilities(values)
    return probs, ClassPredictive(probs[None]).positions(y).cpu()


def _sums_to_one(values: Tensor, y: Tensor) -> bool:
    """Whether these are one class a row, given as one-hot labels, rather than several labels."""
    if values.ndim != 2:
        return False
    return bool(((values.sum(1) - 1).abs() <= _SUM_TOLERANCE).all() and (y.sum(1) == 1).all())


def _as_probabilities(values: TensorLike) -> Tensor:
    """`[N, K]`, in rows that sum to one. A single column is the probability of class 1."""
    probs = as_tensor(values).detach().cpu().double()
    if probs.ndim not in (1, 2) or not probs.numel():
        raise ValueError(
            "probabilities must have shape [N, classes], or [N] or [N, 1] for two classes; "
            f"got {list(probs.shape)}"
        )
    probs = probs.reshape(len(probs), -1)
    check_finite("the array of probabilities", probs)
    if probs.min() < -_RANGE_TOLERANCE or probs.max() > 1 + _RANGE_TOLERANCE:
        raise ValueError(
            f"probabilities lie between 0 and 1, but these run from {probs.min():.4g} to "
            f"{probs.max():.4g}; if they are logits, apply a softmax or a sigmoid first"
        )
    probs = probs.clamp(0, 1)
    if probs.shape[1] == 1:
        return torch.cat([1 - probs, probs], 1)
    sums = probs.sum(1)
    row = int((sums - 1).abs().argmax())
    if abs(sums[row] - 1) > _SUM_TOLERANCE:
        raise ValueError(
            f"a row's probabilities must sum to 1, but row {row} sums to {sums[row]:.4g}; "
            "apply a softmax to logits, and give several labels a row as y of the same shape"
        )
    return probs / sums[:, None]
