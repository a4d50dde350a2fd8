"""Dates as people type them, in either order."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from dubio._base.arrays import Floats
from dubio.files.cells import Dialect, distinct, number_style, refuse
from dubio.storage import storable


@storable("date_style")
@dataclass(frozen=True)
class DateStyle:
    """A `strptime` pattern. ISO 8601 is always understood as well.

    `zone` is that of training's timestamps. Later ones without a zone are taken to be in it.
    """

    pattern: str = "ISO8601"
    zone: str | None = None

    def read(self, values: pd.Series) -> Floats:
        """Seconds since 1970, in UTC where a zone is given."""
        if isinstance(values.dtype, pd.PeriodDtype):
            values = values.dt.to_timestamp()
        if types.is_datetime64_any_dtype(values):
            times = pd.to_datetime(values)
            if self.zone is not None and times.dt.tz is None:
                earlier = np.ones(len(times), dtype=bool)
                times = times.dt.tz_localize(self.zone, earlier, nonexistent="shift_forward")
            return _seconds(times)
        codes, texts = distinct(values)
        seconds = self.parse(texts)
        if np.isnan(seconds).any():
            refuse("dates", values, codes == np.isnan(seconds).argmax())
        return np.append(seconds, np.nan)[codes]

    def parse(self, texts: list[str]) -> Floats:
        cells = pd.Series(texts, dtype=object)
        own, iso = (
            _seconds(pd.to_datetime(cells, format=pattern, errors="coerce", utc=True))
            for pattern in (self.pattern, "ISO8601")
        )
        return np.where(np.isnan(own), iso, own)


def date_style(values: pd.Series, dialect: Dialect) -> DateStyle | None:
    """How the column writes dates, or None if it holds something else."""
    if types.is_datetime64_any_dtype(values):
        return DateStyle(zone=values.dt.tz and str(values.dt.tz))
    if isinstance(values.dtype, pd.PeriodDtype):
        return DateStyle()
    texts = distinct(values)[1]
    probes = texts[:: max(len(texts) // 10, 1)]
    patterns = sorted({pattern for text in probes for pattern in _patterns(text)})
    readings = {pattern: DateStyle(pattern).parse(texts) for pattern in patterns}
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
    return DateStyle(best[0]) if best else None


def timestamps(values: pd.Series, dialect: Dialect) -> Floats:
    """Numbers or dates, as numbers that put the rows in order."""
    style = number_style(values, dialect) or date_style(values, dialect)
    times = None if style is None else style.read(values)
    if times is None or np.isnan(times).any():
        raise ValueError(f"{values.name!r} orders the rows, so each needs a number or a date in it")
    return times


def _patterns(text: str) -> list[str]:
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
