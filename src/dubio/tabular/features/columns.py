"""What each column means, decided once at fit, and how its cells become numbers.

A column gives `numbers` (`[N, k]`, NaN for a gap) or `codes` (`[N]`, a position among its levels).
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio.files import cells
from dubio.files.dates import DateStyle, date_style
from dubio.storage import storable

Floats = NDArray[np.float64]

MAX_LEVELS = 10_000
_MAX_WORDS = 32
_MIN_WORD_ROWS = 10
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid|index|rowid)$|[a-z](Id|ID)$|^(Unnamed: \d+)?$")
_DAY = 86_400.0
_CYCLES = {"day": _DAY, "week": 7 * _DAY, "year": 365.2425 * _DAY}


@storable
@dataclass(frozen=True)
class Number:
    name: str
    style: cells.NumberStyle

    def describe(self) -> str:
        return "number"

    def numbers(self, values: pd.Series, decimal: str | None = None) -> Floats:
        return self.style.read(values, decimal)[:, None]


@storable
@dataclass(frozen=True)
class Date:
    """Time itself, and the place in each cycle that the training rows go round twice."""

    name: str
    style: DateStyle
    cycles: list[str]

    def describe(self) -> str:
        return "date"

    def numbers(self, values: pd.Series, decimal: str | None = None) -> Floats:
        return self.features(torch.tensor(self.style.read(values)[:, None])).numpy()

    def features(self, seconds: Tensor) -> Tensor:
        turns = [seconds / seconds.new_tensor(_CYCLES[cycle]) for cycle in self.cycles]
        angles = [(turn - turn.floor()) * seconds.new_tensor(2 * np.pi) for turn in turns]
        return torch.cat([seconds, *(a.sin() for a in angles), *(a.cos() for a in angles)], 1)


@storable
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


@storable
@dataclass(frozen=True)
class Category:
    """`levels` have a code each; `rare` values share the next. A gap is the level "".

    `spellings` are the values as they were typed, for an exported graph, which cannot fold case.
    """

    name: str
    levels: list[str]
    rare: list[str]
    exact_case: bool
    spellings: list[str]

    @property
    def size(self) -> int:
        return len(self.levels) + bool(self.rare)

    def describe(self) -> str:
        return f"category ({len(self.levels) + len(self.rare)} values)"

    def codes(self, values: pd.Series) -> NDArray[np.intp]:
        """-1 for a value that training never saw."""
        codes, keys = cells.keys(values, exact_case=self.exact_case)
        found = pd.Index(self.levels + self.rare, dtype=object).get_indexer(keys)
        known: NDArray[np.intp] = np.minimum(found, len(self.levels))[codes]
        return known


@storable
@dataclass(frozen=True)
class Ignored:
    name: str
    reason: str

    def describe(self) -> str:
        return f"ignored ({self.reason})"


Column = Number | Date | Text | Category | Ignored


def infer(
    name: str, values: pd.Series, *, categorical: bool = False, dialect: cells.Dialect
) -> Column:
    values = dialect.blanked(values)
    if categorical or isinstance(values.dtype, pd.CategoricalDtype):
        return _category(name, values)
    if (style := cells.number_style(values, dialect)) is not None:
        numbers = style.read(values)
        if np.isnan(numbers).all():
            return Ignored(name, "empty")
        whole = (numbers == numbers.round()).all()
        if _ID_NAME.search(name) and whole and len(np.unique(numbers)) == len(numbers):
            return Ignored(name, "an id")
        return Number(name, style)
    if (dates := date_style(values, dialect)) is not None:
        return Date(name, dates, _cycles(dates.read(values)))
    codes, texts = cells.distinct(values)
    counts = np.bincount(codes[codes >= 0], minlength=len(texts))
    if (counts == 1).sum() < 0.3 * counts.sum() or len(texts) <= 10:
        return _category(name, values)
    wordy = np.mean([" " in text for text in texts]) > 0.5
    if wordy and (words := _common_words(texts, counts)):
        return Text(name, words)
    if counts[counts >= 5].sum() > 0.2 * len(values):
        return _category(name, values)
    return Ignored(name, "nearly every value differs")


def typed(values: pd.Series, dialect: cells.Dialect) -> Any:
    """The column as numbers or dates if it holds them, and otherwise as tidy text."""
    if isinstance(values.dtype, pd.CategoricalDtype) or values.dtype.kind in "bM":
        return values
    if not cells.zero_padded(values) and (style := cells.number_style(values, dialect)):
        numbers = style.read(values)
        if not (abs(numbers) >= 2**53).any():
            return numbers.astype(np.int64) if (numbers == numbers.round()).all() else numbers
        # Floats would change the digits of a long id.
        is_id = values.dtype.kind in "OU" and all(t.isdecimal() for t in cells.distinct(values)[1])
        return values if is_id or values.dtype.kind in "iuf" else numbers
    if dates := date_style(values, dialect):
        return pd.to_datetime(dates.read(values), unit="s").round("us")
    return cells.tidied(values)


def moments(values: pd.Series, dialect: cells.Dialect) -> Floats:
    """Numbers or dates, as numbers that put the rows in order."""
    style = cells.number_style(values, dialect) or date_style(values, dialect)
    if style is None or np.isnan(times := style.read(values)).any():
        raise ValueError(
            f"{values.name!r} orders the rows, so it needs a number or a date in every row"
        )
    return times


def _category(name: str, values: pd.Series) -> Category:
    exact_case = cells.case_matters(values)
    codes, keys = cells.keys(values, exact_case=exact_case)
    counts = pd.Series(np.bincount(codes % len(keys), minlength=len(keys))).groupby(keys).sum()
    counts = counts[counts > 0].sort_values(ascending=False, kind="stable")
    # One row cannot teach what its level means, but together such rows teach what rare means.
    own = min(int((counts > 1).sum()), MAX_LEVELS)
    return Category(
        name,
        sorted(counts.index[:own]),
        sorted(counts.index[own:][:MAX_LEVELS]),
        exact_case,
        cells.distinct(values)[1][: 2 * MAX_LEVELS],
    )


def _cycles(seconds: Floats) -> list[str]:
    times = np.unique(seconds[~np.isnan(seconds)])
    if len(times) < 3:
        return []
    span, step = times[-1] - times[0], np.median(np.diff(times))

    def resolved(period: float) -> bool:
        return bool(span >= 2 * period and step < 0.6 * period and np.ptp(times % period) > 0)

    return [cycle for cycle, period in _CYCLES.items() if resolved(period)]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _common_words(texts: list[str], counts: NDArray[Any]) -> list[str]:
    rows: Counter[str] = Counter()
    for text, count in zip(texts, counts.tolist(), strict=True):
        rows.update(dict.fromkeys(_words(text), count))
    total = counts.sum()
    usable = (word for word, n in rows.items() if _MIN_WORD_ROWS <= n <= total - _MIN_WORD_ROWS)
    return sorted(usable, key=lambda word: (-rows[word], word))[:_MAX_WORDS]
