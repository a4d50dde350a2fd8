"""Made-up rows and a model's answers to them, by which a file knows that model again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.privacy import MIN_ROWS, blurred
from dubio.storage import storable

_ROWS, _SAMPLE, _MAX_COLUMNS = 8, 2000, 2000


@storable("probe")
@dataclass(frozen=True, eq=False)
class Probe:
    """Each column's made-up `values` and its dtype. `form` is "frame", "array" or "series"."""

    form: str
    names: list[str]
    values: list[list[object]]
    dtypes: list[str]
    answers: Tensor | None = None

    @classmethod
    def fit(cls, X: Any, answer: Callable[[Any], Tensor]) -> Self | None:
        """None if no rows can be made up that the model takes."""
        if scipy.is_sparse(X):
            if X.shape[1] > _MAX_COLUMNS:
                return None
            X = X[:_SAMPLE].toarray()
        frame = pd.DataFrame(X).iloc[:_SAMPLE]
        form = (
            "frame" if isinstance(X, pd.DataFrame) else "array" if np.ndim(X[:1]) == 2 else "series"
        )
        generator = np.random.default_rng(0)
        values = [generator.permutation(_typical(own)).tolist() for _, own in frame.items()]
        fields = form, list(map(str, frame.columns)), values, list(map(str, frame.dtypes))
        try:
            return cls(*fields, answer(cls(*fields)._rows()))
        except Exception:  # The user's model may refuse them in any way.
            return None

    def matches(self, answer: Callable[[Any], Tensor]) -> bool:
        found = answer(self._rows())
        assert self.answers is not None
        return found.shape == self.answers.shape and found.allclose(self.answers, 1e-3, 1e-3)

    def _rows(self) -> object:
        columns = zip(self.names, self.values, self.dtypes, strict=True)
        frame = pd.DataFrame({name: pd.Series(own).astype(dtype) for name, own, dtype in columns})
        return {"frame": frame, "array": frame.to_numpy(), "series": frame.iloc[:, 0]}[self.form]


def _typical(values: pd.Series) -> Any:
    """Blurred quantiles, values that five rows share, or else words that they do."""
    values = values.dropna()
    if values.dtype.kind in "iuf" and len(values):
        ordered = blurred(np.sort(values.to_numpy(float)))
        return ordered[(2 * np.arange(_ROWS) + 1) * len(ordered) // (2 * _ROWS)]
    counts = values.value_counts()
    if not (counts >= MIN_ROWS).any():
        counts = values.astype(str).str.split().map(set).explode().value_counts()
        counts = counts.sort_index().sort_values(ascending=False, kind="stable")
    common = counts.index[counts >= MIN_ROWS][:_ROWS].tolist() or [""]
    plain = [own if isinstance(own, int | float) else str(own) for own in common]
    return np.resize(np.array(plain, dtype=object), _ROWS)
