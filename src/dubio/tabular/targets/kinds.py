"""What kind of number a target is: whole, bounded, long-tailed. The answer is a `TargetMap`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dubio._base.arrays import Floats, Positions
from dubio._base.privacy import blurred
from dubio.predictive.target_map import TargetMap

# "auto", None, or two ends, each of which may be None.
Bounds = str | Sequence[float | None] | None

# Each choice of `likelihood=`, and the shape of its noise on the latent scale.
NOISE_SHAPES = {
    "auto": "mixture",
    "mixture": "mixture",
    "normal": "normal",
    "student_t": "student_t",
    "lognormal": "normal",
    "count": "mixture",
}

# A tail is long once it reaches this many interquartile ranges. A mixture fits shorter ones.
_LONG_TAIL = 6.0
# Past this interquartile range, rounding is too fine to be worth modelling.
_MAX_WHOLE_SPREAD = 100
# Standard deviations beyond all other targets. Nearer extremes are more often real than slips.
_OUTLIER_DISTANCE = 10.0
# The rows, and their share, that must lie on an extreme before it is taken for a bound.
_PILE_ROWS, _PILE_SHARE = 20, 0.02
_TREND_PILE, _SCALE_END = 2.0, 0.35  # Times the rows on the next whole number.
_TREND_ROWS, _TREND_LEFT = 2000, 0.3  # A trend leaves less than this share of the variance.
_SHAPE_WORDS = {"mixture": "a mixture of Normals", "normal": "Normal", "student_t": "Student-t"}


def infer(
    y: Floats, name: str, likelihood: str, bounds: Bounds, follows_trend: bool = False
) -> TargetMap:
    """`follows_trend` says that the outcomes rise or fall closely with some input."""
    y = np.sort(y)
    integers = bool((y == y.round()).all())
    check_declared(y, name, likelihood, bounds)
    small = y[0] < y[-1] and _spread(y) < _MAX_WHOLE_SPREAD
    whole = likelihood == "count" or (likelihood == "auto" and integers and small)
    auto = isinstance(bounds, str) and bounds == "auto"
    lower, upper = (
        _evident_bounds(y, whole, follows_trend) if auto else _given_bounds(bounds, y, name)
    )
    if likelihood in ("count", "lognormal"):
        lower = max(lower, 0)
    if whole:
        lower, upper = float(np.ceil(lower)), float(np.floor(upper))
    # Subtracting a value among the outcomes leaves none of a large offset's rounding behind.
    fields = {"lower": lower, "upper": upper, "whole": whole, "centre": blurred(y)[len(y) // 2]}
    fields |= _warp(y, likelihood)
    warped = TargetMap.build(**fields).invert(torch.tensor(_winsorised(y)))[0]
    # A constant gets a scale just large enough to survive rounding.
    scale = float(warped.std(correction=0)) if y[0] < y[-1] else 1e-9 * (abs(y[0]) or 1)
    return TargetMap.build(**fields, shift=float(warped.mean()), scale=scale)


def follows_trend(y: Floats, inputs: Tensor) -> bool:
    """Whether the outcomes follow one of the `inputs`, or a weighted sum of them, closely."""
    some = slice(None, None, len(y) // _TREND_ROWS + 1)
    outcomes, columns = y[some] - y[some].mean(), inputs[some].nan_to_num().double().numpy()
    columns = (columns - columns.mean(0))[:, : len(outcomes) // 10]
    left = outcomes - columns @ np.linalg.lstsq(columns, outcomes)[0]
    return bool(left @ left < _TREND_LEFT * (outcomes @ outcomes))


def check_declared(y: Floats, name: str, likelihood: str, bounds: Bounds) -> None:
    """Sorted outcomes must be as the user said they are."""
    if likelihood == "count" and not ((y == y.round()).all() and y[0] >= 0):
        raise ValueError(f"likelihood='count' needs 0, 1, 2, ...; {name} has other values")
    if likelihood == "lognormal" and y[0] <= 0:
        raise ValueError(f"likelihood='lognormal' needs positive values; {name} has {y[0]:g}")
    if not (isinstance(bounds, str) and bounds == "auto"):
        _given_bounds(bounds, y, name)


def to_latent(target_map: TargetMap, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The latent values `[N, ...]`, the spans `[N, ..., 2]` that give each outcome, and outliers.

    The two most extreme outcomes on each side are drawn in, if they lie far beyond the rest.
    """
    z = target_map.invert(y)[0]
    ends = [_winsorised(np.sort(own))[[0, -1]] for own in z.reshape(len(z), -1).T.numpy()]
    low, high = torch.tensor(np.array(ends)).T.reshape(2, *z.shape[1:])
    drawn_in = z.clamp(low - _OUTLIER_DISTANCE, high + _OUTLIER_DISTANCE)
    spans = torch.stack(target_map.preimage(y), -1) + (drawn_in - z)[..., None]
    return drawn_in, spans, (z != drawn_in).reshape(len(y), -1).any(1)


