"""The filters that a `Drift` starts with: fitted to a history of errors, or ready for any."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dubio.calibration.online.components import Component, Components
from dubio.calibration.online.drift import Drift
from dubio.calibration.online.errors import Errors, Loading
from dubio.calibration.online.levels import Levels
from dubio.calibration.online.variances import between_series, fit_variances


class _Filter(NamedTuple):
    """Factors on the variances of levels that are `passing` or `lasting`.

    Each step may also add a surprise to the levels: a variance, as a share of the noise's.
    """

    passing: float
    lasting: float
    shared_surprise: float
    series_surprise: float
    log_weight: float


_FITTED_FILTERS = (
    _Filter(1, 1, 0, 0, log_weight=0),
    _Filter(1.5, 0.1, 0, 0, log_weight=-0.7),
    _Filter(4, 4, 1e-3, 1e-3, log_weight=-5),
    _Filter(1, 1, 0.05, 0.05, log_weight=-8),
)
# With nothing fitted, the one passing level's variance is a share of the noise's too.
_BLIND_FILTERS = (
    _Filter(0, 0, 0, 0, log_weight=0),
    _Filter(0.015, 0, 5e-6, 5e-6, log_weight=0),
    _Filter(0.06, 0, 2e-5, 2e-5, log_weight=-2),
    _Filter(0, 0, 5e-4, 2e-4, log_weight=-4),
    _Filter(0, 0, 1e-2, 5e-3, log_weight=-7),
)
_RATE_LOG_WEIGHTS = (0, -1, -3)  # For the rates at which the spread is followed.
_SURPRISE_MEMORY, _BLIND_MEMORY = 1000.0, 20.0  # Steps.
_LEAST_SURPRISE = 1e-7  # It is never felt, but leaves room for a jump.
_LOGIT_NOISE = 4.0  # The variance with which one label tells an even logit.
# Memories, in spans of the history. One between the first two would pull a level that has grown
# back to its average, on the word of too few stretches of time.
_PASSING, _TRENDING, _LASTING = 1 / 8, 2.0, 10.0
_SEASON_LAPS = 10  # A season's shape may change over this many periods, or last.
_MIN_SIGNAL = 0.25  # The answers' variance, over the noise's.
_MIN_DIFFERENCE = 0.25  # Between two loadings of unit size.


def for_any_errors(errors: Errors, *, has_series: bool) -> Drift:
    """For rows with no time, each of which is a step. The shared level starts at zero."""
    noise = _typical_noise(errors)
    units = {Loading.SIGNAL: noise / 8}
    if not errors.classifies:
        units[Loading.SPREAD] = torch.full_like(noise, 0.5)
    units[Loading.CONSTANT] = noise / 2
    surprises = [Component(_SURPRISE_MEMORY, own) for own in units]
    components = Components.of([Component(_BLIND_MEMORY), *surprises])
    passing = noise.new_tensor([own.passing for own in _BLIND_FILTERS])[:, None] * noise
    levels = []
    for by_series in (False, True)[: 1 + has_series]:
        lasting = _surprises(_BLIND_FILTERS, by_series, _SURPRISE_MEMORY) * torch.stack(
            list(units.values()), 1
        )
        variances = torch.cat([passing[..., None], lasting], 2)
        levels.append(Levels.unknown(components, variances.sqrt(), 0, by_series=by_series))
    levels[0].known.diagonal(dim1=-2, dim2=-1).fill_(1)
    return Drift.start(levels, torch.ones_like(noise), _prior(_BLIND_FILTERS))


def fitted_to(errors: Errors, periods: Sequence[float], *, has_series: bool) -> Drift:
    """`errors` are in order of time. The level may repeat with any of the `periods`."""
    times = errors.answers.times
    span, loadings = float(times[-1] - times[0]), _distinct_loadings(errors)
    shared = _shared_components(errors, span, loadings, periods)
    of_series = _wandering(1, span, 8, loadings) if has_series else []
    noise_factors, (variances, series_variances) = fit_variances(errors, shared, of_series)
    noise = _typical_noise(errors) * noise_factors
    levels = [_levels(shared, variances, noise, times, by_series=False)]
    if has_series:
        of_series.append(Component(math.inf, loadings[-1]))
        variances = torch.cat([series_variances, between_series(errors, loadings[-1])[:, None]], 1)
        levels.append(_levels(of_series, variances, noise, times, by_series=True))
    return Drift.start(levels, noise_factors, _prior(_FITTED_FILTERS))


def _shared_components(
    errors: Errors, span: float, loadings: list[Loading], periods: Sequence[float]
) -> list[Component]:
    answers = errors.answers
    # Rows of one moment may share an error that is gone by the next.
    shortest = 0.3 if len(answers.times.unique()) < len(errors) / 2 else 1
    found = _wandering(shortest, span, 4, loadings)
    found += [Component(_LASTING * span, own, smooth=True) for own in loadings]
    if errors.classifies or (answers.means.var(1) > _MIN_SIGNAL * answers.variances.mean(1)).any():
        found += [Component(own, Loading.SIGNAL) for own in _memories(min(10, span), 3 * span, 16)]
    # In fewer than two laps, a season cannot be told from a trend.
    for period in (own for own in periods if 2 * own <= span):
        memories = sorted({min(_SEASON_LAPS * period, 5 * span), 5 * span})
        found += [Component(m, own, period=period) for m in memories for own in loadings[:2]]
    return found


def _wandering(
    shortest: float, span: float, ratio: float, loadings: list[Loading]
) -> list[Component]:
    """Levels that pass, one that lasts, and a trend."""
    memories = [*_memories(shortest, max(_PASSING * span, 2 * shortest), ratio), _LASTING * span]
    found = [Component(memory, own) for memory in memories for own in loadings]
    return found + [Component(_TRENDING * span, own, smooth=True) for own in loadings]


def _memories(shortest: float, longest: float, ratio: float) -> list[float]:
    count = max(round(math.log(longest / shortest, ratio)), 1) + 1
    return torch.logspace(math.log10(shortest), math.log10(longest), count).tolist()


def _distinct_loadings(errors: Errors) -> list[Loading]:
    """One that hardly differs from another would only fit noise."""
    loadings = errors.answers.loadings
    loadings = loadings / loadings.square().mean(1, keepdim=True).sqrt()
    chosen = [Loading.CONSTANT]
    for own in (Loading.SIZE, Loading.SPREAD):
        apart = (loadings[..., chosen] - loadings[..., own, None]).square().mean(1).sqrt()
        if apart.amax(0).min() > _MIN_DIFFERENCE:
            chosen.append(own)
    return chosen


def _levels(
    components: list[Component], variances: Tensor, noise: Tensor, times: Tensor, *, by_series: bool
) -> Levels:
    """With those components that have a variance, and one for surprises."""
    is_used = variances.any(0)
    used = [own for own, flag in zip(components, is_used, strict=True) if flag]
    span = float(times[-1] - times[0])
    factors = variances.new_tensor(
        [[_factor(f, own, span) for own in used] for f in _FITTED_FILTERS]
    )
    memory = max(_SURPRISE_MEMORY, 3 * span)
    surprises = _surprises(_FITTED_FILTERS, by_series, memory) * noise[:, None]
    stds = torch.cat([factors[:, None] * variances[:, is_used], surprises], 2).sqrt()
    every = Components.of([*used, Component(memory)])
    return Levels.unknown(every, stds, float(times[0]), by_series=by_series)


def _factor(bank: _Filter, component: Component, span: float) -> float:
    """Trends, seasons and levels that never move are the same in every filter."""
    if component.smooth or component.period < math.inf or component.memory == math.inf:
        return 1
    return bank.lasting if component.memory > span else bank.passing


def _surprises(filters: Sequence[_Filter], by_series: bool, memory: float) -> Tensor:
    """`[filters, 1, 1]`: the lasting variance to which each filter's steps add up."""
    steps = [own.series_surprise if by_series else own.shared_surprise for own in filters]
    return (
        torch.tensor(steps, dtype=torch.float64).clamp(min=_LEAST_SURPRISE)[:, None, None]
        * memory
        / 2
    )


def _typical_noise(errors: Errors) -> Tensor:
    if errors.classifies:
        return errors.outcomes.new_full([len(errors.outcomes)], _LOGIT_NOISE)
    return errors.answers.variances.median(1).values


def _prior(filters: Sequence[_Filter]) -> Tensor:
    of_filters = torch.tensor([own.log_weight for own in filters])
    return torch.tensor(_RATE_LOG_WEIGHTS)[:, None] + of_filters
