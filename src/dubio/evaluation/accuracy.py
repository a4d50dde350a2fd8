"""Whether the predictions themselves are worth having, and are right on average."""

import numpy as np
import pandas as pd
from scipy import stats

from dubio._base.checks import readable
from dubio.evaluation.constant import Constant
from dubio.evaluation.scores import Assessment, moments
from dubio.evaluation.verdicts import FALSE_ALARMS, MAX_DETAILS, MIN_ROWS, Verdict

_LOW_RECALL = 0.5
# With many rows, a bias too small to matter is beyond chance too. This is a share of the errors'
# spread, or of a class's count.
_SMALL_BIAS = 0.1


def skill(
    assessment: Assessment, constant: Constant, classes: pd.DataFrame | None, worth: float = 1
) -> Verdict:
    question = "Is it better than ignoring the inputs?"
    outcomes, means = assessment.outcomes, assessment.means
    if len(outcomes) < MIN_ROWS:
        return Verdict(question, "note", "Too few rows to tell.")
    if classes is None:
        own, theirs = ((guess - outcomes).square().mean(1) for guess in (means, constant.mean))
        found = f"Its typical error (RMSE) is {readable(float(own.mean().sqrt()))}, and always "
        found += f"answering the average would give {readable(float(theirs.mean().sqrt()))}."
    else:
        own, theirs = -(means * outcomes).sum(1).clamp(min=1e-12).log(), constant.losses(outcomes)
        found = f"Its log loss is {readable(float(own.mean()))}, and always answering with the "
        found += f"classes' shares would give {readable(float(theirs.mean()))}. Lower is better."
    gains = (theirs - own).numpy()
    margin = stats.norm.isf(FALSE_ALARMS) * gains.std() / (worth * len(gains)) ** 0.5
    details = () if classes is None else _on_classes(classes)
    if gains.mean() > margin:
        return Verdict(question, "pass", f"Yes. {found}", details)
    if gains.mean() < -margin:
        return Verdict(question, "fail", f"No, it is worse. {found}", details)
    return Verdict(question, "note", f"These rows do not show it. {found}", details)


def _on_classes(classes: pd.DataFrame) -> tuple[str, ...]:
    details = []
    if classes.auc.notna().any():
        details.append(
            f"Its AUC is {classes.auc.mean():.2f}, where 0.5 is chance and 1 is perfect."
        )
    recalls = classes.recall[(classes.recall < _LOW_RECALL) & (classes.rows >= MIN_ROWS)]
    for label, recall in recalls.nsmallest(MAX_DETAILS).to_dict().items():
        details.append(f"The likeliest label is right for {recall:.0%} of the rows of {label!r}.")
    if len(recalls):
        details.append(
            "If missing those is costly, use decide with your costs in place of predict."
        )
    return tuple(details)


def bias(
    assessment: Assessment,
    names: list[str],
    classes: pd.DataFrame | None,
    worth: float = 1,
    *,
    dated: bool = False,
) -> Verdict:
    """The model's own average is uncertain too, by as much as its held-out rows leave it.

    Forecasts share their ignorance of the level, so that does not average out over dated rows.
    """
    question = "Is it right on average?"
    outcomes, means = assessment.outcomes.numpy(), assessment.means.numpy()
    if len(outcomes) < MIN_ROWS:
        return Verdict(question, "note", "Too few rows to tell.")
    gaps = (means - outcomes).mean(0)
    predictive = assessment.predictive.as_tensors()
    claimed = moments(predictive)[1].mean(0).numpy()
    spreads = np.maximum((means - outcomes).var(0), claimed) ** 0.5
    errors = spreads * (1 / (worth * len(outcomes)) + 1 / len(assessment.conformal.scores)) ** 0.5
    small = _SMALL_BIAS * (spreads if classes is None else outcomes.mean(0))
    critical = stats.norm.isf(FALSE_ALARMS / 2 / len(gaps))
    limits = np.maximum(critical * errors, small)
    order = np.argsort(-abs(gaps) / np.maximum(limits, 1e-300))

    def described(place: int) -> str:
        if classes is None:
            predicted, observed = (
                readable(float(own[:, place].mean())) for own in (means, outcomes)
            )
            return f"Its average {names[place]} is {predicted}, and the outcomes' is {observed}."
        label, own = classes.index.tolist()[place], classes.iloc[place]
        return f"It expects {own.expected:,.0f} rows of {label!r}, and there are {own.rows:,.0f}."

    failed = [place for place in order if abs(gaps[place]) > limits[place]]
    if failed:
        details = tuple(map(described, failed[:MAX_DETAILS]))
        if dated and classes is None:
            shared = np.asarray(predictive.epistemic).mean(0) ** 0.5
            if (abs(gaps) <= np.hypot(limits, critical * shared)).all():
                answer = "No, but within the doubt that the forecasts state. An update would help."
                return Verdict(question, "note", answer, details)
        return Verdict(question, "fail", "No. Update or refit the model.", details)
    return Verdict(question, "pass", f"Yes, nearly. {described(order[0])}")
