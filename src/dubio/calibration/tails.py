"""Repairing the long tail of a target, which decides its mean.

A Normal on a log-like scale has a heavier tail than many targets, such as insurance claims. The
scale turns straight at some point, and moving that point changes nothing below it.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dubio.predictive import RegressionPredictive
from dubio.predictive.mixture import bisect
from dubio.predictive.target_map import TargetMap

_MAX_ROWS, _MODEL_ROWS = 20_000, 2000
_HALVINGS, _FURTHEST_OUT = 6, 1.5
_TAIL_FROM = 0.97  # Straightening the scale below this quantile would cut the tail off.
_MIN_BIAS = 0.015  # Of the outcomes' mean size. Less is not worth a change.
_MAX_HARM = 1.003  # To the errors' mean size. A tail that the inputs explain must stay as it is.


def unbiased_map(held_out: RegressionPredictive, y: Tensor, weights: Tensor) -> TargetMap:
    """The target map under which the mean prediction is the mean outcome."""
    old = held_out.target_map
    if not old.warps:
        return old
    rows = slice(None, None, math.ceil(len(y) / _MAX_ROWS))
    held_out, y, weights = held_out[rows], y[rows].double(), weights[rows].double()

    def mean_of(values: Tensor, some: slice = slice(None)) -> Tensor:
        return torch.tensordot(weights[some] / weights[some].sum(), values, 1)

    errors = held_out.mean - y
    bias = mean_of(errors)
    # A bias within half a standard error is as likely to be the rows' luck.
    is_biased = bias.abs() > (_MIN_BIAS * mean_of(y.abs())).maximum(
        errors.std(0) / len(y) ** 0.5 / 2
    )
    is_biased &= old.warp_stop > old.warp_start
    if not is_biased.any():
        return old
    some = slice(None, None, math.ceil(len(y) / _MODEL_ROWS))

    def means_with(stop: Tensor) -> Tensor:
        smooth = replace(old, warp_stop=stop, whole=old.whole & False)
        return replace(held_out[some], target_map=smooth).mean

    before = means_with(old.warp_stop)
    tail_start = ((y.quantile(_TAIL_FROM, 0) - old.centre) / old.width).asinh()
    low = tail_start.minimum(old.warp_stop).maximum(old.warp_start + 1e-3)
    high = old.warp_stop + _FURTHEST_OUT
    ends = bisect(
        lambda stop: mean_of(means_with(stop) - before, some) < -bias, low, high, _HALVINGS
    )
    stop = ((ends[0] + ends[1]) / 2).where(is_biased, old.warp_stop)
    sizes = [mean_of((means - y[some]).abs(), some) for means in (before, means_with(stop))]
    is_harmless = (sizes[1] <= _MAX_HARM * sizes[0]) | (stop > old.warp_stop)
    return replace(old, warp_stop=stop.where(is_harmless, old.warp_stop))
