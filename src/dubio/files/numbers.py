"""Columns of numbers: how one writes them, and what they are."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
from pandas.api import types

from dubio._base.arrays import Booleans, Floats, Positions
from dubio.files import units
from dubio.files.cells import GAPS_AMONG_NUMBERS, Dialect, distinct, parse_number, refuse
from dubio.files.units import Unit
from dubio.storage import storable

_DOTTED_DATE = re.compile(r"(?!00)[0-3]?\d\.(0?[1-9]|1[0-2])\.\d\d")
# Distinct texts that decide a column's style. Reading then checks every cell against it.
_SAMPLE = 2000
# Words are slips in a column of numbers if this share of its cells are numbers, or the second
# share where it has many different numbers. Otherwise the numbers are taken for codes.
_NEARLY_ALL, _MOST, _MANY_NUMBERS = 0.97, 0.8, 10


def settled(dialect: Dialect, frame: pd.DataFrame) -> Dialect:
    return replace(dialect, decimal=dialect.decimal or decimal_mark(frame))


def decimal_mark(frame: pd.DataFrame, names: Collection[str] | None = None) -> str | None:
    """The decimal mark, if some column can be read with only one and no column disagrees."""
    votes: set[str] = set()
    for name in frame.columns[[dtype.kind in "OU" for dtype in frame.dtypes]]:
        if names is not None and name not in names:
            continue
        sample = frame[name].iloc[:: max(len(frame) // 200, 1)]
        if "." in votes and _plain_numbers(sample, ".") is not None:
            continue  # It could only agree, and looking closely is slow.
        texts = _texts(sample)[1]
        marks = [
            mark for mark in ".," if all(parse_number(text, mark) is not None for text in texts)
        ]
        votes.update(marks if len(marks) == 1 else [])
    return votes.pop() if len(votes) == 1 else None


def check_one_reading(values: pd.Series, usual: str | None = None) -> None:
    """Refuse a column that suits either decimal mark, if a cell has another mark than `usual`."""
    readings = {
        text: (parse_number(text, "."), parse_number(text, ",")) for text in _texts(values)[1]
    }
    if any(None in reading for reading in readings.values()):
        return
    for text, (one, other) in readings.items():
        if one != other and pd.notna(one) and (usual is None or usual not in text):
            raise ValueError(
                f"column {values.name!r} holds {text!r}, which reads with either decimal mark; "
                "pass --decimal . or --decimal , (in Python, dubio.Dialect(decimal=...))"
            )


@storable("number_style")
@dataclass(frozen=True)
class NumberStyle:
    """`grouped` says whether training's cells had thousands separators."""

    decimal: str = "."
    missing: list[float] = field(default_factory=list)
    grouped: bool = True
    unit: Unit = field(default_factory=Unit)

    @property
    def takes_any(self) -> bool:
        """Whether every finite number stands for itself."""
        return not self.missing and self.unit.max_share == np.inf

    def read(self, values: pd.Series, decimal: str | None = None) -> Floats:
        """`decimal` is the mark that the rest of this table uses, which may not be training's."""
        numbers = _plain_numbers(values, decimal or self.decimal)
        if numbers is None:
            if decimal is None and not self.grouped:
                check_one_reading(values, self.decimal)
            numbers = _parsed_numbers(values, decimal or self.decimal, self.unit)
        elif self.unit.max_share < np.inf:
            too_large = abs(numbers) > self.unit.max_share
            _check_shares(values, too_large & ~np.isin(numbers, self.missing))
        if np.isinf(numbers).any():
            row = values.index[int(np.isinf(numbers).argmax())] + 1
            raise ValueError(f"column {values.name!r} holds an infinite value (inf) in row {row}")
        if self.missing:
            numbers = np.where(np.isin(numbers, self.missing), np.nan, numbers)
        return numbers


