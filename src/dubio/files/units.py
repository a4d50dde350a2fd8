"""Numbers with a unit after them, such as 23.4 kmpl, and percentages."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np

from dubio._base.arrays import Floats, Positions
from dubio.files.cells import is_number
from dubio.storage import storable

_WITH_UNIT = re.compile(r"(.*\d|) ?((?:[^\W\d_]|°)[^\W\d_]{0,11}[23]?(?:/[^\W_]{1,8})?)\.?")
_CURRENCY = re.compile(r"[A-Z]{0,2}\$|[€£¥₹]|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)(?![a-zA-Z])")
_SIGNS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "INR": "₹"}
_ORDINALS = ("st", "nd", "rd")
_MULTIPLIERS = ("k", "m", "mn", "b", "bn")  # Beside these, a bare number is in another unit.
_MAIN_SHARE = 0.8  # Of the cells. Without so common a unit, the column is not one quantity.
_MAX_UNITS = 4


@storable("unit")
@dataclass(frozen=True)
class Unit:
    """What stood beside training's numbers. A number in one of the `others` is read as a gap.

    34% is 0.34, as a spreadsheet stores it, unless `percent_as_share` is off. Where training had
    percent signs, a bare number over `max_share` has probably lost its sign.
    """

    name: str = ""
    others: list[str] = field(default_factory=list)
    percent_as_share: bool = True
    max_share: float = math.inf

    @property
    def is_measure(self) -> bool:
        """Whether it has a name other than a currency's."""
        return bool(_CURRENCY.sub("", self.name))

    def describe(self) -> str:
        gaps = f"; {' and '.join(self.others)} read as gaps" if self.others else ""
        return f" (in {self.name}{gaps})" if self.is_measure or gaps else ""

    def removed(self, text: str) -> str:
        """The number alone, or a gap. A cell in an unknown unit becomes no number at all."""
        number, unit = split_unit(text) if self.name else (text, "")
        if unit and unit == self.name:
            return number or "nan"
        return "nan" if unit in self.others else "in another unit" if unit else text

    def scaled(self, number: float, text: str) -> float:
        if not (self.percent_as_share and has_percent(text) and math.isfinite(number)):
            return number
        return float(Decimal(repr(number)).scaleb(-2))  # Dividing would change the last digit.


def has_percent(text: str) -> bool:
    return "%" in text or "\uff05" in text


def has_several_currencies(texts: list[str]) -> bool:
    return len({_SIGNS.get(sign, sign) for sign in _CURRENCY.findall(" ".join(texts))}) > 1


def split_unit(text: str) -> tuple[str, str]:
    """The number's text and its unit, which includes any currency; or the whole text and ""."""
    bare = unicodedata.normalize("NFKC", text)
    currency = ""
    if sign := _CURRENCY.search(bare):
        currency, bare = _SIGNS.get(sign[0], sign[0]), bare.replace(sign[0], "", 1).strip()
    if is_number(bare):
        return ("0" if currency and bare == "-" else bare), currency
    found = _WITH_UNIT.fullmatch(bare)
    if found is None or not (is_number(found[1]) or not found[1]):
        return text, ""
    # Letter case and plurals vary freely, except between milli and mega.
    unit = found[2] if re.fullmatch("[mM](W|Wh|V|J|Pa|Hz)", found[2]) else found[2].casefold()
    unit = re.sub(r"(?<=\w\w)s$", "", unit)
    return found[1], currency + ("th" if unit in _ORDINALS else unit)


def count_units(texts: list[str], counts: Positions) -> Counter[str]:
    """How many cells have a number in each unit. Bare numbers but zero count under ""."""
    found: Counter[str] = Counter()
    for text, count in zip(texts, counts.tolist(), strict=True):
        number, unit = split_unit(text)
        if re.search("[1-9]" if not unit else r"\d", number) and is_number(number):
            found[unit] += count
    return found


def main_unit(texts: list[str], counts: Positions) -> Unit:
    found = count_units(texts, counts)
    name, count = max(found.items(), key=lambda pair: pair[1], default=("", 0))
    others = sorted(found.keys() - {name, ""})
    # Sums of money are often typed without their sign.
    count += found[""] if _CURRENCY.fullmatch(name) else 0
    is_main = count >= _MAIN_SHARE * found.total() and len(others) < _MAX_UNITS
    if not name or not is_main or (_is_multiplier(name) and found[""]):
        return Unit()
    return Unit(name, others)


def mixed_units(texts: list[str], counts: Positions) -> list[str]:
    """The units or currencies of a column of measurements, if it has a few and not just one."""
    found = count_units(texts, counts)
    if found.total() < _MAIN_SHARE * counts.sum():
        return []
    names = found.keys() - {""}
    if found[""] and any(map(_is_multiplier, names)):
        names.add("no unit")
    return sorted(names) if 1 < len(names) <= _MAX_UNITS else []


def _is_multiplier(unit: str) -> bool:
    return _CURRENCY.sub("", unit) in _MULTIPLIERS


def percent_unit(texts: list[str], numbers: Floats) -> Unit:
    """How to read percentages later, given these numbers and any texts that they came from."""
    sizes = abs(numbers[np.isfinite(numbers)])
    if signed := [abs(n) for text, n in zip(texts, numbers, strict=False) if has_percent(text)]:
        return Unit(max_share=max(2 * float(np.nanmax([0, *signed])) / 100, 1))
    # Bare numbers that are mostly over one are not shares, so 34% among them is 34.
    return Unit(percent_as_share=bool(not len(sizes) or np.quantile(sizes, 0.9) <= 1))
