"""What each column means, decided once at fit, and how its cells become numbers.

A column gives `numbers` (`[N, k]`, NaN for a gap) or `codes` (`[N]`, a position among its levels).
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import Floats, Positions
from dubio._base.privacy import MIN_ROWS
from dubio.files import cells
from dubio.files.dates import DateStyle, date_style
from dubio.files.numbers import NumberStyle, number_style
from dubio.storage import storable
from dubio.tabular.features import identifiers

MAX_LEVELS = 10_000
# Each word is one more input to overfit on, and one in fewer rows than this teaches nothing.
_MAX_WORDS, _MIN_WORD_ROWS = 32, 10
# Text is a category if it has few values, or if under this share of its rows are one of a kind.
_FEW_VALUES, _SINGLE_SHARE = 10, 0.3
# Failing that, it still is if this share of its rows have a value that occurs this often.
_COMMON_SHARE, _COMMON_ROWS = 0.2, 5
_RARE_ROWS, _RARE_SHARE = 10, 0.01
REPEATED_ID = "an id whose rows are held out together"
_ROWS_PER_KNOWN_UNIT = 10  # With fewer, a unit's own effect is learned too poorly to be of use.
_RECENT_VALUES = 4096
_DAY = 86_400.0
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)


@storable("column.number")
@dataclass(frozen=True)
class Number:
    name: str
    style: NumberStyle

    def describe(self) -> str:
        return f"number{self.style.unit.describe()}"

    def label(self, value: float) -> str:
        return f"{value:.6g}"

    def numbers(self, values: pd.Series, decimal: str | None = None) -> Floats:
        return self.style.read(values, decimal)[:, None]


@storable("column.date")
@dataclass(frozen=True)
class Date:
    """Time itself, and the place in each of the `periods` (seconds) that training spans twice."""

    name: str
    style: DateStyle
    periods: list[float]

    def describe(self) -> str:
        return "date"

    def label(self, seconds: float) -> str:
        return str(np.datetime64(int(seconds), "s"))[:10]

    def numbers(self, values: pd.Series, decimal: str | None = None) -> Floats:
        return self.features(torch.tensor(self.style.read(values)[:, None])).numpy()

    def features(self, seconds: Tensor) -> Tensor:
        turns = [seconds / seconds.new_tensor(period) for period in self.periods]
        angles = [(turn - turn.floor()) * seconds.new_tensor(2 * np.pi) for turn in turns]
        return torch.cat([seconds, *(a.sin() for a in angles), *(a.cos() for a in angles)], 1)


@storable("column.text")
@dataclass(frozen=True)
class Text:
    """Free text, read as its length and the presence of its commonest words."""

    name: str
    words: list[str]

    def describe(self) -> str:
        return f"text ({len(self.words)} common words)"

    def numbers(self, values: pd.Series, decimal: str | None = None) -> Floats:
        codes, texts = cells.distinct(values)
        rows = [[np.log1p(len(t)), *map(_words(t).__contains__, self.words)] for t in texts]
        return np.array([*rows, [np.nan] * (1 + len(self.words))], dtype=float)[codes]


@storable("column.category")
@dataclass(frozen=True)
class Category:
    """`levels` have a code each; `rare` values share the next. A gap is the level "".

    `spellings` are the values as they were typed, for an exported graph, which cannot fold case.
    Where the rare values are not stored, `unknown` says what to take an unknown value for.
    """

    name: str
    levels: list[str]
    rare: list[str]
    exact_case: bool
    spellings: list[str]
    unknown: Literal["new", "new or rare", "rare"] = "new"

    @property
    def size(self) -> int:
        return len(self.levels) + bool(self.rare or self.unknown != "new")

    def describe(self) -> str:
        others = " and rare ones" if self.unknown != "new" else ""
        return f"category ({len(self.levels) + len(self.rare)} values{others})"

    def label(self, code: float) -> str:
        return [*self.levels, "a rare value"][int(code)] or "empty"

    def code_of(self, cell: object) -> float:
        """NaN for a value that training never saw. Recent values are remembered, for speed."""
        key = type(cell), cell
        if (found := self._recent.get(key)) is None:
            code = self.codes(pd.Series([cell], dtype=object, name=self.name))[0]
            if len(self._recent) >= _RECENT_VALUES:
                self._recent.clear()
            found = self._recent[key] = float(code) if code >= 0 else np.nan
        return found

    @cached_property
    def _recent(self) -> dict[tuple[type, object], float]:
        return {}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {value: place for place, value in enumerate(self.levels + self.rare)}

    def codes(self, values: pd.Series) -> Positions:
        """-1 for a value that training never saw."""
        codes, keys = cells.keys(values, exact_case=self.exact_case)
        found = np.array([self._places.get(key, -1) for key in keys])
        if self.unknown == "rare":
            found[:-1][found[:-1] < 0] = len(self.levels)  # The last key is a gap.
        return np.minimum(found, len(self.levels))[codes]


@storable("column.ignored")
@dataclass(frozen=True)
class Ignored:
    name: str
    reason: str

    def describe(self) -> str:
        return f"ignored ({self.reason})"


Column = Number | Date | Text | Category | Ignored


def infer(
    name: str, values: pd.Series, *, categorical: bool, dialect: cells.Dialect, keep_rows: bool
) -> Column:
    values = dialect.blanked(values)
    n_filled = (
        int((values.notna() & ~values.isin([""])).sum())
        if values.dtype.kind in "OU"
        else values.count()
    )
    if 0 < n_filled < MIN_ROWS <= len(values) // 2 and not keep_rows:
        return Ignored(name, f"filled in under {MIN_ROWS} rows, and keep_rows is off")
    if categorical or isinstance(values.dtype, pd.CategoricalDtype):
        return _category(name, values, keep_rows)
    if (style := number_style(values, dialect)) is not None:
        numbers = style.read(values)
        if np.isnan(numbers).all():
            return Ignored(name, "empty")
        if identifiers.is_named_id(name, numbers):
            return Ignored(name, "an id")
        return Number(name, style)
    if (dates := date_style(values, dialect)) is not None:
        return Date(name, dates, _periods(dates.read(values)))
    codes, texts = cells.distinct(values)
    counts = np.bincount(codes[codes >= 0], minlength=len(texts))
    if (counts == 1).sum() < _SINGLE_SHARE * counts.sum() or len(texts) <= _FEW_VALUES:
        return _category(name, values, keep_rows)
    wordy = np.mean([" " in text for text in texts]) > 0.5
    if wordy and (words := _common_words(texts, counts)):
        return Text(name, words)
    if counts[counts >= _COMMON_ROWS].sum() > _COMMON_SHARE * len(values):
        return _category(name, values, keep_rows)
    return Ignored(name, "nearly every value differs")


def without_identifiers(
    kinds: list[Column], frame: pd.DataFrame, chosen: Collection[object], dialect: cells.Dialect
) -> list[Column]:
    """No counter or repeated id stays a number, unless the user has `chosen` the column's part."""
    found = list(kinds)
    for place, kind in enumerate(kinds):
        values = dialect.blanked(frame[kind.name])
        n_used = sum(not isinstance(own, Ignored) for own in found)
        if (
            kind.name in chosen
            or isinstance(kind, Date | Text)
            or (n_used == 1 and not isinstance(kind, Ignored))
        ):
            continue
        numbers = None
        if isinstance(kind, Number):
            if (kind.style.read(values.iloc[:1000]) % 1 > 0).any():
                continue
            numbers = kind.style.read(values)
        if numbers is not None and identifiers.is_counter(numbers):
            found[place] = Ignored(kind.name, "a counter")
        elif identifiers.names_units(kind.name, values, frame, numbers):
            is_known = len(values) >= _ROWS_PER_KNOWN_UNIT * values.nunique()
            as_category = (
                kind if isinstance(kind, Category) else _category(kind.name, values, False)
            )
            found[place] = as_category if is_known else Ignored(kind.name, REPEATED_ID)
    return found


