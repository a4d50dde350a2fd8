"""The calendar as arithmetic on tensors of days since 1970, so that a graph can hold it."""

import math
from collections.abc import Callable

from torch import Tensor

SECONDS_A_DAY = 86_400.0
WEEK = 7.0
YEAR = 365.2425
_DAYS_BEFORE_1970 = 719_468  # From 1 March of the year 0. Leap days then end their years.


def days_of(year: Tensor, month: Tensor, day: Tensor) -> Tensor:
    is_early = (month < 2.5).to(year)
    from_march = month - 3 + 12 * is_early
    return _first_of_march(year - is_early) + _whole(153 * from_march + 2, 5) + day - 1


def day_of_month(days: Tensor) -> Tensor:
    days = days.floor()
    year = ((days + _DAYS_BEFORE_1970 + 2) / days.new_tensor(YEAR)).floor()
    year = year - (_first_of_march(year) > days).to(year)
    of_year = days - _first_of_march(year)
    from_march = _whole(5 * of_year + 2, 153)
    return of_year - _whole(153 * from_march + 2, 5) + 1


def _first_of_march(year: Tensor) -> Tensor:
    leap_days = _whole(year, 4) - _whole(year, 100) + _whole(year, 400)
    return 365 * year + leap_days - _DAYS_BEFORE_1970


def _whole(values: Tensor, divisor: int) -> Tensor:
    """Whole numbers, divided and rounded down. The half keeps rounding from deciding."""
    return ((values + 0.5) / divisor).floor()


def _phase(days: Tensor, period: float) -> Tensor:
    turns = days / days.new_tensor(period)
    return turns - turns.floor()


def _angle(days: Tensor, period: float) -> Tensor:
    return _phase(days, period) * days.new_tensor(math.tau)


# What a forecast knows of a row's time. Each comes round again, so none leaves its range.
FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "hour": lambda days: (_phase(days + 1e-6, 1) * 1440).floor() / 60,
    "sine of the hour": lambda days: _angle(days, 1).sin(),
    "cosine of the hour": lambda days: _angle(days, 1).cos(),
    "weekday": lambda days: (days + 3).floor() - 7 * _whole((days + 3).floor(), 7),
    "day of the month": day_of_month,
    "sine of the season": lambda days: _angle(days, YEAR).sin(),
    "cosine of the season": lambda days: _angle(days, YEAR).cos(),
}
