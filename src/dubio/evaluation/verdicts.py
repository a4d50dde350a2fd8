"""Four questions about a model on new rows. Only a shortfall beyond chance is a failure."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from dubio.evaluation.profile import Profile
from dubio.tabular.features.columns import Category, Date

_CHANCE = 0.005
_SLACK = 0.03
_MIN_ROWS = 30
_MOVED_SHARE = 0.1


@dataclass(frozen=True)
class Verdict:
    """`state` is "pass", "fail" or "note"."""

    question: str
    state: str
    answer: str
    details: tuple[str, ...] = ()


def coverage(covered: NDArray[Any], level: float, n_calibration: int, noun: str) -> Verdict:
    question = f"Do the {noun} hold?"
    found = f"They cover {covered.mean():.1%} of {len(covered):,} rows, and promise {level:.0%}"
    if _chance_of_so_few(covered, level, n_calibration) < _CHANCE:
        return Verdict(question, "fail", f"No. {found}. Recalibrate on rows like these, or refit.")
    if len(covered) < _MIN_ROWS:
        return Verdict(question, "note", f"Too few rows to tell. {found}.")
    short = " The shortfall is within chance." * bool(covered.mean() < level)
    return Verdict(question, "pass", f"Yes. {found}.{short}")


def slices(fitted: Any, cells: Tensor, covered: NDArray[Any], level: float) -> Verdict:
    question, tested = "Do they fail for some kind of row?", list(_slices(fitted, cells))
    if not tested:
        return Verdict(question, "note", "Too few rows to tell.")
    n_calibration, floor = len(fitted.conformal.scores), max(level - _SLACK, level / 2)
    failed = sorted(
        (covered[rows].mean(), name, rows.sum())
        for name, rows in tested
        if _chance_of_so_few(covered[rows], floor, n_calibration) < _CHANCE / len(tested)
    )
    if not failed:
        return Verdict(
            question, "pass", f"No. None of {len(tested)} slices falls short by more than chance."
        )
    details = tuple(f"{name}: {share:.0%} of {n:,} rows covered" for share, name, n in failed[:8])
    return Verdict(
        question, "fail", f"Yes, in {len(failed)} of {len(tested)} slices. The worst:", details
    )


def more_data(predictive: Any) -> Verdict:
    share = float(np.mean(predictive.epistemic / np.maximum(predictive.total, 1e-300)))
    found = f"Ignorance is {share:.0%} of a typical row's uncertainty, and noise is the rest"
    advice = ["Little; new columns would help more", "Somewhat", "Yes"][bisect([0.1, 0.25], share)]
    return Verdict("Would more data help?", "note", f"{advice}. {found}.")


def drift(fitted: Any, cells: Tensor, novelty: NDArray[Any]) -> Verdict:
    question, compared, moved = "Has the data drifted?", list(_profiled(fitted, cells)), []
    for column, profile, values in compared:
        table = torch.stack([profile.counts, profile.count(values)]).numpy()
        table = table[:, table.any(0)]
        share = abs(np.diff(table / table.sum(1, keepdims=True), axis=0)).sum() / 2
        if share > _MOVED_SHARE and _chance_of_table(table, _CHANCE / len(compared)):
            moved.append(
                (
                    share,
                    f"{column.name}: {share:.0%} of rows would have to change to match training",
                )
            )
    details = [text for _, text in sorted(moved, reverse=True)[:8]]
    usual = novelty <= 0.95
    if (
        usual.mean() < 0.85
        and _chance_of_so_few(usual, 0.95, len(fitted.novelty.held_out)) < _CHANCE
    ):
        details.append(
            f"{1 - usual.mean():.0%} of rows are among the strangest 5% by training's standard"
        )
    if details:
        return Verdict(question, "fail", "Yes.", tuple(details))
    if len(novelty) < _MIN_ROWS:
        return Verdict(question, "note", "Too few rows to tell.")
    return Verdict(question, "pass", "No. Each column is spread as it was in training.")


def _chance_of_so_few(covered: NDArray[Any], level: float, n_calibration: int) -> float:
    """The true coverage itself varies with the calibration rows, as a Beta distribution."""
    shapes = level * (n_calibration + 1), (1 - level) * (n_calibration + 1)
    return float(stats.betabinom.cdf(round(covered.sum()), len(covered), *shapes))


def _chance_of_table(table: NDArray[Any], below: float) -> bool:
    """Whether the two rows of counts differ beyond chance. Thin bins need the exact test."""
    if stats.chi2_contingency(table).pvalue >= below:
        return False
    exact = (stats.fisher_exact(np.stack([bin_, table.sum(1) - bin_])).pvalue for bin_ in table.T)
    return bool(
        stats.contingency.expected_freq(table).min() >= 5 or min(exact) * table.shape[1] < below
    )


def _profiled(fitted: Any, cells: Tensor) -> Iterator[tuple[Any, Profile, Tensor]]:
    columns, by_column = fitted.encoder.columns, fitted.encoder.by_column(cells)
    for column, profile, values in zip(columns, fitted.profiles, by_column, strict=True):
        if profile is not None:
            yield column, profile, values[:, 0]


def _slices(fitted: Any, cells: Tensor) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    for column, profile, values in _profiled(fitted, cells):
        named = {"is missing or unseen": values.isnan()}
        if isinstance(column, Category):
            names = [*column.levels, "a rare value"]
            named |= {f"is {names[int(code)] or 'empty'}": values == code for code in profile.marks}
        else:
            marks = profile.marks[1::2] if len(profile.marks) > 2 else profile.marks
            for low, high in pairwise([-np.inf, *marks.tolist(), np.inf]):
                ends = [
                    f"{word} {_shown(column, end)}"
                    for word, end in [("above", low), ("up to", high)]
                    if np.isfinite(end)
                ]
                named[" and ".join(ends)] = (values > low) & (values <= high)
        yield from (
            (f"{column.name} {k}", rows.numpy())
            for k, rows in named.items()
            if rows.sum() >= _MIN_ROWS
        )


def _shown(column: Any, value: float) -> str:
    return str(np.datetime64(int(value), "s"))[:10] if isinstance(column, Date) else f"{value:.6g}"
