"""Questions about a model on new rows. Only a shortfall beyond chance is a failure."""

from bisect import bisect
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from dubio._base.arrays import Floats
from dubio._base.checks import readable
from dubio.evaluation.profile import ProfiledColumn
from dubio.evaluation.scores import Assessment
from dubio.predictive import ClassPredictive, Predictive

# How often a sound model may fail a question. Smaller means that real faults need more rows.
FALSE_ALARMS = 0.005
# No model covers every slice exactly, so a slice may fall this far short.
_SLACK = 0.03
MIN_ROWS = 30
# With many rows, shifts too small to matter are beyond chance too.
_MOVED_SHARE = 0.1
MAX_DETAILS = 8


@dataclass(frozen=True)
class Verdict:
    question: str
    state: Literal["pass", "fail", "note"]
    answer: str
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        mark = {"pass": "ok", "fail": "FAIL", "note": "note"}[self.state]
        return "\n".join(
            [f"[{mark}] {self.question} {self.answer}", *(f"  - {own}" for own in self.details)]
        )


def coverage(assessment: Assessment, worth: float = 1) -> Verdict:
    """Each row is `worth` this share of an independent one."""
    noun = "sets" if isinstance(assessment.predictive, ClassPredictive) else "intervals"
    question = f"Do the {noun} hold?"
    covered, level = assessment.covered, assessment.level
    found = f"They cover {covered.mean():.1%} of {len(covered):,} rows, and promise {level:.0%}"
    if chance_of_so_few(covered, level, len(assessment.conformal.scores), worth) < FALSE_ALARMS:
        return Verdict(question, "fail", f"No. {found}. Update, recalibrate or refit the model.")
    if len(covered) < MIN_ROWS:
        return Verdict(question, "note", f"Too few rows to tell. {found}.")
    remark = " The shortfall is within chance." if covered.mean() < level else ""
    return Verdict(question, "pass", f"Yes. {found}.{remark}")


def slices(assessment: Assessment, columns: list[ProfiledColumn], worth: float = 1) -> Verdict:
    question = "Do they fail for some kind of row?"
    every = (named for column in columns for named in column.slices())
    tested = [(name, assessment.covered[rows]) for name, rows in every if rows.sum() >= MIN_ROWS]
    if not tested:
        return Verdict(question, "note", "Too few rows to tell.")
    floor = max(assessment.level - _SLACK, assessment.level / 2)
    n_calibration = len(assessment.conformal.scores)
    failed = sorted(
        (covered.mean(), name, len(covered))
        for name, covered in tested
        if chance_of_so_few(covered, floor, n_calibration, worth) < FALSE_ALARMS / len(tested)
    )
    if not failed:
        answer = f"No. None of {len(tested)} slices falls short by more than chance."
        return Verdict(question, "pass", answer)
    answer = f"Yes, in {len(failed)} of {len(tested)} slices. The worst:"
    details = tuple(f"{name}: {share:.0%} of {n:,} rows covered" for share, name, n in failed)
    return Verdict(question, "fail", answer, details[:MAX_DETAILS])


def learned(n_learned: int, n_rows: int) -> Verdict:
    answer = f"No. It was updated with {n_learned:,} of these {n_rows:,} rows, which flatters it. "
    return Verdict(
        "Are these rows new to the model?", "note", answer + "Evaluate before you update."
    )


def expectation(scores: dict[str, float], level: float) -> Verdict:
    """From the expected score, and the two ends of its interval."""
    name = "accuracy" if "expected_accuracy" in scores else "RMSE"
    middle, lower, upper = map(readable, scores.values())
    answer = f"The {name} should be about {middle} ({level:.0%} interval: {lower} to {upper})."
    caveat = (
        "These rows have no outcomes, so this assumes that only the inputs have changed. A change "
        "in the relation between the inputs and the target cannot be seen without outcomes."
    )
    return Verdict("What scores can be expected?", "note", answer, (caveat,))


def more_data(predictive: Predictive) -> Verdict:
    predictive = predictive.as_tensors()
    share = float((predictive.epistemic / predictive.total.clamp(min=1e-300)).mean())
    found = f"Ignorance is {share:.0%} of a typical row's uncertainty, and noise is the rest"
    advice = ["Little; new columns would help more", "Somewhat", "Yes"][bisect([0.1, 0.25], share)]
    return Verdict("Would more data help?", "note", f"{advice}. {found}.")


def sources(of_noise: pd.DataFrame, of_least_known: pd.DataFrame) -> Verdict:
    """From what each column adds to the noise of some rows, and to the most epistemic ones."""

    def leading(effects: pd.Series) -> str:
        shares = (effects / effects.sum()).nlargest(3)
        return ", ".join(f"{name} ({share:.0%})" for name, share in shares.items() if share >= 0.05)

    noise, ignorance = leading(of_noise.abs().mean()), leading(of_least_known.clip(lower=0).mean())
    found = (
        f"The noise changes most with {noise}." if noise else "No column stands out in the noise."
    )
    if ignorance:
        found += f" The rows that the model knows least about owe that to {ignorance}."
    return Verdict("Which columns make rows uncertain?", "note", found)


def drift(
    columns: list[ProfiledColumn], novelty: Floats, n_reference: int, *, are_forecasts: bool = False
) -> Verdict:
    """`novelty` ranks each row among `n_reference` held-out training rows."""
    question = "Has the data drifted?"
    moved = []
    for column in columns:
        counts = column.counts()
        share = abs(np.diff(counts / counts.sum(1, keepdims=True), axis=0)).sum() / 2
        if share > _MOVED_SHARE and _differ(counts, FALSE_ALARMS / len(columns)):
            moved.append((share, column.name))
    details = [
        f"{name}: {share:.0%} of rows would have to change to match training"
        for share, name in sorted(moved, reverse=True)[:MAX_DETAILS]
    ]
    usual = (novelty <= 0.95).astype(float)
    strange = 1 - usual.mean()
    if strange > 0.05 + _MOVED_SHARE and chance_of_so_few(usual, 0.95, n_reference) < FALSE_ALARMS:
        details.append(f"{strange:.0%} of rows are among the strangest 5% by training's standard")
    elif details and are_forecasts:
        answer = "Some columns have shifted, as seasons make them, but the rows are familiar."
        return Verdict(question, "note", answer, tuple(details))
    if details:
        return Verdict(question, "fail", "Yes.", tuple(details))
    if len(novelty) < MIN_ROWS:
        return Verdict(question, "note", "Too few rows to tell.")
    return Verdict(question, "pass", "No. Each column is spread as it was in training.")


def chance_of_so_few(covered: Floats, level: float, n_calibration: int, worth: float = 1) -> float:
    """The true coverage itself varies with the calibration rows, as a Beta (Vovk 2012)."""
    shapes = level * (n_calibration + 1), (1 - level) * (n_calibration + 1)
    n_rows = max(round(worth * len(covered)), 1)
    return float(stats.betabinom.cdf(round(covered.mean() * n_rows), n_rows, *shapes))


def _differ(counts: NDArray[np.int64], significance: float) -> bool:
    """Whether two rows of counts differ beyond chance. Thin bins need the exact test."""
    if stats.chi2_contingency(counts).pvalue >= significance:
        return False
    if stats.contingency.expected_freq(counts).min() >= 5:
        return True
    exact = [stats.fisher_exact([own, counts.sum(1) - own]).pvalue for own in counts.T]
    return bool(min(exact) * len(exact) < significance)
