"""Which of a table's columns tell the time."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from dubio._base.arrays import Floats
from dubio.files.table import Table
from dubio.tabular.features.columns import Date, Text
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.identifiers import YEARS
from dubio.tabular.time.calendar import SECONDS_A_DAY
from dubio.tabular.time.series import series_of
from dubio.tabular.time.timeline import END_MARGIN, Source, Timeline

# Each role's words, and the range of its values.
_ROLES = {
    "year": ("year|yr|jahr|ano|año|anno|annee|année|jaar|år", *YEARS),
    "month": ("month|mnth|mon|mo|monat|mes|mois|maand", 1, 12),
    "quarter": ("quarter|qtr|q", 1, 4),
    "week": ("week|wk|woche|weekofyear", 1, 53),
    "day": ("day|dom|doy|tag|dia|jour|dag|dayofyear|dayofmonth", 1, 366),
    "hour": ("hour|hr|time|stunde|hora|heure|uhrzeit", 0, 24),
    "minute": ("minute|min", 0, 59),
}
_FILLERS = {"of", "the", "no", "num", "number", "date", "calendar"}
_DATE_WORDS = re.compile("date|day|time|month|period|^(ds|dt|ts|ym)$")
_PART_WORDS = re.compile(rf"year|\b(yr|({'|'.join(own[0] for own in _ROLES.values())})\b)")
_ORIGIN_WORDS = re.compile("birth|born|dob|built|founded|expir")  # They do not say when a row is.
_LATER_WORDS = re.compile(r"\b(end|due|until|next|last|modified|updated|exported|closed)")
_PLAIN_NAME = re.compile("date|time|date ?time|time ?stamp|day|week|month|period|ds")
_OUT_OF_ORDER = 0.1  # The share of rows that may step back in time, as a panel's series do.
# A few rows this far beyond all others, in spans and in the largest other gaps, are slips.
_SLIP_SPANS, _SLIP_GAPS, _SLIP_ROWS, _SLIP_SHARE = 0.1, 5, 2, 0.002
_EPOCH_SECONDS = (3e8, 4e9)
_MIN_TIMES, _MIN_ROWS, _MIN_DATED_SHARE = 3, 20, 0.5


@dataclass(frozen=True, eq=False)
class _Column:
    source: Source
    values: Floats
    words: list[str]
    is_date: bool

    def has_role(self, role: str) -> bool:
        pattern, low, high = _ROLES[role]
        is_named = any(re.fullmatch(pattern, word) for word in self.words)
        if role == "year":  # The values say most, so the name may run on.
            is_named |= any(re.search("year|^yr", word) for word in self.words)
        is_within = low <= self.values.min() and self.values.max() <= high
        is_weekday = role == "day" and self.values.max() <= 7
        return is_named and is_within and not is_weekday and not self.is_date

    def subject(self, role: str) -> set[str]:
        """What its name says beside its role, such as "sold"."""
        others = (word for word in self.words if not re.fullmatch(_ROLES[role][0], word))
        return set(others) - _FILLERS - set(_ROLES)


def timeline_of(
    table: Table, encoder: Encoder, read: Tensor, time: str | None, unit: str | None
) -> Timeline | None:
    """`time` names the column of times, and `unit` that of the series, if they are known."""
    frame = table.frame
    columns = _candidates(frame, encoder, read, time)
    firsts = (own for own in columns if time in (None, own.source.name))
    clocks = [_parts_from(own, columns, own.source.name == time) for own in firsts]
    if table.dates is not None and time is None:
        clocks.append({"seconds": Source("the index", None, "index")})
    dated = [own for parts in clocks if parts and (own := _measured(parts, table, read))]
    timeline, times = max(dated, key=_likeliness, default=(Timeline({}, []), None))
    if unit is not None:
        timeline = replace(timeline, series=[Source(unit, None, "key")])
    elif times is not None:
        timeline = replace(timeline, series=series_of(frame, encoder, read, timeline, times))
    return timeline if timeline.sources else None


def _likeliness(clock: tuple[Timeline, Tensor]) -> tuple[bool, bool, bool, float]:
    """Of being the time of the row itself. The latest of its past dates is nearest its outcome."""
    timeline, times = clock
    source = next(iter(timeline.parts.values()))
    name, moves = " ".join(_words(source.name)), times[~times.isnan()].diff()
    is_plain = source.reading == "index" or bool(_PLAIN_NAME.fullmatch(name))
    is_ordered = bool(min((moves < 0).sum(), (moves > 0).sum()) <= _OUT_OF_ORDER * len(moves))
    return not _LATER_WORDS.search(name), is_plain, is_ordered, float(times.nanmedian())


def names_a_part(name: str) -> bool:
    """Whether it is plainly the name of a year, a season or the like."""
    pattern = "|".join(
        ["season", *(_ROLES[role][0] for role in ("year", "month", "quarter", "week"))]
    )
    return any(re.fullmatch(f"(?:{pattern})s?", word) for word in _words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _candidates(
    frame: pd.DataFrame, encoder: Encoder, read: Tensor, time: str | None
) -> list[_Column]:
    cells = {lead.column.name: lead.cell for lead in encoder.leads if lead.position is not None}
    found = []
    for column in encoder.columns:
        words = _words(column.name)
        name, source = " ".join(words), Source(column.name, cells.get(column.name))
        is_date = isinstance(column, Date)
        is_likely = is_date or _DATE_WORDS.search(name) or _PART_WORDS.search(name)
        if column.name != time and (_ORIGIN_WORDS.search(name) or not is_likely):
            continue
        if source.cell is None:
            values = source.parse(frame[column.name])
        else:
            values = read[:, source.cell].numpy()
        known = values[~np.isnan(values)]
        if len(known) > _MIN_DATED_SHARE * len(values) and not isinstance(column, Text):
            found.append(_Column(source, known, words, is_date))
    return found


def _parts_from(first: _Column, columns: list[_Column], is_chosen: bool) -> dict[str, Source]:
    """The clock that starts with this column, and takes each finer part that the table has."""
    values = first.values
    is_epoch = _EPOCH_SECONDS[0] < values.min() and values.max() < _EPOCH_SECONDS[1]
    if first.is_date or (is_epoch and _DATE_WORDS.search(" ".join(first.words))):
        parts = {"seconds": first.source}
        seconds = np.unique(values)
        has_hours = len(seconds) > 1 and np.diff(seconds).min() < 0.9 * SECONDS_A_DAY
        finer = [] if has_hours else [["hour"], ["minute"]]
    elif _are_date_digits(values):
        parts, finer = {"digits": first.source}, [["hour"], ["minute"]] if values[0] > 1e6 else []
    elif first.has_role("year"):
        parts = {"year": first.source}
        finer = [["month", "quarter", "week"], ["day"], ["hour"], ["minute"]]
    else:
        return {"number": first.source} if is_chosen else {}
    subject = first.subject("year")
    for roles in finer:
        matches = (
            (role, own.source)
            for role in roles
            for own in columns
            if own.has_role(role)
            and own.subject(role) <= subject
            and own.source not in parts.values()
        )
        role, source = next(matches, (None, None))
        if role is not None and source is not None:
            parts[role] = source
        if (role is None and "month" not in roles) or role in ("quarter", "week"):
            break
    return parts


def _are_date_digits(values: Floats) -> bool:
    """As in 20240317 or 202403."""
    months, days = np.divmod(values, 100) if values.min() > 1e6 else (values, np.ones(1))
    years, months = np.divmod(months, 100)
    ranges = (years, *YEARS), (months, 1, 12), (days, 1, 31)
    return all(
        low <= own.min() and own.max() <= high and not (own % 1).any() for own, low, high in ranges
    )


def _measured(
    parts: dict[str, Source], table: Table, read: Tensor
) -> tuple[Timeline, Tensor] | None:
    """With its end and step, and each row's time. None if that is too little to forecast from."""
    timeline = Timeline(parts, [])
    times = timeline.times(timeline.stamps(table, read))
    distinct = _without_slips(times[~times.isnan()].sort().values).unique()
    if len(distinct) < _MIN_TIMES or (~times.isnan()).sum() < _MIN_ROWS:
        return None
    step = float(distinct.diff().median())
    end, span = float(distinct[-1]) + END_MARGIN * step, float(distinct[-1] - distinct[0])
    return replace(timeline, end=end, step=step, span=span), times


def _without_slips(ordered: Tensor) -> Tensor:
    """One mistyped year would put the end of training, or its start, far from where it is."""
    if len(ordered) < _MIN_ROWS:
        return ordered
    count = max(_SLIP_ROWS, int(_SLIP_SHARE * len(ordered)))
    inner = ordered[count:-count]
    allowed = max(_SLIP_SPANS * float(inner[-1] - inner[0]), _SLIP_GAPS * float(inner.diff().max()))
    return ordered[(ordered >= inner[0] - allowed) & (ordered <= inner[-1] + allowed)]
