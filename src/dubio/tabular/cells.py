"""Cells as people type them: gaps, numbers with signs and separators, dates in either order.

Each distinct value is read once, so the cost follows the distinct values and not the rows.
"""

import re
import unicodedata
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from dubio.storage import storable

Floats = NDArray[np.float64]

_GAPS = {"", "?", "-", "--", ".", "n/a", "#n/a", "na", "n.a.", "nan", "nat", "<na>", "null"}
_GAPS_AMONG_NUMBERS = _GAPS | {"none", "missing", "unknown", "#div/0!", "#value!", "#num!", "#ref!"}
_TRUTH = {"true": "1", "false": "0"}
_UNITS = re.compile(r"[$€£¥₹%]")
_NUMBER = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}(,\d\d)*(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)(e[+-]?\d+)?"),
}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_CLOCK = re.compile(r"(\d{1,2})([:.])(\d\d)(?:\2(\d\d))?")
_SAMPLE = 2000


@storable
@dataclass(frozen=True)
class Dialect:
    """How to settle what cells of text leave open.

    Args:
        decimal: The decimal mark, "." or ",". By default the table's own numbers tell.
        day_first: Whether 03/04/2020 is in April. By default the column's other dates tell.
        missing: Values that stand for a gap, such as -200.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be '.' or ','; got {self.decimal!r}")
        if not isinstance(self.missing, list | tuple):
            raise TypeError(f"missing must be a list of values; got {self.missing!r}")

    def settled(self, frame: pd.DataFrame) -> Self:
        return replace(self, decimal=self.decimal or decimal_mark(frame))

    def blanked(self, values: pd.Series) -> pd.Series:
        """With a gap for each text that stands for one. Numbers are compared once they are read."""
        if not self.missing or types.is_numeric_dtype(values):
            return values
        codes, texts = keys(values)
        return values.mask(np.isin(texts, keys(pd.Series(self.missing, dtype=object))[1])[codes])


def decimal_mark(frame: pd.DataFrame) -> str | None:
    """The decimal mark, if some column can be read with only one and no column disagrees."""
    votes = set()
    for name in frame.columns[[dtype.kind in "OU" for dtype in frame.dtypes]]:
        texts = distinct(frame[name].iloc[:: max(len(frame) // 200, 1)])[1]
        marks = [mark for mark in ".," if all(_number(text, mark) is not None for text in texts)]
        votes.update(marks if len(marks) == 1 else [])
    return votes.pop() if len(votes) == 1 else None


def reads_two_ways(values: pd.Series) -> str | None:
    """A cell such as 1,234, if the whole column suits either decimal mark."""
    readings = [(text, _number(text, "."), _number(text, ",")) for text in distinct(values)[1]]
    if any(None in reading for reading in readings):
        return None
    return next((text for text, one, other in readings if abs(one - other) > 0), None)  # type: ignore[operator]


def zero_padded(values: pd.Series) -> bool:
    """Whether the column holds codes such as 007."""
    return values.dtype.kind in "OU" and any(re.fullmatch(r"0\d+", t) for t in distinct(values)[1])


def is_number(text: str) -> bool:
    return any(_number(text, mark) is not None for mark in ".,")


def distinct(values: pd.Series) -> tuple[NDArray[np.intp], list[str]]:
    """Each row's position among the distinct texts, or -1 for a gap; and those texts."""
    try:
        codes, uniques = pd.factorize(values)
    except TypeError:
        raise TypeError(
            f"column {values.name!r} holds lists or dicts: each argument must be a string, "
            "a number, a date or a gap"
        ) from None
    texts = [_text(value) for value in uniques.tolist()]
    kept = np.array([text.casefold() not in _GAPS for text in texts] + [False])
    position = np.where(kept, kept.cumsum() - 1, -1)
    return position[codes], [text for text, keep in zip(texts, kept, strict=False) if keep]


def keys(values: pd.Series, *, exact_case: bool = False) -> tuple[NDArray[np.intp], list[str]]:
    """Like `distinct`, but 3, 3.0 and " 3" are one key, as are "Red" and "red". The last is ""."""
    codes, texts = distinct(values)
    folded = (unicodedata.normalize("NFKC", t if exact_case else t.casefold()) for t in texts)
    folded = (re.sub(r"^(-?\d+)\.0+$|(?<=[^\W\d]{3})\.$", r"\1", text) for text in folded)
    return codes, [_TRUTH.get(key, key) for key in folded] + [""]


def case_matters(values: pd.Series) -> bool:
    """Whether short codes differ by case alone, as the genotypes AA, Aa and aa do."""
    texts = set(distinct(values)[1])
    folded = {text.casefold() for text in texts}
    short = all(len(text) <= 2 for text in texts) and not folded <= {"m", "f", "y", "n", "no"}
    return short and len(folded) < len(texts)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if not isinstance(value, str | Real | Decimal | np.generic | date | time | pd.Period):
        raise TypeError(
            f"a cell holds {value!r}: each argument must be a string, a number or a date"
        )
    return " ".join(str(value).split())


@storable
@dataclass(frozen=True)
class NumberStyle:
    decimal: str = "."
    missing: list[float] = field(default_factory=list)

    def read(self, values: pd.Series, decimal: str | None = None) -> Floats:
        """`decimal` is the mark that the rest of this table uses, which may not be training's."""
        decimal = decimal or self.decimal
        numbers = _plain_numbers(values, decimal)
        if numbers is None:
            codes, texts = distinct(values)
            parsed = [_number(text, decimal) for text in texts]
            if None in parsed:
                other = [_number(text, "," if decimal == "." else ".") for text in texts]
                parsed = parsed if None in other else other
            if None in parsed:
                _refuse("numbers", values, codes == parsed.index(None))
            numbers = np.array([*parsed, np.nan], dtype=float)[codes]
        if np.isinf(numbers).any():
            row = values.index[int(np.isinf(numbers).argmax())]
            raise ValueError(
                f"column {values.name!r} holds an infinite value (inf) in row {row + 1}"
            )
        return (
            np.where(np.isin(numbers, self.missing), np.nan, numbers) if self.missing else numbers
        )