def _category(name: str, values: pd.Series, keep_rows: bool) -> Category | Ignored:
    exact_case = cells.case_matters(values)
    codes, keys = cells.keys(values, exact_case=exact_case)
    counts = pd.Series(np.bincount(codes % len(keys), minlength=len(keys))).groupby(keys).sum()
    counts = counts[counts > 0].sort_values(ascending=False, kind="stable")
    rows, texts = cells.distinct(values)
    if keep_rows:
        # One row cannot teach what its level means, but together such rows teach what rare means.
        own = min(int((counts > 1).sum()), MAX_LEVELS)
        levels, rare = sorted(counts.index[:own]), sorted(counts.index[own:][:MAX_LEVELS])
        return Category(name, levels, rare, exact_case, texts[: 2 * MAX_LEVELS])
    common = counts[(counts >= MIN_ROWS) | (counts.index == "")][:MAX_LEVELS]
    if not any(common.index):
        return Ignored(name, f"no value is in {MIN_ROWS} rows, and keep_rows is off")
    typed = np.bincount(rows[rows >= 0], minlength=len(texts))
    spellings = [text for text, count in zip(texts, typed, strict=True) if count >= MIN_ROWS]
    category = Category(name, sorted(common.index), [], exact_case, spellings[:MAX_LEVELS])
    n_rare = len(values) - common.sum()
    if n_rare >= max(_RARE_ROWS, _RARE_SHARE * len(values)):
        return replace(category, unknown="rare")
    # Where rare values are few, taking each unknown one for rare would hide that it may be new.
    return replace(category, unknown="new or rare") if n_rare else category


def _periods(seconds: Floats) -> list[float]:
    times = np.unique(seconds[~np.isnan(seconds)])
    if len(times) < 3:
        return []
    span, step = times[-1] - times[0], np.median(np.diff(times))

    def resolved(period: float) -> bool:
        return bool(span >= 2 * period and step < 0.6 * period and np.ptp(times % period) > 0)

    return [period for period in _PERIODS if resolved(period)]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _common_words(texts: list[str], counts: Positions) -> list[str]:
    rows: Counter[str] = Counter()
    for text, count in zip(texts, counts.tolist(), strict=True):
        rows.update(dict.fromkeys(_words(text), count))
    total = counts.sum()
    usable = (word for word, n in rows.items() if _MIN_WORD_ROWS <= n <= total - _MIN_WORD_ROWS)
    return sorted(usable, key=lambda word: (-rows[word], word))[:_MAX_WORDS]
