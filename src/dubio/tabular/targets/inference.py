"""What kind of number a target is: whole, bounded, long-tailed. The answer is a `TargetMap`."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio.predictive.target_map import TargetMap

Floats = NDArray[np.float64]
Bounds = tuple[float, float]

# Each choice of `likelihood=`, and the shape of its noise on the latent scale.
NOISE_SHAPES = {
    "auto": "mixture",
    "mixture": "mixture",
    "normal": "normal",
    "student_t": "student_t",
    "lognormal": "normal",
    "count": "mixture",
}

_LONG_TAIL = 6.0
_MAX_WHOLE_SPREAD = 100
_OUTLIER_REACH = 10.0


def infer(y: Floats, name: str, likelihood: str, bounds: Any) -> TargetMap:
    y = np.sort(y)
    integers = bool((y == y.round()).all())
    if likelihood == "count" and not (integers and y[0] >= 0):
        raise ValueError(f"likelihood='count' needs 0, 1, 2, ...; {name} has other values")
    if likelihood == "lognormal" and y[0] <= 0:
        raise ValueError(f"likelihood='lognormal' needs positive values; {name} has {y[0]:g}")
    small = y[0] < y[-1] and _spread(y) < _MAX_WHOLE_SPREAD
    whole = likelihood == "count" or (likelihood == "auto" and integers and small)
    auto = isinstance(bounds, str) and bounds == "auto"
    lower, upper = _evident_bounds(y, whole) if auto else _given_bounds(bounds, y, name)
    if likelihood in ("count", "lognormal"):
        lower = max(lower, 0)
    if whole:
        lower, upper = float(np.ceil(lower)), float(np.floor(upper))
    fields = {"lower": lower, "upper": upper, "whole": whole} | _bend(y, likelihood)
    bent = TargetMap.build(**fields).invert(torch.tensor(_tamed(y)))[0]
    # A constant gets a scale just large enough to survive rounding.
    scale = float(bent.std(correction=0)) if y[0] < y[-1] else 1e-9 * (abs(y[0]) or 1)
    return TargetMap.build(**fields, shift=float(bent.mean()), scale=scale)


def spans(target_map: TargetMap, y: Tensor) -> tuple[Tensor, Tensor]:
    """The latent values `[N, ...]`, and the spans `[N, ..., 2]` that would give each outcome.

    The two most extreme outcomes on each side are drawn in, if they lie far beyond the rest.
    """
    z = target_map.invert(y)[0]
    ends = [_tamed(np.sort(own))[[0, -1]] for own in z.reshape(len(z), -1).T.numpy()]
    low, high = torch.tensor(np.array(ends)).T.reshape(2, *z.shape[1:])
    drawn_in = z.clamp(low - _OUTLIER_REACH, high + _OUTLIER_REACH)
    return drawn_in, torch.stack(target_map.preimage(y), -1) + (drawn_in - z)[..., None]


def is_wild(target_map: TargetMap, y: Tensor, drawn_in: Tensor) -> Tensor:
    return (target_map.invert(y)[0] != drawn_in).reshape(len(y), -1).any(1)


def describe(target_map: TargetMap, noise_shape: str) -> list[str]:
    """One phrase for each target."""
    shape = {"mixture": "a mixture of Normals", "normal": "Normal", "student_t": "Student-t"}
    fields = (target_map.whole, target_map.bend_to > 0, target_map.lower, target_map.upper)
    phrases = []
    for whole, bent, lower, upper in zip(*(f.reshape(-1).tolist() for f in fields), strict=True):
        facts = ["whole numbers" if whole else "numbers"]
        facts += [f"at least {lower:.10g}"] * math.isfinite(lower)
        facts += [f"at most {upper:.10g}"] * math.isfinite(upper)
        noise = f"noise is {shape[noise_shape]}" + " on a log-like scale" * bent
        phrases.append(f"{', '.join(facts)}; {noise}")
    return phrases


def _tamed(y: Floats) -> Floats:
    """Sorted outcomes with the two at each end drawn in, unless they are far out together."""
    trim = min(2, len(y) // 15)
    low, high = y[trim], y[-1 - trim]
    if low == high:
        return y
    reach = _OUTLIER_REACH * y.clip(low, high).std()
    if trim == 2 and low - y[1] > max(reach, y[1] - y[0]):
        low = y[0]
    if trim == 2 and y[-2] - high > max(reach, y[-1] - y[-2]):
        high = y[-1]
    return y.clip(low, high)


def _spread(y: Floats) -> float:
    """The interquartile range or, if most values are equal, the others' typical distance."""
    low, middle, high = np.quantile(y, [0.25, 0.5, 0.75])
    return float(high - low or np.median(abs(y[y != middle] - middle)))


def _bend(y: Floats, likelihood: str) -> dict[str, float]:
    """A long tail is modelled on an asinh scale: linear near `centre`, logarithmic beyond."""
    if y[0] == y[-1]:
        return {}
    inner = _tamed(y)
    low, middle, high = np.quantile(inner, [0.005, 0.5, 0.995])
    if likelihood == "lognormal":
        centre, width, inner = 0.0, y[0] / 100, np.array([0, 10 * y[-1]])
    elif likelihood not in ("auto", "count") or max(
        high - middle, middle - low
    ) < _LONG_TAIL * _spread(y):
        return {}
    elif middle - inner[0] < _spread(y):
        centre = inner[0]
        width = np.quantile(inner[inner > centre] - centre, 0.25)
    else:
        centre, width = middle, _spread(y)
    start, stop = np.arcsinh((inner[[0, -1]] - centre) / width)
    return {"centre": centre, "width": width, "bend_from": start, "bend_to": stop}


def _evident_bounds(y: Floats, whole: bool) -> Bounds:
    """A bound needs evidence: rows piled up on it, or values that press against zero."""
    if y[0] == y[-1]:
        return -math.inf, math.inf
    values, counts = np.unique(y, return_counts=True)

    def piled(counts: NDArray[np.intp]) -> bool:
        stands_out = whole or counts[0] >= 3 * np.median(counts[1:6])
        return bool(counts[0] >= max(20, 0.02 * len(y)) and stands_out)

    lower = values[0] if piled(counts) else -math.inf
    upper = values[-1] if piled(counts[::-1]) else math.inf
    if y[0] >= 0 and lower < 0:
        mean, std = y.mean(), y.std()
        expected_negatives = len(y) * math.erfc(mean / std / math.sqrt(2)) / 2
        skew = np.mean(((y - mean) / std) ** 3)
        if y[0] == 0 or expected_negatives >= 1 or (y[0] < 2 * std and (whole or skew > 0.4)):
            lower = 0.0
    return lower, upper


def _given_bounds(bounds: Any, y: Floats, name: str) -> Bounds:
    try:
        lower, upper = (None, None) if bounds is None else bounds
        lower = -math.inf if lower is None else float(lower)
        upper = math.inf if upper is None else float(upper)
    except (TypeError, ValueError):
        lower = upper = math.nan
    if not lower < upper:
        raise ValueError(
            f"bounds must be 'auto', None or (lower, upper), such as (0, None); got {bounds!r}"
        )
    if y[0] < lower or y[-1] > upper:
        raise ValueError(f"{name} runs from {y[0]:g} to {y[-1]:g}, outside bounds={bounds!r}")
    return lower, upper