def number_style(values: pd.Series, dialect: Dialect) -> NumberStyle | None:
    """How the column writes numbers, or None if it holds something else."""
    sentinels = [
        _number(str(value), "," if "," in str(value) else ".") for value in dialect.missing
    ]
    missing = [number for number in sentinels if number is not None]
    if _plain_numbers(values, dialect.decimal or ".") is not None:
        return NumberStyle(dialect.decimal or ".", missing)
    if types.is_datetime64_any_dtype(values):
        return None
    codes, texts = distinct(values)
    sample = texts[:: max(len(texts) // _SAMPLE, 1)]
    hits = {mark: [_number(text, mark) is not None for text in sample] for mark in ".,"}
    decimal = max((dialect.decimal or ".", ".", ","), key=lambda mark: sum(hits[mark]))
    numeric = [text for text, hit in zip(sample, hits[decimal], strict=True) if hit]
    numeric = [text for text in numeric if text.casefold() not in _GAPS_AMONG_NUMBERS]
    if all(hits[decimal]) and (numeric or not texts):
        return NumberStyle(decimal, missing)
    # A few words among many numbers are slips, which reading then names. Few numbers are codes.
    readable = np.array([*hits[decimal], False])
    share = readable[codes].sum() / (codes >= 0).sum() if sample == texts else readable.mean()
    slips = share >= 0.97 or (share >= 0.8 and len(numeric) > 10 and readable[:-1].mean() >= 0.8)
    return NumberStyle(decimal, missing) if numeric and slips else None


def _plain_numbers(values: pd.Series, decimal: str) -> Floats | None:
    if types.is_complex_dtype(values):
        raise ValueError(
            f"Complex data not supported: column {values.name!r} holds complex numbers"
        )
    numbers: Floats | None = None
    if types.is_timedelta64_dtype(values):
        values = values.dt.total_seconds()
    if types.is_numeric_dtype(values):
        numbers = values.to_numpy(dtype=float, na_value=np.nan)
    elif types.infer_dtype(values) in ("floating", "integer", "mixed-integer-float", "decimal"):
        numbers = values.where(values.notna(), np.nan).to_numpy(dtype=float)
    elif decimal == "." and isinstance(values.dtype, pd.ArrowDtype | pd.StringDtype):
        with suppress(ValueError, TypeError, NotImplementedError):
            cast = values.astype("string[pyarrow]").replace("", None).astype("float64[pyarrow]")
            numbers = cast.to_numpy(dtype=float, na_value=np.nan)
    return numbers


def _number(text: str, decimal: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).casefold()
    if text in _GAPS_AMONG_NUMBERS:
        return np.nan
    if text.lstrip("+-") in ("inf", "infinity"):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        hours, mark, minutes, seconds = clock.groups()
        if mark == ":" or seconds:
            return int(hours) + int(minutes) / 60 + int(seconds or 0) / 3600
    text = _SPACED_THOUSANDS.sub("", _UNITS.sub("", _TRUTH.get(text, text)).strip())
    text = re.sub(r"^\((.*)\)$", r"-\1", text).replace("\u2212", "-").replace("- ", "-")
    if not _NUMBER[decimal].fullmatch(text):
        return None
    return float(text.replace("," if decimal == "." else ".", "").replace(",", "."))


@storable
@dataclass(frozen=True)
class DateStyle:
    """A `strptime` pattern. ISO 8601 is always understood as well."""

    pattern: str = "ISO8601"

    def read(self, values: pd.Series) -> Floats:
        """Seconds since 1970, in UTC where a zone is given."""
        if types.is_datetime64_any_dtype(values):
            return _seconds(values)
        codes, texts = distinct(values)
        seconds = self.parse(texts)
        if np.isnan(seconds).any():
            _refuse("dates", values, codes == np.isnan(seconds).argmax())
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
        best.sort(
            key=lambda pattern: (pattern.find("%d") < pattern.find("%m")) != dialect.day_first
        )
    return DateStyle(best[0]) if best else None


def _patterns(text: str) -> list[str]:
    if re.match(r"\d{4}-\d\d(-\d\d|$)", text):
        return ["ISO8601"]
    # pandas guesses no two-digit years, so it is shown four.
    long = re.sub(r"^(\d{1,2}([/.-])\w{1,3}\2)(\d\d)(?!\d)", r"\g<1>20\3", text)
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(long, dayfirst=first) for first in (False, True)}
    dated = (p for p in guesses if p and "%Y" in p and re.search("%[mbB]", p))
    usual = (p for p in dated if not re.match("%Y.%d", p))
    return [pattern if long == text else pattern.replace("%Y", "%y") for pattern in usual]


def _seconds(times: pd.Series) -> Floats:
    moments = pd.to_datetime(times, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.where(np.isnat(moments), np.nan, moments.astype(np.int64) / 1e6)


def _refuse(kind: str, values: pd.Series, bad: NDArray[np.bool_]) -> NoReturn:
    row, cell = values.index[int(bad.argmax())] + 1, str(values[bad].iloc[0])
    raise ValueError(
        f"column {values.name!r} holds {kind}, but row {row} has {cell[:40]!r}; "
        "correct or empty that cell, or fit with the column named as categorical"
    )
