"""Cells as people type them: gaps, categories, and numbers with signs and separators.

Each distinct value is read once, so the cost follows the distinct values and not the rows.
"""

import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import numpy as np
import pandas as pd
from pandas.api import types

from dubio._base.arrays import Booleans, Floats, Labels, Positions
from dubio.storage import storable

_GAPS = {"", "?", "-", "--", ".", "n/a", "#n/a", "na", "n.a.", "nan", "nat", "<na>", "null"}
_GAPS_AMONG_NUMBERS = _GAPS | {"none", "missing", "unknown", "#div/0!", "#value!", "#num!", "#ref!"}
_TRUTH = {"true": "1", "false": "0"}
_UNITS = re.compile(r"[$€£¥₹%]")
_NUMBER = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}(,\d\d)*(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)(e[+-]?\d+)?"),
}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_CLOCK = re.compile(r"(\d{1,2})([:.])([0-5]\d)(?:\2([0-5]\d(?:\.\d+)?))? ?([ap]m)?")
_DOTTED_DATE = re.compile(r"(?!00)[0-3]?\d\.(0?[1-9]|1[0-2])\.\d\d")
# Distinct texts that decide a column's style. Reading then checks every cell against it.
_SAMPLE = 2000
# Words are slips in a column of numbers if this share of its cells are numbers, or the second
# share where it has many different numbers. Otherwise the numbers are taken for codes.
_NEARLY_ALL, _MOST, _MANY_NUMBERS = 0.97, 0.8, 10


@storable("dialect")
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
    missing: Sequence[str | float] = field(default_factory=list)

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


