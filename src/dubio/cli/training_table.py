"""A training file, divided into inputs, targets and the columns that guide the fit."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dubio._base.arrays import Floats, Labels, Positions
from dubio.files import cells
from dubio.files.numbers import mixed_units, number_style, read_numbers
from dubio.files.reading import read_cells, settled_dialect
from dubio.files.table import Table, spelled_as
from dubio.files.totals import check_no_totals
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.plausibility import PlausibilityClassifier
from dubio.tabular.estimators.regressor import Regressor

# Whole numbers with more values than this, or fewer rows for each, are amounts and not codes.
_MAX_CODES, _ROWS_PER_CODE = 10, 5


@dataclass(frozen=True, eq=False)
class TrainingTable:
    inputs: Table
    targets: pd.DataFrame
    classifies: bool
    dialect: cells.Dialect
    categorical: list[str]
    group: str | None
    time: str | None
    weight: Floats | None

    @classmethod
    def read(
        cls,
        path: Path,
        targets: list[str],
        task: str,
        dialect: cells.Dialect,
        drop: list[str] | None,
        categorical: list[str] | None,
        group: str | None,
        time: str | None,
        weight: str | None = None,
    ) -> Self:
        table = read_cells(path, dialect)
        frame = table.frame
        if frame.empty:
            raise ValueError(f"{path} has a header but no rows")

        def found(name: str) -> str:
            return spelled_as(name, frame.columns, str(path), table.hint)

        targets = list(dict.fromkeys(map(found, targets)))
        dialect = settled_dialect(table, dialect)
        group, time, weight = (found(name) if name else None for name in (group, time, weight))
        classifies = task == "classification"
        if task == "auto":
            classifies = _holds_labels(frame[targets[0]], dialect)
        outcomes = frame[targets]
        if classifies:
            outcomes = pd.DataFrame({name: _read_labels(frame[name], dialect) for name in targets})
        else:
            check_no_totals(frame, read_numbers(frame[targets[0]], dialect))
        weights = None if weight is None else read_numbers(frame[weight], dialect)
        left_out = [*targets, *map(found, drop or []), *([weight] if weight else [])]
        inputs = replace(table, frame=frame.drop(columns=left_out), named=True)
        categorical = [found(name) for name in categorical or []]
        return cls(inputs, outcomes, classifies, dialect, categorical, group, time, weights)

    def fit(self, rows: Positions | slice = slice(None), **options: Any) -> Classifier | Regressor:
        kind = Classifier if self.classifies else Regressor
        estimator = kind(categorical=self.categorical, dialect=self.dialect, **options)
        X, y = self.inputs.holding(self.inputs.frame.iloc[rows]), self.targets.iloc[rows]
        weight = None if self.weight is None else self.weight[rows]
        return estimator.fit(X, y, weight, groups=self.group, time=self.time)

    def fit_plausibility(self, model: str) -> PlausibilityClassifier:
        if not self.classifies or self.group or self.time or self.weight is not None:
            raise ValueError(
                "plausibility is for classes, and takes no --group, --time or --weight"
            )
        estimator = PlausibilityClassifier(
            model, categorical=self.categorical, dialect=self.dialect
        )
        return estimator.fit(self.inputs, self.targets)


def _read_labels(values: pd.Series, dialect: cells.Dialect) -> Labels:
    """Each label in its commonest spelling, or None for a gap."""
    values = dialect.blanked(values)
    if not pd.api.types.is_numeric_dtype(values):
        if cells.na_label(values) == "unclear":
            raise ValueError(
                f"the target {values.name!r} holds 'NA' about as often as its classes; pass "
                "--missing NA if it marks a gap, or give that class another name"
            )
        return cells.tidied(values)
    numbers = read_numbers(values, dialect)
    gaps = np.isnan(numbers)
    whole = (numbers[~gaps] == numbers[~gaps].round()).all()
    return (values if whole else values.astype(str)).astype(object).mask(gaps, None).to_numpy()


def _holds_labels(values: pd.Series, dialect: cells.Dialect) -> bool:
    """Text, two values, or a few whole numbers. Codes read as amounts would give wrong answers."""
    values = dialect.blanked(values)
    style = number_style(values, dialect)
    if style is None:
        return not mixed_units(values)
    if cells.zero_padded(values):
        return True
    numbers = style.read(values)
    distinct = np.unique(numbers[~np.isnan(numbers)])
    few = 2 <= len(distinct) <= max(min(_MAX_CODES, len(numbers) // _ROWS_PER_CODE), 2)
    return few and bool((distinct == distinct.round()).all())