def number_style(values: pd.Series, dialect: Dialect) -> NumberStyle | None:
    """How the column writes numbers, or None if it holds something else."""
    sentinels = [
        parse_number(text, "," if "," in text else ".") for text in map(str, dialect.missing)
    ]
    missing = [number for number in sentinels if number is not None]
    if (plain := _plain_numbers(values, dialect.decimal or ".")) is not None:
        some = plain[:: max(len(plain) // _SAMPLE, 1)]
        return NumberStyle(dialect.decimal or ".", missing, False, units.percent_unit([], some))
    if types.is_datetime64_any_dtype(values) or isinstance(values.dtype, pd.PeriodDtype):
        return None
    texts, sample, counts = _sampled(values)
    if sample and all(map(_DOTTED_DATE.fullmatch, sample)):
        return None
    unit = units.main_unit(sample, counts)
    bare = [unit.removed(text) for text in sample]
    hits = {
        mark: np.array([parse_number(t, mark) is not None for t in bare], bool) for mark in ".,"
    }
    decimal = max((dialect.decimal or ".", ".", ","), key=lambda mark: hits[mark].sum())
    readable = hits[decimal]
    numeric = [text for text, hit in zip(bare, readable, strict=True) if hit]
    n_numeric = sum(text.casefold() not in GAPS_AMONG_NUMBERS for text in numeric)
    varied = n_numeric > _MANY_NUMBERS and readable.mean() >= _MOST
    if units.has_several_currencies(sample) and not unit.name:
        return None
    # A few values such as "2 years", "5 years" and "10+ years" are better read as categories.
    if unit.is_measure and not (readable.all() and (varied or not unit.others)):
        return None
    needed = (_MOST if varied else _NEARLY_ALL) * counts.sum()
    if texts and not (n_numeric and counts[readable].sum() >= needed):
        return None
    if not unit.name:
        # Signs may be too rare for the sample, and a percentage among them too large.
        seen = texts if any(map(units.has_percent, texts)) else sample
        unit = units.percent_unit(seen, np.array([parse_number(t, decimal) for t in seen], float))
    grouped = any(("," if decimal == "." else ".") in text for text in texts)
    return NumberStyle(decimal, missing, grouped or not readable.all(), unit)


def mixed_units(values: pd.Series) -> list[str]:
    """The units of a column of many measurements, if they differ."""
    if values.dtype.kind not in "OU" or _plain_numbers(values, ".") is not None:
        return []
    _, sample, counts = _sampled(values)
    return units.mixed_units(sample, counts) if len(sample) > _MANY_NUMBERS else []


def _sampled(values: pd.Series) -> tuple[list[str], list[str], Positions]:
    """The distinct texts, a sample of them, and how many cells hold each of the sample."""
    codes, texts = _texts(values)
    some = slice(None, None, max(len(texts) // _SAMPLE, 1))
    return texts, texts[some], np.bincount(codes[codes >= 0], minlength=len(texts))[some]


def read_numbers(values: pd.Series, dialect: Dialect, unit: Unit | None = None) -> Floats:
    """A column that must hold numbers, in `unit` if given. The error names a cell that does not."""
    values = dialect.blanked(values)
    style = number_style(values, dialect) or NumberStyle()
    return replace(style, unit=unit or style.unit).read(values)


def _parsed_numbers(values: pd.Series, decimal: str, unit: Unit) -> Floats:
    """By the other decimal mark, if that alone reads every cell."""
    codes, texts = _texts(values)
    bare = [unit.removed(text) for text in texts]
    parsed = [parse_number(text, decimal) for text in bare]
    if None in parsed:
        other = [parse_number(text, "," if decimal == "." else ".") for text in bare]
        if None in other:
            kind = f"numbers in {unit.name}" if unit.name else "numbers"
            refuse(kind, values, codes == parsed.index(None))
        parsed = other
    pairs = list(zip(np.array(parsed, dtype=float).tolist(), texts, strict=True))
    unsigned = [abs(n) > unit.max_share and not units.has_percent(text) for n, text in pairs]
    _check_shares(values, np.array([*unsigned, False])[codes])
    return np.array([*(unit.scaled(*pair) for pair in pairs), np.nan])[codes]


def _texts(values: pd.Series) -> tuple[Positions, list[str]]:
    """Like `distinct`, but a stored number is spelled so that no decimal mark can change it."""
    return distinct(values.map(_without_mark) if values.dtype == object else values)


def _without_mark(cell: object) -> object:
    cell = cell.total_seconds() if isinstance(cell, timedelta) else cell
    if not isinstance(cell, float | np.floating | Decimal) or not math.isfinite(cell):
        return cell
    sign, digits, exponent = Decimal(str(cell)).as_tuple()
    return f"{'-' if sign else ''}{''.join(map(str, digits))}e{exponent}"


def _check_shares(values: pd.Series, too_large: Booleans) -> None:
    if too_large.any():
        refuse("percentages", values, too_large, "write 34% with its sign, or as 0.34")


def _plain_numbers(values: pd.Series, decimal: str) -> Floats | None:
    if types.is_complex_dtype(values):
        raise ValueError(f"Complex data not supported: column {values.name!r} holds such numbers")
    if types.is_timedelta64_dtype(values):
        values = values.dt.total_seconds()
    if types.is_numeric_dtype(values):
        return values.to_numpy(dtype=float, na_value=np.nan)
    if types.infer_dtype(values) in ("floating", "integer", "mixed-integer-float", "decimal"):
        return values.where(values.notna(), np.nan).to_numpy(dtype=float)
    if decimal == "." and isinstance(values.dtype, pd.ArrowDtype | pd.StringDtype):
        with suppress(ValueError, TypeError, NotImplementedError):
            cast = values.astype("string[pyarrow]").replace("", None).astype("float64[pyarrow]")
            return cast.to_numpy(dtype=float, na_value=np.nan)
    return None
