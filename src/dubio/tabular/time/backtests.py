"""Replaying a model's errors in order of time, and forecasting from many points on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.calibration.online import banks
from dubio.calibration.online.drift import OUTLIER, Belief, Drift
from dubio.calibration.online.errors import Errors

_ORIGINS, _TESTED_ROWS = 40, 2000  # That many near rows, and as many far ones.
_WARM_UP = 0.25  # The share of the rows before the first forecast.
# Trends fade in the filter, so one that has held steady needs more than all of what is left.
_PERSISTENCES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
_TREND_CREDIT = 0.02  # Of the loss. Backtests must gain this much to overrule the filter.
_PRIOR_ROWS = 10
_TREND_ERROR, _SHORT_HISTORY_CHANGE = 0.3, 2.0


@dataclass(frozen=True, eq=False)
class Backtest:
    """The `belief` with which these `rows` were forecast. The `is_near` ones came next."""

    rows: Tensor
    is_near: Tensor
    belief: Belief

    def scaled(self, scales: Tensor) -> Self:
        """As if each output's variances had been multiplied."""
        names = ("variance", "noise_factor")
        scaled = {name: getattr(self.belief, name) * scales[:, None] for name in names}
        return replace(self, belief=replace(self.belief, **scaled))

    def tempered(self, persistence: float) -> Self:
        return replace(self, belief=self.belief.tempered(persistence))

    def near_scales(self, errors: Errors) -> Tensor:
        """What to multiply the variances by, so that the next rows' errors have unit variance."""
        if errors.classifies:
            return torch.ones_like(self.belief.mean[:, 0])
        misses, variances = (own[:, self.is_near] for own in self._misses(errors))
        scales = torch.ones_like(misses[:, 0])
        for _ in range(3):
            squares = (misses.square() / variances / scales[:, None]).clamp(max=OUTLIER**2)
            scales = scales * (squares.sum(1) + _PRIOR_ROWS) / (squares.shape[1] + _PRIOR_ROWS)
        return scales

    def _misses(self, errors: Errors) -> tuple[Tensor, Tensor]:
        """And their variances."""
        belief = self.belief
        residuals, noise = errors[self.rows].around(torch.zeros_like(belief.mean))
        return residuals - belief.mean, noise * belief.noise_factor + belief.variance

    def loss(self, errors: Errors) -> float:
        """A Normal's CRPS, or the log loss to second order."""
        misses, variances = self._misses(errors)
        if errors.classifies:
            return float((misses.square() / variances).mean())
        stds = variances.sqrt()
        z = misses / stds
        density = (z.square() / -2).exp() / math.sqrt(math.tau)
        return float(
            (stds * (z * (z / 2**0.5).erf() + 2 * density - 1 / math.sqrt(math.pi))).mean()
        )


def backtested(
    errors: Errors, periods: Sequence[float], has_series: bool
) -> tuple[Drift, Drift, Backtest]:
    """The drift before any row and after all, with as much of its trend as forecasts best."""
    start = banks.fitted_to(errors, periods, has_series=has_series)
    drift, backtest = _replayed(start, errors)
    scales = backtest.near_scales(errors)
    backtest = backtest.scaled(scales)

    def loss(persistence: float) -> float:
        return backtest.tempered(persistence).loss(errors) * (
            1 + _TREND_CREDIT * abs(1 - persistence)
        )

    persistence = min(_PERSISTENCES, key=loss)
    scales = (drift.scales[:1] * scales).expand_as(drift.scales)
    drift = replace(settled(drift), scales=scales, persistence=persistence)
    return replace(start, persistence=persistence), drift, backtest.tempered(persistence)


def _replayed(drift: Drift, errors: Errors) -> tuple[Drift, Backtest]:
    times, n_rows = errors.answers.times, len(errors)
    origins = _origins(times)
    n_each = _TESTED_ROWS // len(origins)
    rows, is_near, beliefs = [], [], []
    for done, origin, following in zip(
        [0, *origins], origins, [*origins[1:], n_rows], strict=False
    ):
        drift = drift.learned(errors[done:origin])
        n_next = max(min(n_each, following - origin), int((times == times[origin]).sum()))
        near = torch.randperm(n_next)[:n_each]
        # No forecast reaches further ahead than its history reaches back.
        far = torch.randperm(min(n_rows - origin, max(origin, n_next)))[:n_each]
        rows.append(origin + torch.cat([near, far]))
        is_near.append(torch.arange(len(rows[-1])) < len(near))
        beliefs.append(settled(drift).belief(errors.answers[rows[-1]]))
    fields = zip(*(vars(own).values() for own in beliefs), strict=True)
    belief = Belief(*(torch.cat(own, 1) for own in fields))
    return drift.learned(errors[origins[-1] :]), Backtest(
        torch.cat(rows), torch.cat(is_near), belief
    )


def _origins(times: Tensor) -> list[int]:
    """The rows from which forecasts start. Each is the first of its time."""
    wanted = torch.linspace(_WARM_UP * len(times), len(times) - 1, _ORIGINS).long()
    origins = torch.searchsorted(times, times[wanted]).unique()
    return origins[origins > 0].tolist()


def with_untested_doubts(drift: Drift, span: float, *, is_short: bool) -> Drift:
    """A trend may bend. In a short history, growth may also have been put down to the weather."""
    change = _SHORT_HISTORY_CHANGE if is_short else 0.0
    return replace(drift, trend_error=_TREND_ERROR, span=span, relation_change=change)


def settled(drift: Drift) -> Drift:
    """Which filter has led lately says little about a forecast far ahead."""
    return replace(drift, log_weights=drift.prior_log_weights)
