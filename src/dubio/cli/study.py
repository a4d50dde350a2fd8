"""A training file, divided into inputs, targets and the columns that guide the fit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dubio.files import cells
from dubio.files.frames import spelled_as
from dubio.files.reading import read_cells, settled_dialect
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.plausibility import PlausibilityClassifier
from dubio.tabular.estimators.regressor import Regressor

_MAX_CODES = 10


@dataclass(frozen=True, eq=False)
class Study:
    inputs: pd.DataFrame
    targets: pd.DataFrame
    classifies: bool
    options: dict[str, Any]
    guides: dict[str, Any]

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
        frame = read_cells(path)
        if frame.empty:
            raise ValueError(f"{path} has a header but no rows")

        def found(names: list[Any] | None) -> list[str]:
            return [spelled_as(name, frame.columns, str(path)) for name in names or [] if name]

        targets, dialect = list(dict.fromkeys(found(targets))), settled_dialect(frame, dialect)
        guides: dict[str, Any] = {"groups": next(iter(found([group])), None)}
        guides["time"] = next(iter(found([time])), None)
        for name in found([weight]):
            guides["sample_weight"] = cells.read_numbers(frame[name], dialect)
        classifies = task == "classification" or (
            task == "auto" and _holds_labels(frame[targets[0]], dialect)
        )
        read = labels if classifies else cells.read_numbers
        return cls(
            frame.drop(columns=targets + found(drop) + found([weight])),
            pd.DataFrame({name: read(frame[name], dialect) for name in targets}),
            classifies,
            {"categorical": found(categorical), "dialect": dialect},
            guides,
        )

    def estimator(self, **options: Any) -> Any:
        return (Classifier if self.classifies else Regressor)(**self.options, **options)

    def fit_plausibility(self, model: str) -> PlausibilityClassifier:
        if not self.classifies or any(guide is not None for guide in self.guides.values()):
            raise ValueError(
                "plausibility is for classes, and takes no --group, --time or --weight"
            )
        return PlausibilityClassifier(model, **self.options).fit(self.inputs, self.targets)

    def fit(self, estimator: Any, rows: Any = slice(None)) -> Any:
        guides = {k: v[rows] if isinstance(v, np.ndarray) else v for k, v in self.guides.items()}
        return estimator.fit(self.inputs.iloc[rows], self.targets.iloc[rows], **guides)


def labels(values: pd.Series, dialect: cells.Dialect) -> Any:
    """Each label in its commonest spelling, or None for a gap."""
    values = dialect.blanked(values)
    if pd.api.types.is_numeric_dtype(values):
        gaps = np.isnan(read := cells.read_numbers(values, dialect))
        whole = (read[~gaps] == read[~gaps].round()).all()
        return (values if whole else values.astype(str)).astype(object).mask(gaps, None).to_numpy()
    return cells.tidied(values)


def _holds_labels(values: pd.Series, dialect: cells.Dialect) -> bool:
    """Text, two values, or a few whole numbers. Codes read as amounts would give wrong answers."""
    values = dialect.blanked(values)
    if not cells.holds_numbers(values, dialect) or cells.zero_padded(values):
        return True
    read = cells.read_numbers(values, dialect)
    distinct = np.unique(read[~np.isnan(read)])
    few = 2 <= len(distinct) <= max(min(_MAX_CODES, len(read) // 5), 2)
    return few and bool((distinct == distinct.round()).all())
