"""The report: one page that says whether a model can be trusted. It runs and fetches nothing."""

import base64
import html
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubio import plots
from dubio._base.arrays import Floats, Positions
from dubio._base.checks import readable
from dubio._base.output import PathLike, replacing
from dubio.evaluation.scores import Assessment, per_row
from dubio.evaluation.verdicts import Verdict
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive

Drawings = dict[str, Callable[..., Axes]]
_SHOWN_ROWS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `dubio.evaluate` found. It prints as text, and shows as a page in a notebook.

    Each of the `verdicts` has a `question`, an `answer`, `details`, and a `state` of "pass",
    "fail" or "note". `least_known` holds the rows with the most epistemic uncertainty.
    `baseline` has the `scores` of a model that ignores the inputs, and `classes` each class's.
    """

    verdicts: list[Verdict]
    scores: dict[str, float]
    least_known: pd.DataFrame
    drawings: Drawings
    targets: list[str]
    n_rows: int
    title: str = "these rows"
    baseline: dict[str, float] = field(default_factory=dict)
    classes: pd.DataFrame | None = None

    def save(self, path: PathLike) -> None:
        """Write the report as one HTML page."""
        page = self._page()
        with replacing(path) as draft:
            draft.write_text(page, "utf-8")

    def __repr__(self) -> str:
        tables = [pd.DataFrame(self.score_rows(), columns=["", "model", "baseline"]).set_index("")]
        tables += [] if self.classes is None else [self.classes]
        texts = [table.map(_shown).to_string() for table in tables]
        return "\n\n".join(["\n".join(map(str, self.verdicts)), *texts])

    def score_rows(self) -> list[tuple[str, float, float | None]]:
        """Each score's name in words, its value, and the baseline's."""
        pairs = self.scores.items()
        return [(name.replace("_", " "), own, self.baseline.get(name)) for name, own in pairs]

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles leave the notebook's alone."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'

    def _page(self) -> str:
        figures = {caption: _as_svg(draw) for caption, draw in self.drawings.items()}
        templates = Environment(loader=PackageLoader("dubio.evaluation", ""), autoescape=True)
        templates.filters["shown"] = _shown
        return templates.get_template("page.html").render(
            vars(self), figures=figures, score_rows=self.score_rows()
        )


def drawings_of_outcomes(assessment: Assessment) -> Drawings:
    predictive, y = assessment.predictive.as_tensors(), assessment.y
    classes = predictive.classes if isinstance(predictive, ClassPredictive) else None
    found: Drawings = {
        "Coverage should reach the line at every level.": partial(
            plots.coverage, y, assessment.regions_at, classes=classes
        )
    }
    if isinstance(predictive, ClassPredictive):
        found["Points under the line mean overconfidence."] = partial(
            plots.reliability, y, predictive
        )
    else:
        assert isinstance(predictive, RegressionPredictive)
        caption = "A U shape means overconfidence, and a hump means too much caution."
        found[caption] = partial(plots.pit, y, predictive)
    found["The error left if the most doubtful rows are referred."] = partial(
        plots.risk_coverage, per_row(predictive.total), per_row(assessment.errors)
    )
    return found


def drawings_of_inputs(predictive: Predictive, novelty: Floats) -> Drawings:
    return {
        "Rows high up would gain from more data. Rows to the right are noisy.": partial(
            plots.split, predictive
        ),
        "A pile at the right means rows unlike any in training.": partial(plots.novelty, novelty),
    }


def least_known_rows(predictive: Predictive) -> Positions:
    return per_row(predictive.as_tensors().epistemic).argsort()[::-1][:_SHOWN_ROWS].copy()


def least_known(chosen: Positions, answers: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """`answers` are the model's for the `rows`."""
    answers = answers.loc[:, ~answers.columns.str.contains("_prob_")].set_axis(rows.index)
    return pd.concat([answers, rows], axis=1).iloc[chosen]


def _shown(value: object) -> str:
    return "" if pd.isna(value) is True else readable(value)[:80]


def _as_svg(draw: Callable[..., Axes]) -> str:
    figure = Figure((4.4, 3.2), 150, layout="constrained")
    draw(ax=figure.subplots())
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
