"""`dubio evaluate`."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubio import metrics
from dubio._base.checks import check_level
from dubio.cli.display import show
from dubio.cli.predicting import inputs_of
from dubio.files import cells
from dubio.files.frames import spelled_as
from dubio.files.reading import read_batches
from dubio.storage import replacing

_ROWS_AT_ONCE = 8192
_REPORT_ROWS = 20_000


def score_file(
    model: Any, data: Path, level: float, report: Path | None, decimal: str | None
) -> dict[str, float]:
    """Scores are sums over batches, and the report takes a sample, so memory stays level."""
    if not hasattr(model, "predict_dist"):
        raise ValueError(
            "a plausibility model has no intervals or sets to evaluate; use dubio predict"
        )
    sample = _Sample()
    check_level(level, "--level")
    sums: Counter[str] = Counter()
    gaps: Any = 0
    used = left_out = 0
    for rows, y, dropped in labelled_batches(model, data, decimal):
        left_out += dropped
        if len(rows):
            predictive = model.predict_dist(rows)
            if report is not None:
                sample.add(rows, y)
            scores = scores_of(model, predictive, y, level)
            sums.update({name: value * len(rows) for name, value in scores.items()})
            gaps = gaps + metrics.calibration_gaps(y, predictive) * len(rows)
            used = used + len(rows)
    if not used:
        raise ValueError(f"{data} has no row with a target to score against")
    means = {name: total / used for name, total in sums.items()}
    if "rmse" in means:
        means["rmse"] **= 0.5
    means["calibration_error"] = float(abs(gaps / used).sum())
    if report is not None:
        from dubio.evaluation.page import render

        with replacing(report) as draft:
            draft.write_text(render(model, sample.rows, sample.y, level, means, data.name), "utf-8")
    return {"rows": used, "rows_without_target": left_out, "level": level} | means


class _Sample:
    """An even random sample of all the rows added."""

    def __init__(self) -> None:
        self.rows: Any = None
        self.y: Any = None
        self.lots, self.generator = np.empty(0), np.random.default_rng(0)

    def add(self, rows: pd.DataFrame, y: Any) -> None:
        lots = np.append(self.lots, self.generator.random(len(rows)))
        if self.rows is not None:
            rows, y = pd.concat([self.rows, rows]), np.concatenate([self.y, y])
        kept = np.sort(lots.argsort()[:_REPORT_ROWS])
        self.rows, self.y, self.lots = rows.iloc[kept], y[kept], lots[kept]


def labelled_batches(
    model: Any, data: Path, decimal: str | None
) -> Iterator[tuple[pd.DataFrame, Any, int]]:
    """Inputs and outcomes of the rows that have a target, and a count of those that have none."""
    for batch in read_batches(data, decimal):
        dialect = model.dialect or cells.Dialect()
        dialect = replace(dialect, decimal=decimal or dialect.decimal)
        names = [spelled_as(name, batch.columns, str(data)) for name in model.target_names_]
        if hasattr(model, "classes_"):
            y = _known_labels(dialect.blanked(batch[names[0]]), model.classes_)
        else:
            y = np.stack([cells.read_numbers(batch[name], dialect) for name in names], 1)
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            known = pd.DataFrame(y[some]).notna().all(axis=1).to_numpy()
            yield inputs_of(model, batch.iloc[some][known]), y[some][known], int((~known).sum())


def print_scores(scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in scores.items()}, indent=2))
    else:
        show(
            ["score", "value"], [(name.replace("_", " "), value) for name, value in scores.items()]
        )


def _known_labels(values: pd.Series, classes: Any) -> Any:
    """The model's own label for each cell. One that it never saw stays, for scoring to name."""
    how: Any = {
        "exact_case": cells.case_matters(pd.Series(classes)),
        "real": set(map(str, classes)),
    }
    own_codes, own_keys = cells.keys(pd.Series(classes), **how)
    own = {own_keys[code]: label for code, label in zip(own_codes, classes.tolist(), strict=True)}
    codes, keys = cells.keys(values, **how)
    return np.array([own.get(key, key or None) for key in keys], dtype=object)[codes]


def scores_of(model: Any, predictive: Any, y: Any, level: float) -> dict[str, float]:
    conformal = model.fitted_.conformal
    if hasattr(model, "classes_"):
        sets = conformal.label_set(predictive, level)
        return {
            "log_loss": metrics.nll(y, predictive),
            "accuracy": float(np.mean(model.classes_[predictive.probs.argmax(1)] == y)),
            "brier": metrics.brier(y, predictive),
            "coverage": metrics.coverage(y, sets, classes=model.classes_),
            "set_size": metrics.width(sets),
        }
    intervals = conformal.interval(predictive, level)
    return {
        "rmse": float(np.mean((predictive.mean - y.reshape(predictive.shape)) ** 2)),
        "crps": metrics.crps(y, predictive),
        "nll": metrics.nll(y, predictive),
        "coverage": metrics.coverage(y, intervals),
        "width": metrics.width(intervals),
        "interval_score": metrics.interval_score(y, intervals, level),
    }
