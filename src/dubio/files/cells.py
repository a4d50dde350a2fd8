"""Cells as people type them: gaps, categories, and a number with signs and separators.

Each distinct value is read once, so the cost follows the distinct values and not the rows.
"""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

import numpy as np
import pandas as pd
from pandas.api import types

from dubio._base.arrays import Booleans, Labels, Positions
from dubio.storage import storable

_GAPS = {"", "?", "-", "--", ".", "n/a", "#n/a", "na", "n.a.", "nan", "nat", "<na>", "null"}
GAPS_AMONG_NUMBERS = _GAPS | {"none", "missing", "unknown", "#div/0!", "#value!", "#num!", "#ref!"}
_TRUTH = {"true": "1", "false": "0"}
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f"}
_SIGNS = re.compile(r"[$€£¥₹%]")
_NUMBER = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}(,\d\d)*(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)(e[+-]?\d+)?"),
}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_ACCOUNTANTS_ZERO = re.compile(r"[$€£¥₹] *-|- *[$€£¥₹]")
_ACCOUNTANTS_MINUS = re.compile(r"^(?:\((.*)\)|(.*\d) ?-)$")
_CLOCK = re.compile(r"(\d{1,2})([:.])([0-5]\d)(?:\2([0-5]\d(?:\.\d+)?))? ?([ap]m)?")


@storable("dialect")
@dataclass(frozen=True)
class Dialect:
    """How to settle what a file, or a cell of text, leaves open.

    Args:
        decimal: The decimal mark, "." or ",". By default the table's own numbers tell.
        day_first: Whether 03/04/2020 is in April. By default the column's other dates tell.
        missing: Values that stand for a gap, such as -200.
        sheet: A workbook's sheet, by name or by number from one. The default is the first visible.
        header: The row that holds the names, counted from one, or None if no row does. The
            default looks for it below any title.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str | float] = field(default_factory=list)
    sheet: str | int | None = None
    header: int | Literal["auto"] | None = "auto"

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be '.' or ','; got {self.decimal!r}")
        if not isinstance(self.missing, list | tuple):
            raise TypeError(f"missing must be a list of values; got {self.missing!r}")
        is_row = isinstance(self.header, int) and self.header > 0
        if self.has_header and self.header != "auto" and not is_row:
            raise ValueError(f"the header's row is counted from 1; got {self.header!r}")

    @property
    def has_header(self) -> bool:
        return self.header is not None and self.header is not False

    @property
    def header_row(self) -> int | None:
        """The row that the user named."""
        return self.header if isinstance(self.header, int) and self.header else None

    def blanked(self, values: pd.Series) -> pd.Series:
        """With a gap for each text that stands for one. Numbers are compared once they are read."""
        if not self.missing or types.is_numeric_dtype(values):
            return values
        codes, texts = keys(values)
        return values.mask(np.isin(texts, keys(pd.Series(self.missing, dtype=object))[1])[codes])


def holds_collections(values: pd.Series) -> bool:
    """Whether its cells are lists or records, as JSON and Parquet can hold."""
    return values.dtype.kind in "OV" and any(isinstance(c, list | dict) for c in values.iloc[:1000])


def zero_padded(values: pd.Series) -> bool:
    """Whether the column holds codes such as 007."""
    if values.dtype.kind not in "OU":
        return False
    return bool(values.astype("string[pyarrow]").str.fullmatch(r"\s*0\d+\s*").any())


def is_number(text: str) -> bool:
    return any(parse_number(text, mark) is not None for mark in ".,")


def distinct(values: pd.Series, real: Collection[str] = ()) -> tuple[Positions, list[str]]:
    """Each row's position among the distinct texts, or -1 for a gap; and those texts.

    `real` lists texts that look like gaps but are not.
    """
    try:
        codes, uniques = pd.factorize(values)
    except TypeError:
        raise TypeError(
            f"column {values.name!r} holds lists or dicts: each argument must be a string, "
            "a number, a date or a gap; leave the column out, as with --drop"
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
    if _are_codes(others):
        real.add("NA")
    rows, texts = distinct(values, real)
    folded = keys(values, exact_case=case_matters(values), real=real)[1]
    by_count = np.bincount(rows[rows >= 0], minlength=len(texts)).argsort(kind="stable")
    spelling = {folded[i]: texts[i] for i in by_count}
    return np.array([spelling.get(key) for key in folded], dtype=object)[rows]


def na_label(values: pd.Series) -> Literal["gap", "class", "unclear"]:
    """What the text NA is among a target's labels: R's mark for a gap, or North America."""
    codes, others = distinct(values)
    if _are_codes(others):
        return "class"
    if not others or all(text.casefold() in _ANSWERS or is_number(text) for text in others):
        return "gap"
    typical = np.median(np.bincount(codes[codes >= 0]))
    return "unclear" if spelled_na(values).sum() >= typical / 2 else "gap"


def spelled_na(values: pd.Series) -> Booleans:
    codes, texts = distinct(values, {"NA"})
    return np.array([*(text == "NA" for text in texts), False])[codes]


def _are_codes(texts: list[str]) -> bool:
    """Abbreviations in capitals, such as EU and APAC."""
    are_capitals = all(re.fullmatch("[A-Z]{2,5}", text) for text in texts)
    return are_capitals and len(texts) > 1 and not {t.casefold() for t in texts} <= _ANSWERS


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


def parse_number(text: str, decimal: str) -> float | None:
    """NaN for a gap, and None for anything else. Currency and percent signs are passed over."""
    text = unicodedata.normalize("NFKC", text).casefold()
    if text in GAPS_AMONG_NUMBERS:
        return np.nan
    if text.lstrip("+-") in ("inf", "infinity"):
        return float(text)
    if _ACCOUNTANTS_ZERO.fullmatch(text):
        return 0.0
    if clock := _CLOCK.fullmatch(text):
        hours, mark, minutes, seconds, half = clock.groups()
        if mark == ":" or seconds:
            hour = int(hours) if half is None else int(hours) % 12 + 12 * (half == "pm")
            return hour + int(minutes) / 60 + float(seconds or 0) / 3600
    text = _SPACED_THOUSANDS.sub("", _SIGNS.sub("", _TRUTH.get(text, text)).strip())
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", text.replace("\u2212", "-")).replace("- ", "-")
    if not _NUMBER[decimal].fullmatch(text):
        return None
    return float(text.replace("," if decimal == "." else ".", "").replace(",", "."))


def refuse(kind: str, values: pd.Series, bad: Booleans, advice: str = "") -> NoReturn:
    row, cell = values.index[int(bad.argmax())] + 1, str(values[bad].iloc[0])[:40]
    advice = advice or (
        f"correct that cell, or fit with --missing {cell!r} if it marks a gap (in Python, "
        "dubio.Dialect(missing=[...])), or with the column named as categorical"
    )
    raise ValueError(f"column {values.name!r} holds {kind}, but row {row} has {cell!r}; {advice}")