def decimal_mark(frame: pd.DataFrame, names: Collection[str] | None = None) -> str | None:
    """The decimal mark, if some column can be read with only one and no column disagrees."""
    votes = set()
    for name in frame.columns[[dtype.kind in "OU" for dtype in frame.dtypes]]:
        if names is not None and name not in names:
            continue
        texts = distinct(frame[name].iloc[:: max(len(frame) // 200, 1)])[1]
        marks = [mark for mark in ".," if all(_number(text, mark) is not None for text in texts)]
        votes.update(marks if len(marks) == 1 else [])
    return votes.pop() if len(votes) == 1 else None


def check_one_reading(values: pd.Series, usual: str | None = None) -> None:
    """Refuse a column that suits either decimal mark, if a cell has another mark than `usual`."""
    readings = {text: (_number(text, "."), _number(text, ",")) for text in distinct(values)[1]}
    if any(None in reading for reading in readings.values()):
        return
    for text, (one, other) in readings.items():
        if one != other and pd.notna(one) and (usual is None or usual not in text):
            raise ValueError(
                f"column {values.name!r} holds {text!r}, which reads with either decimal mark; "
                "pass --decimal . or --decimal , (in Python, dubio.Dialect(decimal=...))"
            )


def zero_padded(values: pd.Series) -> bool:
    """Whether the column holds codes such as 007."""
    return values.dtype.kind in "OU" and any(re.fullmatch(r"0\d+", t) for t in distinct(values)[1])


def is_number(text: str) -> bool:
    return any(_number(text, mark) is not None for mark in ".,")


def distinct(values: pd.Series, real: Collection[str] = ()) -> tuple[Positions, list[str]]:
    """Each row's position among the distinct texts, or -1 for a gap; and those texts.

    `real` lists texts that look like gaps but are not.
    """
    try:
        codes, uniques = pd.factorize(values)
    except TypeError:
        raise TypeError(
            f"column {values.name!r} holds lists or dicts: each argument must be a string, "
            "a number, a date or a gap"
        ) from None
    texts = [_text(value) for value in uniques.tolist()]
    kept = np.array([text in real or text.casefold() not in _GAPS for text in texts] + [False])
    position = np.where(kept, kept.cumsum() - 1, -1)
    return position[codes], [text for text, keep in zip(texts, kept, strict=False) if keep]


def keys(
    values: pd.Series, *, exact_case: bool = False, real: Collection[str] = ()
) -> tuple[Positions, list[str]]:
    """Like `distinct`, but 3, 3.0 and " 3" are one key, as are "Red" and "red". The last is ""."""
    codes, texts = distinct(values, real)
    folded = (unicodedata.normalize("NFKC", t if exact_case else t.casefold()) for t in texts)
    folded = (re.sub(r"^(-?\d+)\.0+$|(?<=[^\W\d]{3})\.$", r"\1", text) for text in folded)
    return codes, [_TRUTH.get(key, key) for key in folded] + [""]


def tidied(values: pd.Series) -> Labels:
    """Each cell in its commonest spelling, or None. - beside +, and NA beside EU, are no gaps."""
    others = distinct(values)[1]
    real = {"-"} if "+" in others else set()
    if len(others) > 1 and all(re.fullmatch("[A-Z]{2}", text) for text in others):
        real.add("NA")
    rows, texts = distinct(values, real)
    folded = keys(values, exact_case=case_matters(values), real=real)[1]
    by_count = np.bincount(rows[rows >= 0], minlength=len(texts)).argsort(kind="stable")
    spelling = {folded[i]: texts[i] for i in by_count}
    return np.array([spelling.get(key) for key in folded], dtype=object)[rows]


def case_matters(values: pd.Series) -> bool:
    """Whether short codes differ by case alone, as the genotypes AA, Aa and aa do."""
    texts = set(distinct(values)[1])
    folded = {text.casefold() for text in texts}
    short = all(len(text) <= 2 for text in texts) and not folded <= {"m", "f", "y", "n", "no"}
    return short and len(folded) < len(texts)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, Collection) and not isinstance(value, str):
        raise TypeError(f"a cell holds {value!r}: each argument must be a string, number or date")
    return " ".join(str(value).split())


@storable("number_style")
@dataclass(frozen=True)
class NumberStyle:
    """`grouped` says whether training's cells had thousands separators."""

    decimal: str = "."
    missing: list[float] = field(default_factory=list)
    grouped: bool = True

    def read(self, values: pd.Series, decimal: str | None = None) -> Floats:
        """`decimal` is the mark that the rest of this table uses, which may not be training's."""
        numbers = _plain_numbers(values, decimal or self.decimal)
        if numbers is None:
            if decimal is None and not self.grouped:
                check_one_reading(values, self.decimal)
            numbers = _parsed_numbers(values, decimal or self.decimal)
        if np.isinf(numbers).any():
            row = values.index[int(np.isinf(numbers).argmax())] + 1
            raise ValueError(f"column {values.name!r} holds an infinite value (inf) in row {row}")
        if self.missing:
            numbers = np.where(np.isin(numbers, self.missing), np.nan, numbers)
        return numbers


def number_style(values: pd.Series, dialect: Dialect) -> NumberStyle | None:
    """How the column writes numbers, or None if it holds something else."""
    sentinels = [_number(text, "," if "," in text else ".") for text in map(str, dialect.missing)]
    missing = [number for number in sentinels if number is not None]
    if _plain_numbers(values, dialect.decimal or ".") is not None:
        return NumberStyle(dialect.decimal or ".", missing, grouped=False)
    if types.is_datetime64_any_dtype(values) or isinstance(values.dtype, pd.PeriodDtype):
        return None
    codes, texts = distinct(values)
    sample = texts[:: max(len(texts) // _SAMPLE, 1)]
    if sample and all(map(_DOTTED_DATE.fullmatch, sample)):
        return None
    hits = {mark: [_number(text, mark) is not None for text in sample] for mark in ".,"}
    decimal = max((dialect.decimal or ".", ".", ","), key=lambda mark: sum(hits[mark]))
    numeric = [text for text, hit in zip(sample, hits[decimal], strict=True) if hit]
    numeric = [text for text in numeric if text.casefold() not in _GAPS_AMONG_NUMBERS]
    grouped = any(("," if decimal == "." else ".") in text for text in texts)
    if all(hits[decimal]) and (numeric or not texts):
        return NumberStyle(decimal, missing, grouped)
    readable = np.array([*hits[decimal], False])
    share = readable[codes].sum() / (codes >= 0).sum() if sample == texts else readable.mean()
    varied = len(numeric) > _MANY_NUMBERS and readable[:-1].mean() >= _MOST
    slips = share >= (_MOST if varied else _NEARLY_ALL)
    return NumberStyle(decimal, missing) if numeric and slips else None


def read_numbers(values: pd.Series, dialect: Dialect) -> Floats:
    """A column that must hold numbers. The error names the first cell that does not."""
    values = dialect.blanked(values)
    return (number_style(values, dialect) or NumberStyle()).read(values)


def _parsed_numbers(values: pd.Series, decimal: str) -> Floats:
    """By the other decimal mark, if that alone reads every cell."""
    codes, texts = distinct(values)
    parsed = [_number(text, decimal) for text in texts]
    if None in parsed:
        other = [_number(text, "," if decimal == "." else ".") for text in texts]
        if None in other:
            refuse("numbers", values, codes == parsed.index(None))
        parsed = other
    return np.array([*parsed, np.nan], dtype=float)[codes]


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


def _number(text: str, decimal: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).casefold()
    if text in _GAPS_AMONG_NUMBERS:
        return np.nan
    if text.lstrip("+-") in ("inf", "infinity"):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        hours, mark, minutes, seconds, half = clock.groups()
        if mark == ":" or seconds:
            hour = int(hours) if half is None else int(hours) % 12 + 12 * (half == "pm")
            return hour + int(minutes) / 60 + float(seconds or 0) / 3600
    text = _SPACED_THOUSANDS.sub("", _UNITS.sub("", _TRUTH.get(text, text)).strip())
    text = re.sub(r"^\((.*)\)$", r"-\1", text).replace("\u2212", "-").replace("- ", "-")
    if not _NUMBER[decimal].fullmatch(text):
        return None
    return float(text.replace("," if decimal == "." else ".", "").replace(",", "."))


def refuse(kind: str, values: pd.Series, bad: Booleans) -> NoReturn:
    row, cell = values.index[int(bad.argmax())] + 1, str(values[bad].iloc[0])
    raise ValueError(
        f"column {values.name!r} holds {kind}, but row {row} has {cell[:40]!r}; "
        "correct or empty that cell, or fit with the column named as categorical"
    )
