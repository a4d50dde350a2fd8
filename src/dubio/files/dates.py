"""Dates as people type them, in either order."""

import re
import warnings
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types
from pandas.tseries.api import guess_datetime_format
from pyarrow import compute

from dubio._base.arrays import Floats, Positions
from dubio.files.cells import Dialect, distinct, refuse
from dubio.files.numbers import number_style
from dubio.storage import storable

_OFFSET = (
    r"^(?P<clock>.*:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?) ?(?P<offset>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PERIODS = "periods"  # A pattern of its own, since strptime has no quarters.
_YEAR, _PART = r"(?P<year>(1[6-9]|2[01])\d\d)", r"(?P<part>[qwm]?\d\d?|[a-z]{3,9})"
_YEAR_FIRST = re.compile(rf"{_YEAR}([-/ ]|(?=[a-z])){_PART}")
_YEAR_LAST = re.compile(rf"{_PART}\.?[-/ ]{_YEAR}")
_SEVERAL_OFFSETS = "several offsets"
_SERIAL = re.compile(r"\d{5}([.,]\d+)?")
_SERIAL_ADVICE = "that is a spreadsheet's serial number for a day; format the column as dates"
_SHORT_DATE = re.compile(r"(\d\d)([/.-])(\d\d)\2(\d\d)")
_USUAL_DAYS = {1, 15, 28, 29, 30, 31}  # Monthly figures are dated on one of these.
_YEARS_AHEAD = 10  # Two-digit years whose middle lies further ahead belong to the last century.


@storable("date_style")
@dataclass(frozen=True)
class DateStyle:
    """A `strptime` pattern. ISO 8601 is always understood as well.

    `zone` is that of training's timestamps, and later ones without a zone are taken to be in it.
    Where training had no zone, a time is what its own clock showed. Two-digit years lie in the
    hundred years from `first_year`.
    """

    pattern: str = "ISO8601"
    zone: str | None = None
    first_year: int = 1969

    def read(self, values: pd.Series) -> Floats:
        """Seconds since 1970, in UTC where there is a zone."""
        if isinstance(values.dtype, pd.PeriodDtype):
            values = values.dt.to_timestamp()
        if types.is_datetime64_any_dtype(values):
            times = pd.to_datetime(values)
            if times.dt.tz is None:
                return self._from_clock(times, values)
            return _seconds(times if self.zone else times.dt.tz_localize(None))
        codes, texts = distinct(values)
        clock, offsets = self.parse(texts)
        if clock.isna().any():
            first = int(clock.isna().argmax())
            advice = _SERIAL_ADVICE if _SERIAL.fullmatch(texts[first]) else ""
            refuse("dates", values, codes == first, advice)
        is_zoned = ~np.isnan(offsets) & (self.zone is not None)
        seconds = self._from_clock(clock.mask(is_zoned), values)
        return np.append(np.where(is_zoned, _seconds(clock) - offsets, seconds), np.nan)[codes]

    def as_times(self, values: pd.Series) -> pd.DatetimeIndex:
        times = pd.to_datetime(self.read(values), unit="s", utc=self.zone is not None).round("us")
        return times if self.zone in (None, _SEVERAL_OFFSETS) else times.tz_convert(self.zone)

    def parse(self, texts: list[str]) -> tuple[pd.Series, Floats]:
        """What each text's clock shows, and its offset from UTC in seconds, or NaN."""
        if self.pattern == _PERIODS:
            return DateStyle().parse([_period_start(text) or text for text in texts])
        cells, offsets = _without_offsets(texts)
        own, iso = (
            pd.to_datetime(cells, format=pattern, errors="coerce", utc=True).dt.tz_localize(None)
            for pattern in (re.sub(" ?(%z|%Z|Z)$", "", self.pattern), "ISO8601")
        )
        own, iso = own.dt.as_unit("us"), iso.dt.as_unit("us")
        if "%y" in self.pattern:
            centuries = (own.dt.year - self.first_year) // 100
            for moved in set(centuries.dropna()) - {0}:
                own = own.mask(centuries == moved, own - pd.DateOffset(years=100 * int(moved)))
        return own.fillna(iso), offsets

    def _from_clock(self, clock: pd.Series, values: pd.Series) -> Floats:
        if self.zone is None or clock.isna().all():
            return _seconds(clock)
        if self.zone == _SEVERAL_OFFSETS:
            raise ValueError(
                f"column {values.name!r} was fitted on times with several offsets from UTC, so "
                f"{clock.dropna().iloc[0]} needs one too, such as -05:00"
            )
        earlier = np.ones(len(clock), dtype=bool)
        return _seconds(clock.dt.tz_localize(self.zone, earlier, nonexistent="shift_forward"))


def date_style(values: pd.Series, dialect: Dialect) -> DateStyle | None:
    """How the column writes dates, or None if it holds something else."""
    if types.is_datetime64_any_dtype(values):
        return DateStyle(zone=_zone_of(pd.to_datetime(values)))
    if isinstance(values.dtype, pd.PeriodDtype):
        return DateStyle()
    texts = distinct(values)[1]
    probes = texts[:: max(len(texts) // 10, 1)]
    patterns = sorted({pattern for text in probes for pattern in _patterns(text)})
    if dialect.day_first is None and (year_first := _year_first(texts)):
        patterns = [year_first]
    readings = {pattern: _seconds(DateStyle(pattern).parse(texts)[0]) for pattern in patterns}
    shares = {pattern: np.mean(~np.isnan(seconds)) for pattern, seconds in readings.items()}
    best = [pattern for pattern in patterns if shares[pattern] == max(shares.values()) >= 0.8]
    if any(not np.array_equal(readings[best[0]], readings[p], equal_nan=True) for p in best):
        if dialect.day_first is None:
            raise ValueError(
                f"column {values.name!r} holds dates such as {texts[-1]!r}, which read day "
                "first or month first; pass --day-first or --month-first (in Python, "
                "dubio.Dialect(day_first=...))"
            )
        best.sort(key=lambda own: (own.find("%d") < own.find("%m")) != dialect.day_first)
    if not best:
        return None
    clock, offsets = DateStyle(best[0]).parse(texts)
    return DateStyle(best[0], _zone_at(offsets), _first_year(clock.dropna().dt.year.to_numpy()))


def _year_first(texts: list[str]) -> str | None:
    """The pattern of dates such as 24/03/17, if their last numbers run through a month's days."""
    if not texts or not (shape := _SHORT_DATE.fullmatch(texts[0])):
        return None
    parts = [found.groups() for found in map(_SHORT_DATE.fullmatch, texts) if found]
    firsts, middles, lasts = ({int(own[i]) for own in parts} for i in (0, 2, 3))
    are_days = max(lasts) <= 31 and min(lasts) > 0 and len(lasts) > max(2 * len(firsts), 12)
    if not are_days or max(middles) > 12 or len(middles) == 1 or firsts <= _USUAL_DAYS:
        return None
    return shape[2].join(["%y", "%m", "%d"])


def _zone_of(times: pd.Series) -> str | None:
    """The zone's name, or else its offset. `str` of a zone is not always something to read back."""
    zone = times.dt.tz
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or _zone_at(_seconds(times.dt.tz_localize(None)) - _seconds(times))


def _zone_at(offsets: Floats) -> str | None:
    minutes = np.unique((offsets[~np.isnan(offsets)] / 60).round()).astype(int).tolist()
    if len(minutes) != 1:
        return _SEVERAL_OFFSETS if minutes else None
    return "{}{:02}:{:02}".format("-" if minutes[0] < 0 else "+", *divmod(abs(minutes[0]), 60))


def _first_year(years: Positions) -> int:
    """The century that is centred on the shortest run of years that these digits can mean."""
    digits = np.unique(years % 100)
    gaps = np.diff(digits, append=digits[0] + 100)
    start, length = int(digits[(gaps.argmax() + 1) % len(digits)]), 100 - int(gaps.max())
    latest_middle = date.today().year + _YEARS_AHEAD
    middle = latest_middle - (latest_middle - start - length // 2) % 100
    return middle - 49


def _without_offsets(texts: list[str]) -> tuple[pd.Series, Floats]:
    whole = pa.array(texts, pa.string())
    found = compute.extract_regex(whole, _OFFSET)
    clock = compute.coalesce(compute.struct_field(found, "clock"), whole)
    codes, names = pd.factorize(compute.struct_field(found, "offset").to_numpy(False))
    seconds = [_offset_seconds(name) for name in names]
    return pd.Series(clock.to_numpy(False), dtype=object), np.array([*seconds, np.nan])[codes]


def _offset_seconds(name: str) -> float:
    digits = re.sub(r"\D", "", name).ljust(4, "0")
    return (3600 * int(digits[:2]) + 60 * int(digits[2:])) * (-1 if name[0] == "-" else 1)


def timestamps(values: pd.Series, dialect: Dialect) -> Floats:
    """Numbers or dates, as numbers that put the rows in order."""
    style = number_style(values, dialect) or date_style(values, dialect)
    times = None if style is None else style.read(values)
    if times is None or np.isnan(times).any():
        raise ValueError(f"{values.name!r} orders the rows, so each needs a number or a date in it")
    return times


def _period_start(text: str) -> str | None:
    """The first day of a month, quarter or ISO week, as in Jan 2021, Q1 2021 or 2021-W05."""
    found = _YEAR_FIRST.fullmatch(text.casefold()) or _YEAR_LAST.fullmatch(text.casefold())
    if found is None:
        return None
    year, part = int(found["year"]), found["part"]
    try:
        if part[:3] in MONTHS:
            return date(year, MONTHS.index(part[:3]) + 1, 1).isoformat()
        number = int(part.lstrip("qwm"))
        if part[0] == "w":
            return date.fromisocalendar(year, number, 1).isoformat()
        return date(year, 3 * number - 2 if part[0] == "q" else number, 1).isoformat()
    except ValueError:
        return None


def _patterns(text: str) -> list[str]:
    if not re.fullmatch(r"\d{4}-\d\d", text) and _period_start(text):
        return [_PERIODS]
    if re.match(r"\d{4}-\d\d(-\d\d|$)", text):
        return ["ISO8601"]
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", text):
        return ["%b-%y"]
    # pandas guesses no two-digit years, so it is shown four.
    long = re.sub(r"^(\d{1,2}([/.-])\w{1,3}\2)(\d\d)(?!\d)", r"\g<1>20\3", text)
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(long, dayfirst=first) for first in (False, True)}
    dated = (p for p in guesses if p and "%Y" in p and re.search("%[mbB]", p))
    usual = (p for p in dated if not re.match("%Y.%d", p))
    return [pattern if long == text else pattern.replace("%Y", "%y") for pattern in usual]


def _seconds(times: pd.Series) -> Floats:
    instants = pd.to_datetime(times, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.where(np.isnat(instants), np.nan, instants.astype(np.int64) / 1e6)