def describe(target_map: TargetMap, noise_shape: str) -> list[str]:
    """One phrase for each target."""
    fields = (target_map.whole, target_map.warp_stop > 0, target_map.lower, target_map.upper)
    phrases = []
    for whole, warped, lower, upper in zip(*(f.reshape(-1).tolist() for f in fields), strict=True):
        ends = {"at least": lower, "at most": upper}
        facts = ["whole numbers" if whole else "numbers"]
        facts += [f"{words} {end:.10g}" for words, end in ends.items() if math.isfinite(end)]
        scale = " on a log-like scale" if warped else ""
        phrases.append(f"{', '.join(facts)}; noise is {_SHAPE_WORDS[noise_shape]}{scale}")
    return phrases


def _winsorised(y: Floats) -> Floats:
    """Sorted outcomes with the two at each end drawn in, unless they are far out together."""
    trim = min(2, len(y) // 15)
    low, high = y[trim], y[-1 - trim]
    if low == high:
        return y
    far = _OUTLIER_DISTANCE * y.clip(low, high).std()
    if trim == 2 and low - y[1] > max(far, y[1] - y[0]):
        low = y[0]
    if trim == 2 and y[-2] - high > max(far, y[-1] - y[-2]):
        high = y[-1]
    return y.clip(low, high)


def _spread(y: Floats) -> float:
    """The interquartile range or, if most values are equal, the others' typical distance."""
    low, middle, high = np.quantile(y, [0.25, 0.5, 0.75])
    return float(high - low or np.median(abs(y[y != middle] - middle)))


def _warp(y: Floats, likelihood: str) -> dict[str, float]:
    """A long tail is modelled on an asinh scale: linear near `centre`, logarithmic beyond."""
    if y[0] == y[-1]:
        return {}
    inner = _winsorised(y)
    low, middle, high = np.quantile(inner, [0.005, 0.5, 0.995])
    long_tailed = max(high - middle, middle - low) >= _LONG_TAIL * _spread(y)
    if likelihood == "lognormal":
        centre, width = 0.0, y[0] / 100
        inner = np.array([0, 10 * y[-1]])
    elif likelihood not in ("auto", "count") or not long_tailed:
        return {}
    elif middle - inner[0] < _spread(y):
        centre = inner[0]
        width = np.quantile(inner[inner > centre] - centre, 0.25)
    else:
        centre, width = middle, _spread(y)
    start, stop = np.arcsinh((inner[[0, -1]] - centre) / width)
    return {"centre": centre, "width": width, "warp_start": start, "warp_stop": stop}


def _evident_bounds(y: Floats, whole: bool, follows_trend: bool) -> tuple[float, float]:
    """A bound needs evidence: rows piled up on it, or values that press against zero."""
    if y[0] == y[-1]:
        return -math.inf, math.inf
    values, counts = np.unique(y, return_counts=True)

    def piled(counts: Positions) -> bool:
        stands_out = counts[0] >= 3 * np.median(counts[1:6])
        if whole:
            # The last whole number of a trend, or of a thinning tail, is only where the rows end.
            stands_out = counts[0] >= (_TREND_PILE if follows_trend else _SCALE_END) * counts[1]
        return bool(counts[0] >= max(_PILE_ROWS, _PILE_SHARE * len(y)) and stands_out)

    lower = values[0] if piled(counts) else -math.inf
    upper = values[-1] if piled(counts[::-1]) else math.inf
    if y[0] >= 0 and lower < 0:
        mean, std = y.mean(), y.std()
        expected_negatives = len(y) * math.erfc(mean / std / math.sqrt(2)) / 2
        skew = np.mean(((y - mean) / std) ** 3)
        if y[0] == 0 or expected_negatives >= 1 or (y[0] < 2 * std and (whole or skew > 0.4)):
            lower = 0.0
    return lower, upper


def _given_bounds(
    bounds: Sequence[str | float | None] | None, y: Floats, name: str
) -> tuple[float, float]:
    try:
        low, high = (None, None) if bounds is None else bounds
        lower = -math.inf if low is None else float(low)
        upper = math.inf if high is None else float(high)
    except (TypeError, ValueError):
        lower = upper = math.nan
    if not lower < upper:
        raise ValueError(f"bounds must be 'auto', None or a pair such as (0, None); got {bounds!r}")
    if y[0] < lower or y[-1] > upper:
        raise ValueError(f"{name} runs from {y[0]:g} to {y[-1]:g}, outside bounds={bounds!r}")
    return lower, upper
