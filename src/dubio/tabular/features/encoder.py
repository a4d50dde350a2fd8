"""A table as one matrix: numbers, then flags, then codes. NaN marks what training never saw."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import Floats
from dubio._base.checks import as_tensor, check_columns
from dubio._base.chunks import chunk_slices
from dubio._base.privacy import blurred
from dubio.evaluation.profile import Profile, ProfiledColumn
from dubio.files.cells import Dialect
from dubio.files.numbers import NumberStyle, decimal_mark, settled
from dubio.files.table import Table
from dubio.storage import storable
from dubio.tabular.features import columns
from dubio.tabular.features.columns import Category, Column, Date, Ignored, Number, Text
from dubio.tabular.features.input_map import InputMap
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.scaling import Scaling

# Each opinion has its own, so more of them show a gap's effect more evenly.
_IMPUTATIONS = 16
_FEW_ROWS, _MANY_ROWS = 16, 5000
_CELLS_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Lead:
    """The first `cell` of a number, date or category, which decides its others.

    `index` is the column's place in the table, and `position` that of its encoded number.
    `needs_value` is off if training had enough gaps there to learn from.
    """

    column: Number | Date | Category
    index: int
    cell: int
    position: int | None
    needs_value: bool


@storable("encoder")
@dataclass(frozen=True, eq=False)
class Encoder:
    """`scalings` has one list for each column, with one entry for each number that it gives."""

    columns: list[Column]
    scalings: list[list[Scaling]]
    named: bool
    dialect: Dialect
    # A category with more levels is embedded, which is cheaper and shares what levels teach.
    max_one_hot: int = 16

    @classmethod
    def fit(
        cls,
        table: Table,
        categorical: Collection[str],
        dialect: Dialect,
        unused: dict[str, str],
        keep_rows: bool = False,
        order: str | None = None,
    ) -> Self:
        """`unused` names the columns to ignore, each with the reason. `order` names the time."""
        frame = table.frame
        check_columns(categorical, frame.columns, "the table")
        own_dialect = settled(dialect, frame)
        kinds = [
            Ignored(name, unused[name])
            if name in unused
            else columns.infer(
                name,
                values,
                categorical=name in categorical,
                dialect=own_dialect,
                keep_rows=keep_rows,
            )
            for name, values in frame.items()
        ]
        chosen = {*categorical, *unused, order}
        kinds = columns.without_identifiers(kinds, frame, chosen, dialect)
        if all(isinstance(kind, Ignored) for kind in kinds):
            reasons = "; ".join(f"{kind.name!r} is {kind.describe()}" for kind in kinds[:5])
            raise ValueError(f"no column is left to learn from: {reasons}")

        def scalings(kind: Column) -> list[Scaling]:
            if isinstance(kind, Category | Ignored):
                return []
            return [Scaling.fit(own) for own in kind.numbers(dialect.blanked(frame[kind.name])).T]

        return cls(kinds, [scalings(kind) for kind in kinds], table.named, dialect)

    def encode_training(self, cells: Tensor) -> tuple[Tensor, Layout, list[Profile | None]]:
        """The training rows in float32, their layout, and how each column is spread."""
        profiles = [
            None
            if isinstance(column, Ignored | Text)
            else Profile.fit(values[:, 0], isinstance(column, Category))
            for column, values in zip(self.columns, self.by_column(cells), strict=True)
        ]
        inputs = self._inputs
        sizes = inputs.n_numbers, inputs.n_flags, inputs.code_sizes, inputs.n_categories
        return self.encode(cells, torch.float32), Layout(*sizes, self._imputations(cells)), profiles

    def _imputations(self, cells: Tensor) -> Tensor:
        """Each column's even quantiles, in an order of its own, so that they make no real row."""
        drawn = []
        sample = self.by_column(cells[torch.randperm(len(cells))[:1000]])
        for column, values in zip(self.columns, sample, strict=True):
            known = values[~values.isnan().any(1)]
            known = known if len(known) else values.nan_to_num()
            ordered = known[known[:, 0].argsort()] if known.shape[1] else known
            if isinstance(column, Number | Date | Text):
                ordered[:, 0] = as_tensor(blurred(ordered[:, 0].numpy()))
                ordered = column.features(ordered[:, :1]) if isinstance(column, Date) else ordered
            if isinstance(column, Text):  # Each word apart, or they would spell out a row's text.
                ordered = ordered.gather(0, torch.rand(ordered.shape).argsort(0))
            ranks = (torch.randperm(_IMPUTATIONS) + 0.5) * len(known) / _IMPUTATIONS
            drawn.append(ordered[ranks.long()])
            if isinstance(column, Category) and column.unknown == "new or rare":
                drawn[-1][::2] = len(column.levels)  # Training reads its rare rows by the first.
        return self.encode(torch.cat(drawn, 1))

    def read(self, table: Table) -> Tensor:
        """The cells: each column's numbers or code, with NaN for a gap or an unseen category."""
        frame, styles = table.frame, self._styles
        if 0 < len(frame) <= _FEW_ROWS and (few := self._read_plainly(frame)) is not None:
            return few
        kinds = dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
        # Columns that are numbers already come out together, unless the copy would cost more.
        ready = [n for n, style in styles.items() if kinds[n].kind in "fiub" and style.takes_any]
        numbers: Iterable[Floats]
        if len(frame) > _MANY_ROWS:
            numbers = (frame[name].to_numpy(float) for name in ready)
        else:
            numbers = frame[ready].to_numpy(float, na_value=np.nan).T
        # An infinite cell is left to its column's own reading, which names it.
        pairs = zip(ready, numbers, strict=True)
        found = {name: own[:, None] for name, own in pairs if not np.isinf(own).any()}

        # A table may be saved with another decimal mark than training's. Only inputs can show that.
        decimal = table.decimal
        marks = {style.decimal for style in styles.values()}
        if decimal is None and len(marks) == 1 and len(found) < len(styles):
            plain = marks == {"."} and table.separator == ","
            decimal = decimal_mark(frame, styles) or ("." if plain else None)
        for column in self.columns:
            if column.name in found or isinstance(column, Ignored):
                continue
            values = self.dialect.blanked(frame[column.name])
            if isinstance(column, Category):
                codes = column.codes(values)
                found[column.name] = np.where(codes < 0, np.nan, codes)[:, None]
            else:
                found[column.name] = column.numbers(values, decimal)
        used = [found[column.name].T for column in self.columns if column.name in found]
        return torch.from_numpy(np.concatenate(used)).T

    def _read_plainly(self, frame: pd.DataFrame) -> Tensor | None:
        """Cell by cell, which is quicker for a few rows. None unless every cell is plain."""
        if self.dialect.missing:
            return None
        places = {name: place for place, name in enumerate(frame.columns.tolist())}
        used = [(own, places[own.name]) for own in self.columns if not isinstance(own, Ignored)]
        found = []
        for row in frame.to_numpy(object).tolist():
            for column, place in used:
                cell = row[place]
                if isinstance(column, Category) and type(cell) in (str, int, float, bool):
                    found.append(column.code_of(cell))
                elif isinstance(column, Number) and type(cell) in (int, float):
                    if math.isinf(cell) or not column.style.takes_any:
                        return None
                    found.append(cell)
                else:
                    return None
        return torch.from_numpy(np.array(found, dtype=float).reshape(len(frame), -1))

    @cached_property
    def owners(self) -> Tensor:
        """The column that each cell belongs to."""
        return torch.arange(len(self.columns)).repeat_interleave(torch.tensor(self._widths))

    @cached_property
    def leads(self) -> list[Lead]:
        positions = self._inputs.positions
        starts = accumulate(self._widths, initial=0)
        leads = []
        for index, (column, own, cell) in enumerate(
            zip(self.columns, self.scalings, starts, strict=False)
        ):
            if isinstance(column, Category):
                leads.append(Lead(column, index, cell, None, needs_value=True))
            elif isinstance(column, Number | Date):
                leads.append(Lead(column, index, cell, positions[cell], not own[0].flags_gaps))
        return leads

    def with_leads(self, cells: Tensor, values: Tensor) -> Tensor:
        """The cells, with these `values` for the `leads`."""
        if len(self.leads) == cells.shape[1]:
            return values
        parts = self.by_column(cells)
        for number, lead in enumerate(self.leads):
            own = values[:, number : number + 1]
            parts[lead.index] = lead.column.features(own) if isinstance(lead.column, Date) else own
        return torch.cat([part for part in parts if part.shape[1]], 1)

    def by_column(self, cells: Tensor) -> list[Tensor]:
        return list(cells.split(self._widths, 1))

    def encode(self, cells: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """`[N, inputs]`, worked out in double precision."""
        chunks = chunk_slices(cells, _CELLS_AT_ONCE // cells.shape[1])
        parts = [self._inputs(cells[own].T.contiguous(), torch.float64).T for own in chunks]
        return torch.cat([part.to(dtype) for part in parts]).contiguous()

    def encode_quickly(self, cells: Tensor) -> Tensor:
        """`encode`, worked out in single precision, and laid out one input after another."""
        return self._inputs(cells.T, torch.float32).T

    def design_matrix(self, cells: Tensor, unseen_distance: float) -> Tensor:
        """A one, standardised columns, one-hot categories and gap flags, for a linear model."""
        # No training row has an unseen value, so a row with one is far from all of them.
        unseen = self.count_unseen(cells)[:, None]
        parts = [torch.ones_like(unseen), unseen_distance * unseen]
        for source, feature in zip(self._sources, cells.split(1, 1), strict=True):
            if isinstance(source, Category):
                parts.append((feature == torch.arange(source.size)).double())
                continue
            parts.append(((feature - source.centre) / source.spread).nan_to_num())
            if source.saw_gaps:
                parts.append(feature.isnan().double())
        return torch.cat(parts, 1)

    def beside_training(
        self, cells: Tensor, profiles: list[Profile | None]
    ) -> list[ProfiledColumn]:
        return [
            ProfiledColumn(column.name, profile, values[:, 0], column.label)
            for column, profile, values in zip(
                self.columns, profiles, self.by_column(cells), strict=True
            )
            if profile is not None and not isinstance(column, Ignored | Text)
        ]

    def count_unseen(self, cells: Tensor) -> Tensor:
        """How many of each row's cells hold a category, or a gap, that training never saw."""
        return (cells.isnan() & self._never_missing).sum(1).double()

    @cached_property
    def _styles(self) -> dict[str, NumberStyle]:
        return {c.name: c.style for c in self.columns if isinstance(c, Number)}

    @cached_property
    def _by_column(self) -> list[Sequence[Scaling | Category]]:
        pairs = zip(self.columns, self.scalings, strict=True)
        return [[column] if isinstance(column, Category) else own for column, own in pairs]

    @cached_property
    def _widths(self) -> list[int]:
        return [len(own) for own in self._by_column]

    @cached_property
    def _sources(self) -> list[Scaling | Category]:
        return [source for own in self._by_column for source in own]

    @cached_property
    def _never_missing(self) -> Tensor:
        """Marks the first of the cells that each column without gaps in training gives."""
        sources = (pair for own in self._by_column for pair in enumerate(own))
        return torch.tensor(
            [i == 0 and (isinstance(s, Category) or not s.saw_gaps) for i, s in sources]
        )

    @cached_property
    def _inputs(self) -> InputMap:
        return InputMap(self._sources, self.max_one_hot)
