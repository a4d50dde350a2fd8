"""A typical row, and rows that take some of their columns from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio.evaluation.profile import Profile
from dubio.files.table import Table
from dubio.tabular.features.columns import Category, Column, Date, Ignored, Number, Text
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets

INDEX = "(index)"  # Stands for a frame's index of dates, where that tells the time.


def typical_row(fitted: Fitted[Targets], frame: pd.DataFrame) -> pd.DataFrame:
    """Each column's median or commonest value in training, and an empty text.

    The user's own model may read a column that dubio ignores. That takes the first row's value.
    """
    values: dict[str, object] = {}
    for column, profile in zip(fitted.encoder.columns, fitted.profiles, strict=True):
        own = frame[column.name] if column.name in frame else pd.Series([None])
        if isinstance(column, Ignored):
            values[column.name] = own.iloc[0] if fitted.given and len(own) else None
        else:
            values[column.name] = _typical(column, profile, own)
    return pd.DataFrame([values])


def _typical(column: Column, profile: Profile | None, given: pd.Series) -> object:
    if isinstance(column, Text) or profile is None:
        return ""
    if isinstance(column, Category):
        code = next(int(own) for own in profile.marks if own < len(column.levels))
        for spellings in (given, pd.Series(column.spellings, dtype=object)):
            if len(found := spellings[column.codes(spellings) == code]):
                return found.iloc[0]
        return column.levels[code]
    below = profile.counts[: len(profile.marks)].cumsum(0)
    median = float(profile.marks[int((2 * below < below[-1]).sum())])
    if isinstance(column, Date):
        moment = pd.Timestamp(round(median), unit="s", tz="UTC").tz_convert(column.style.zone)
        return moment if getattr(given.dtype, "tz", None) else moment.tz_localize(None)
    assert isinstance(column, Number)
    return median


@dataclass(frozen=True, eq=False)
class Players:
    """The `names` of the columns that can matter, and which of them owns each part of a row."""

    names: list[str]
    of_cells: Tensor
    of_stamps: Tensor
    of_words: Tensor

    @classmethod
    def of(cls, fitted: Fitted[ClassTarget] | Fitted[NumericTargets]) -> Self:
        columns = fitted.encoder.columns
        sources = [] if fitted.timeline is None else fitted.timeline.sources
        stamps: list[str] = [
            INDEX if source.reading == "index" else source.name for source in sources
        ]
        read: list[str] = [
            own.name for own in columns if fitted.given or not isinstance(own, Ignored)
        ]
        names = list(dict.fromkeys([*read, *stamps]))
        cells = [columns[owner].name for owner in fitted.encoder.owners.tolist()]
        words = [own.name for own in fitted.vocabularies for _ in own.terms]
        places = {name: place for place, name in enumerate(names)}
        owners = (
            torch.tensor([places[name] for name in own], dtype=torch.long)
            for own in (cells, stamps, words)
        )
        return cls(names, *owners)

    def mixed(self, rows: Inputs, typical: Inputs, members: Tensor) -> Inputs:
        """For each row and then each coalition, the row's own values where `members` says."""

        def mix(own: Tensor, other: Tensor, owners: Tensor) -> Tensor:
            return own[:, None].where(members[:, owners], other).flatten(0, 1)

        cells, stamps, words = mix(rows.cells, typical.cells, self.of_cells), None, None
        if rows.stamps is not None and typical.stamps is not None:
            stamps = mix(rows.stamps, typical.stamps, self.of_stamps)
        if rows.words is not None:  # The typical text has no words.
            words = scipy.sparse.csr_array(rows.words[np.arange(len(rows)).repeat(len(members))])
            coalition = np.arange(len(cells)).repeat(np.diff(words.indptr)) % len(members)
            words.data *= members.numpy()[coalition, self.of_words.numpy()[words.indices]]
        return Inputs(cells, words, stamps=stamps)

    def mixed_table(self, table: Table, typical: pd.DataFrame, members: Tensor) -> Table:
        """The same in the user's own values, for the user's own model."""
        n_rows, columns = len(table.frame), {}
        for name, own in table.frame.items():
            if name not in self.names:
                continue
            is_own = members[:, self.names.index(name)].numpy()
            sources = np.where(is_own, np.arange(n_rows)[:, None], n_rows).ravel()
            both = pd.concat([own, typical[name]], ignore_index=True)
            columns[name] = both.iloc[sources].reset_index(drop=True)
        return table.holding(pd.DataFrame(columns))

    def differ(self, rows: Inputs, typical: Inputs) -> Tensor:
        """`[N, players]`: whether a row's value is not the typical one."""
        counts = torch.zeros(len(rows), len(self.names))
        pairs = (
            (rows.cells, typical.cells, self.of_cells),
            (rows.stamps, typical.stamps, self.of_stamps),
        )
        for own, other, owners in pairs:
            if own is not None and other is not None:
                is_same = (own == other) | (own.isnan() & other.isnan())
                counts.index_add_(1, owners, (~is_same).float())
        return counts > 0
