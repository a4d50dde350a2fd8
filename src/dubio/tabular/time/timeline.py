"""When each row is, and which series it belongs to, read from a few of its columns."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio._base.arrays import Floats
from dubio.files import cells
from dubio.files.dates import MONTHS, DateStyle
from dubio.files.table import Table
from dubio.storage import storable
from dubio.tabular.time.calendar import SECONDS_A_DAY, YEAR, days_of

END_MARGIN = 0.25  # Steps. The end lies past the last time, so that rounding cannot decide.
_MAX_LEAP = 3  # Spans of the training rows.
# The days in one unit of a part, and the value at which it starts.
_UNITS = {"week": (7, 1), "day": (1, 1), "hour": (1 / 24, 0), "minute": (1 / 1440, 0)}


@storable("timeline.source")
@dataclass(frozen=True)
class Source:
    """A column, read from the encoder's `cell` or else from its text: as a value, or as a key.

    The dates that index a frame are a source too.
    """

    name: str
    cell: int | None
    reading: Literal["value", "key", "index"] = "value"

    def parse(self, values: pd.Series) -> Floats:
        codes, keys = cells.keys(values)
        read = _hashed if self.reading == "key" else _value
        return np.array([*map(read, keys)], dtype=float)[codes]


@storable("timeline")
@dataclass(frozen=True, eq=False)
class Timeline:
    """`parts` names the role of each column that tells the time. It is empty if none does.

    Times are days since 1970, or the values of a part whose role is "number". Training covered
    a `span` that ended before `end`, and its times lay a `step` apart.
    """

    parts: dict[str, Source]
    series: list[Source]
    end: float = math.inf
    step: float = 1.0
    span: float = 0.0

    @property
    def sources(self) -> list[Source]:
        return [*self.parts.values(), *self.series]

    def stamps(self, table: Table, read: Tensor) -> Tensor:
        """One column for each of the `sources`. `read` holds the encoder's cells."""
        columns, frame = [], table.frame
        for source in self.sources:
            if source.cell is not None:
                columns.append(read[:, source.cell])
            elif source.reading == "index" and table.dates is not None:
                columns.append(torch.tensor(DateStyle().read(table.dates.loc[frame.index])))
            elif source.reading != "index" and source.name in frame:
                columns.append(torch.from_numpy(source.parse(frame[source.name])))
            else:
                columns.append(read.new_full([len(read)], math.nan))
        return torch.stack(columns, 1)

    def times(self, stamps: Tensor) -> Tensor:
        """NaN for a row with no date or year."""
        parts = dict(zip(self.parts, stamps.unbind(1), strict=False))
        times = _start_of(parts)
        for role, (unit, first) in _UNITS.items():
            if role in parts:
                passed = parts[role].where(~parts[role].isnan(), first) - first
                times = times + passed * times.new_tensor(unit)
        return times

    def steps(self, stamps: Tensor) -> Tensor:
        """How far each row lies past the end of training."""
        times = self.times(stamps)
        return (times - times.new_tensor(self.end)) / times.new_tensor(self.step)

    def is_within(self, times: Tensor) -> Tensor:
        """Whether each is among the training times, and so is no gap or slip."""
        return (times < self.end) & (times > self.end - self.span - self.step)

    def keys(self, stamps: Tensor) -> Tensor:
        """One number for each series. Rows that name none are a series too."""
        keys = torch.zeros_like(stamps[:, 0])
        for values in stamps.unbind(1)[len(self.parts) :]:
            keys = keys * keys.new_tensor(math.pi) + values.where(~values.isnan(), -1)
        return keys

    def as_moments(self, times: Floats) -> NDArray[np.generic]:
        """As dates, unless the times are plain numbers."""
        if "number" in self.parts:
            return times
        return (times * SECONDS_A_DAY).round().astype("datetime64[s]")

    def label(self, time: float) -> str:
        if "number" in self.parts:
            return f"{time:.6g}"
        unit = "Y" if list(self.parts) == ["year"] else "D"
        return str(self.as_moments(np.array(time)).astype(f"datetime64[{unit}]"))

    def describe(self) -> str:
        """Its columns, and the last time in training."""
        clock = ", ".join(source.name for source in self.parts.values())
        series = " and ".join(source.name for source in self.series)
        last = self.label(self.end - self.step * END_MARGIN)
        return f"{clock}, up to {last}" + (f", with a series for each {series}" if series else "")

    def check_no_leap(self, steps: Tensor) -> None:
        """A date far beyond all others is more likely mistyped than real."""
        times = steps.sort().values * self.step + self.end
        allowed = _MAX_LEAP * self.span + (0 if "number" in self.parts else YEAR)
        if (leaps := times.diff() > allowed).any():
            before, after = (self.label(float(own[leaps][0])) for own in (times[:-1], times[1:]))
            raise ValueError(
                f"a row is dated {after}, far beyond {before}, the time before it; correct the "
                "date or, if it is right, fit the model again"
            )


def _start_of(parts: dict[str, Tensor]) -> Tensor:
    """Of the day, month, quarter or year that the parts name."""
    if "number" in parts:
        return parts["number"].contiguous()
    if "seconds" in parts:
        return parts["seconds"] / SECONDS_A_DAY
    if "digits" in parts:  # As in 20240317 or 202403.
        digits = parts["digits"].where(parts["digits"] > 1e6, parts["digits"] * 100 + 1)
        months = ((digits + 0.5) / 100).floor()
        year = ((months + 0.5) / 100).floor()
        return days_of(year, months - 100 * year, digits - 100 * months)
    year = parts["year"].floor()
    month = first = torch.ones_like(year)
    if "month" in parts or "quarter" in parts:
        month = parts["month"] if "month" in parts else 3 * parts["quarter"] - 2
        month = month.where(~month.isnan(), 7)
    return days_of(year, month, first) + (parts["year"] - year) * year.new_tensor(YEAR)


def _value(key: str) -> float:
    """A number, a month's name, or a quarter such as Q3."""
    if key[:3] in MONTHS:
        return MONTHS.index(key[:3]) + 1
    number = cells.parse_number(key.removeprefix("q"), ".") if key else None
    return math.nan if number is None else number


def _hashed(key: str) -> float:
    digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=5).digest()
    return int.from_bytes(digest) if key else math.nan
