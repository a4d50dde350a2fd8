"""Each class on its own, since an average over rows hides the rare ones."""

import numpy as np
import pandas as pd

from dubio import metrics
from dubio._base.checks import listed
from dubio.evaluation.constant import Constant
from dubio.evaluation.scores import Assessment
from dubio.evaluation.verdicts import FALSE_ALARMS, MAX_DETAILS, MIN_ROWS, Verdict, chance_of_so_few
from dubio.predictive import ClassPredictive

_MIN_CLASS_ROWS = 5


def by_class(assessment: Assessment, constant: Constant) -> pd.DataFrame:
    """A row for each class. `expected` is the number of its rows that the probabilities promise."""
    assert isinstance(assessment.predictive, ClassPredictive)
    is_class, probs = assessment.outcomes.numpy() == 1, assessment.means.numpy()
    counts = is_class.sum(0)
    divisors = np.where(counts > 0, counts, np.nan)
    aucs = [
        metrics.auroc(own[~marks], own[marks]) if 0 < marks.sum() < len(marks) else np.nan
        for own, marks in zip(probs.T, is_class.T, strict=True)
    ]
    columns = {
        "rows": counts,
        "expected": probs.sum(0),
        "baseline expected": len(probs) * constant.mean.numpy(),
        "coverage": assessment.covered @ is_class / divisors,
        "baseline coverage": constant.label_set(assessment.level).double().numpy(),
        "recall": (1 - assessment.errors.numpy()) @ is_class / divisors,
        "baseline recall": (np.arange(len(counts)) == int(constant.mean.argmax())).astype(float),
        "auc": aucs,
    }
    return pd.DataFrame(columns, pd.Index(assessment.predictive.classes, name="class"))


def coverage(assessment: Assessment, classes: pd.DataFrame, worth: float = 1) -> Verdict:
    question, level = "Is every class covered?", assessment.level
    assert assessment.conformal.positions is not None
    n_held_out = assessment.conformal.positions.bincount(minlength=len(classes)).tolist()
    tested = np.flatnonzero(classes.rows >= _MIN_CLASS_ROWS)
    if len(tested) < 2:
        return Verdict(question, "note", "Too few rows to tell.")
    failed = []
    for place in tested:
        covered = assessment.covered[assessment.outcomes[:, place].numpy() == 1]
        chance = chance_of_so_few(covered, level, max(n_held_out[place], MIN_ROWS), worth)
        if chance < FALSE_ALARMS / len(tested):
            failed.append(int(place))
    labels = classes.index.tolist()

    def held(place: int) -> str:
        share, n_rows = classes.coverage.iloc[place], classes.rows.iloc[place]
        counts = f"{round(share * n_rows):,} of its {n_rows:,} rows"
        return f"The sets hold {labels[place]!r} for {counts} ({share:.0%})"

    if not failed:
        worst = int(tested[classes.coverage.iloc[tested].argmin()])
        return Verdict(question, "pass", f"Yes, within chance. {held(worst)}, which is the least.")
    failed.sort(key=lambda place: classes.coverage.iloc[place])
    details = [f"{held(place)}, and promise {level:.0%}." for place in failed[:MAX_DETAILS]]
    if assessment.per_class is False:
        details.append("These are the smallest sets. The default sets cover each class.")
    else:
        details.append("Calibrate the model on fresh rows that have 30 or more of each class.")
    answer = f"No. They miss {listed([labels[place] for place in failed])} too often."
    return Verdict(question, "fail", answer, tuple(details))
