"""The report: one page that says whether a model can be trusted. It runs and fetches nothing."""

import base64
import io
from collections.abc import Callable
from functools import partial

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubio import plots
from dubio._base.checks import readable
from dubio.evaluation import verdicts
from dubio.evaluation.profile import ProfiledColumn
from dubio.evaluation.scores import Assessment, per_row
from dubio.predictive import ClassPredictive

_SHOWN_ROWS = 10
_CAPTIONS = {
    "coverage": "Coverage should reach the line at every level.",
    "pit": "A U shape means overconfidence, and a hump means too much caution.",
    "reliability": "Points under the line mean overconfidence.",
    "risk_coverage": "The error left if the most doubtful rows are referred.",
    "split": "Rows high up would gain from more data. Rows to the right are noisy.",
    "novelty": "A pile at the right means rows unlike any in training.",
}


def render(
    assessment: Assessment,
    rows: pd.DataFrame,
    answers: pd.DataFrame,
    columns: list[ProfiledColumn],
    n_reference: int,
    **headline: object,
) -> str:
    """`answers` are the model's for the assessed `rows`; novelty is a rank among `n_reference`.

    Every column of `rows` is shown. `headline` holds the `title`, `targets` and `scores`.
    """
    predictive, y = assessment.predictive.as_tensors(), assessment.y
    novelty = answers.iloc[:, -1].to_numpy()
    classes = predictive.classes if isinstance(predictive, ClassPredictive) else None
    found = [
        verdicts.coverage(assessment, "intervals" if classes is None else "sets"),
        verdicts.slices(assessment, columns),
        verdicts.drift(columns, novelty, n_reference),
        verdicts.more_data(assessment),
    ]
    fit: Callable[..., Axes] = plots.pit if classes is None else plots.reliability
    drawings = [
        partial(plots.coverage, y, assessment.regions_at, classes=classes),
        partial(fit, y, predictive),
        partial(plots.risk_coverage, per_row(predictive.total), per_row(assessment.errors)),
        partial(plots.split, predictive),
        partial(plots.novelty, novelty),
    ]
    least_known = per_row(predictive.epistemic).argsort()[::-1][:_SHOWN_ROWS]
    answers = answers.loc[:, ~answers.columns.str.contains("_prob_")].set_axis(rows.index)
    table = pd.concat([answers, rows], axis=1).iloc[least_known]
    figures = {_CAPTIONS[draw.func.__name__]: _as_svg(draw) for draw in drawings}
    templates = Environment(loader=PackageLoader("dubio.evaluation", ""), autoescape=True)
    templates.filters["shown"] = _shown
    page = templates.get_template("page.html")
    return page.render(headline, n_rows=len(rows), verdicts=found, figures=figures, table=table)


def _shown(value: object) -> str:
    return "" if value is None or value is pd.NA else readable(value)[:80]


def _as_svg(draw: Callable[..., Axes]) -> str:
    figure = Figure((4.4, 3.2), 150, layout="constrained")
    draw(ax=figure.subplots())
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
