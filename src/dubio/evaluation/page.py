"""The report's page. It has no script, and fetches nothing."""

import base64
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from dubio import plots
from dubio._base.checks import readable
from dubio.evaluation import verdicts

_DOUBTFUL_ROWS, _SHOWN_COLUMNS = 10, 12


def render(
    model: Any, rows: pd.DataFrame, y: Any, level: float, scores: dict[str, float], title: str
) -> str:
    """`rows` and `y` are labelled rows; `scores` may come from more rows than these."""
    fitted, predictive = model.fitted_, model.predict_dist(rows)
    cells, answers = model.read_cells(rows), model.predict_frame(rows, level)
    novelty = answers[f"{model.target_names_[0]}_novelty"].to_numpy()
    classes = getattr(model, "classes_", None)
    if classes is None:
        regions_at, y = partial(fitted.conformal.interval, predictive), y.reshape(predictive.shape)
        lower, upper = np.moveaxis(regions_at(level).numpy(), -1, 0)
        covered, losses = _per_row((lower <= y) & (y <= upper)), _per_row(abs(predictive.mean - y))
        fit = (
            "A U shape means overconfidence, and a hump means too much caution.",
            partial(plots.pit, y, predictive),
        )
    else:
        regions_at = partial(fitted.conformal.label_set, predictive)
        positions = predictive.positions(y).numpy()
        covered = regions_at(level).numpy()[np.arange(len(rows)), positions]
        losses = predictive.probs.argmax(1) != positions
        fit = (
            "Points under the line mean overconfidence.",
            partial(plots.reliability, y, predictive),
        )
    figures = [
        (
            "Coverage should reach the line at every level.",
            partial(plots.coverage, y, regions_at, classes=classes),
        ),
        fit,
        (
            "The error left if the most doubtful rows are referred.",
            partial(plots.risk_coverage, _per_row(predictive.total), losses),
        ),
        (
            "Rows high up would gain from more data. Rows to the right are noisy.",
            partial(plots.split, predictive),
        ),
        ("A pile at the right means rows unlike any in training.", partial(plots.novelty, novelty)),
    ]
    doubtful = _per_row(predictive.epistemic).argsort()[::-1][:_DOUBTFUL_ROWS]
    table = pd.concat(
        [answers.loc[:, ~answers.columns.str.contains("_prob_")], rows.iloc[:, :_SHOWN_COLUMNS]],
        axis=1,
    )
    template = Environment(
        loader=PackageLoader("dubio.evaluation", ""), autoescape=True
    ).get_template("page.html")
    return template.render(
        title=title,
        targets=model.target_names_,
        n_rows=len(rows),
        verdicts=[
            verdicts.coverage(
                covered,
                level,
                len(fitted.conformal.scores),
                "intervals" if classes is None else "sets",
            ),
            verdicts.slices(fitted, cells, covered, level),
            verdicts.drift(fitted, cells, novelty),
            verdicts.more_data(predictive),
        ],
        scores={name.replace("_", " "): _shown(value) for name, value in scores.items()},
        figures=[(caption, _drawn(draw)) for caption, draw in figures],
        columns=["row", *table.columns],
        doubtful=[[i + 1, *map(_shown, row)] for i, *row in table.iloc[doubtful].itertuples()],
    )


def _per_row(values: Any) -> Any:
    return values.reshape(len(values), -1).mean(1)


def _shown(value: Any) -> str:
    return "" if value is None or value is pd.NA else readable(value)[:80]


def _drawn(draw: Callable[..., Any]) -> str:
    figure, image = Figure((4.4, 3.2), 150, layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
