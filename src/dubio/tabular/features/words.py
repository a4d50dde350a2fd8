"""Inputs with too many columns for a network: the words of free text, and sparse matrices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.checks import as_tensor
from dubio._base.privacy import MIN_ROWS
from dubio.storage import storable

Sparse: TypeAlias = Any  # SciPy's csr_array, which has no type stubs.

_MAX_TERMS = 20_000
# A sparse matrix with more columns is summarised for the networks and trees, in a few components.
MAX_DENSE_COLUMNS = 300
_COMPONENTS, _ROWS_PER_COMPONENT = 48, 10


@storable("vocabulary")
@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A text column's words and pairs of words, as TF-IDF. Each is in five rows or more."""

    name: str
    terms: list[str]
    rarities: Tensor

    @classmethod
    def fit(cls, values: pd.Series) -> Self:
        from sklearn.feature_extraction.text import TfidfVectorizer

        options = {"min_df": MIN_ROWS, "max_features": _MAX_TERMS, **_READING}
        found = TfidfVectorizer(**options).fit(_texts(values))
        return cls(values.name, found.get_feature_names_out().tolist(), as_tensor(found.idf_))

    @cached_property
    def _vectoriser(self) -> Any:
        from sklearn.feature_extraction.text import TfidfVectorizer

        vectoriser = TfidfVectorizer(vocabulary=self.terms, **_READING)
        vectoriser.idf_ = self.rarities.numpy()
        return vectoriser

    def __call__(self, frame: pd.DataFrame) -> Sparse:
        if frame.empty:
            return scipy.sparse.csr_array((0, len(self.terms)))
        return scipy.sparse.csr_array(self._vectoriser.transform(_texts(frame[self.name])))


_READING = {"token_pattern": r"\w+", "ngram_range": (1, 2), "sublinear_tf": True}


def words_of(frame: pd.DataFrame, vocabularies: list[Vocabulary]) -> Sparse | None:
    parts = [vocabulary(frame) for vocabulary in vocabularies]
    return scipy.sparse.hstack(parts, "csr") if parts else None


def _texts(values: pd.Series) -> list[str]:
    return values.astype("string").fillna("").tolist()


@storable("sparse_columns")
@dataclass(frozen=True, eq=False)
class SparseColumns:
    """Of `n_columns`, those `kept` that five rows have, and their leading `components`."""

    n_columns: int
    kept: Tensor
    scale: float
    components: Tensor

    @classmethod
    def fit(cls, matrix: Sparse) -> Self:
        from sklearn.utils.extmath import randomized_svd

        kept = np.flatnonzero((matrix != 0).sum(0) >= MIN_ROWS)
        if not len(kept):
            raise ValueError(f"no column of the sparse matrix has a value in {MIN_ROWS} rows")
        used = matrix[:, kept]
        count = max(min(_COMPONENTS, len(kept), matrix.shape[0] // _ROWS_PER_COMPONENT), 1)
        components = randomized_svd(used, count, random_state=0)[2]
        scale = float(np.sqrt(matrix.shape[0] / used.power(2).sum()))
        return cls(matrix.shape[1], torch.from_numpy(kept), scale, as_tensor(components.T).float())

    def words(self, matrix: Sparse) -> Sparse:
        """Rows of about unit length."""
        if matrix.shape[1] != self.n_columns:
            raise ValueError(f"X has {matrix.shape[1]} features, but {self.n_columns} are expected")
        return matrix[:, self.kept.numpy()] * self.scale

    def summary(self, words: Sparse) -> pd.DataFrame:
        return pd.DataFrame(words @ self.components.double().numpy())


def as_sparse(X: object) -> Sparse:
    matrix = scipy.sparse.csr_array(X, dtype=float)
    if not np.isfinite(matrix.data).all():
        raise ValueError("a wide sparse matrix may hold no NaN or infinity")
    return matrix
