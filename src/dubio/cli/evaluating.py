"""`dubio evaluate`."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dubio._base.checks import check_level
from dubio.cli.display import say, show
from dubio.cli.outcomes import is_known, with_outcomes
from dubio.evaluation.report import Report
from dubio.evaluation.scores import Assessment, Outcomes, overall_scores
from dubio.files import cells
from dubio.files.table import Table
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.evaluating import assess, evaluate
from dubio.tabular.estimators.regressor import Regressor

_REPORT_ROWS = 20_000


def score_file(
    model: Classifier | Regressor,
    data: Path,
    level: float,
    report: Path | None,
    dialect: cells.Dialect,
    also_shown: Sequence[str],
    per_class: bool | None,
) -> Report:
    """Scores are sums over batches, and all else takes a sample, so memory stays level."""
    check_level(level, "--level")
    if also_shown and report is None:
        raise ValueError("--show adds a column to the report, so it needs --report")
    labelled, unlabelled = _Reservoir(), _Reservoir()

    def assessments() -> Iterator[Assessment]:
        for table, y in with_outcomes(model, data, dialect, may_lack=True):
            known = is_known(y)
            unlabelled.add(table.holding(table.frame[~known]), y[~known])
            if known.any():
                own = table.holding(table.frame[known])
                labelled.add(own, y[known])
                yield assess(model, own, y[known], level, per_class)

    scores = overall_scores(assessments())
    counts = {"rows": scores.pop("rows"), "rows_without_target": unlabelled.n_rows, "level": level}
    sample = labelled if counts["rows"] else unlabelled
    if sample.table is None or sample.table.frame.empty:
        raise ValueError(f"{data} has no rows")
    y = sample.y if counts["rows"] else None
    found = evaluate(model, sample.table, y, level=level, show=also_shown, per_class=per_class)
    scores = found.scores | scores if counts["rows"] else found.scores
    if report is not None:
        replace(found, scores=scores, title=data.name).save(report)
    return replace(found, scores=counts | scores)


def print_report(report: Report, as_json: bool) -> None:
    """With no outcomes, the verdicts say what the scores mean, so they come with JSON too."""
    if as_json:
        scores = report.scores | {f"baseline_{name}": own for name, own in report.baseline.items()}
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in scores.items()}, indent=2))
        for verdict in [] if report.scores["rows"] else report.verdicts:
            print(verdict, file=sys.stderr)
        return
    rows = [(name, own, "" if other is None else other) for name, own, other in report.score_rows()]
    show(["score", "value", "baseline" if report.baseline else ""], rows)
    if report.classes is not None:
        classes = report.classes[["rows", "expected", "coverage", "recall", "auc"]]
        say()
        show(["class", *classes.columns], classes.itertuples())
    for line in (line for own in report.verdicts for line in ["", *str(own).splitlines()]):
        say(line)


class _Reservoir:
    """An even random sample of all the rows added: those with the least random priorities."""

    def __init__(self) -> None:
        self.table: Table | None = None
        self.y: Outcomes = np.empty(0)
        self.priorities = np.empty(0)
        self.n_rows = 0
        self.generator = np.random.default_rng(0)

    def add(self, table: Table, y: Outcomes) -> None:
        rows = table.frame
        self.n_rows += len(rows)
        priorities = np.append(self.priorities, self.generator.random(len(rows)))
        if self.table is not None:
            rows = pd.concat([self.table.frame, rows])
            y = np.concatenate([self.y, y])
        kept = np.sort(priorities.argsort()[:_REPORT_ROWS])
        self.table = table.holding(rows.iloc[kept])
        self.y, self.priorities = y[kept], priorities[kept]
