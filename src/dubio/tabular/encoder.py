"""A table as one matrix: numbers, then flags, then codes. NaN marks what training never saw."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio.batches import split_rows
from dubio.checks import as_tensor, check_columns
from dubio.storage import storable
from dubio.tabular import columns
from dubio.tabular.cells import Dialect, decimal_mark
from dubio.tabular.columns import Category, Column, Ignored, Number, Text
from dubio.tabular.profile import Profile
from dubio.tabular.scaling import Scaling

_MAX_ONE_HOT = 16
_PLACE_SIZE = 8
_STAND_INS = 16
_CHUNK = 1 << 16


@storable
@dataclass(frozen=True, eq=False)
class Layout:
    """`code_sizes` counts the levels of each code, and the first `n_categories` are categories.

    `stand_ins` (`[16, width]`) are typical values. Each opinion takes its own for a NaN, so that
    what was not measured, or never seen, shows as disagreement.
    """

    n_numbers: int
    n_flags: int
    code_sizes: list[int]
    n_categories: int
    stand_ins: Tensor

    @property
    def n_plain(self) -> int:
        return self.n_numbers + self.n_flags

    def places(self, x: Tensor) -> Tensor:
        """Rows as points, for distances. A code becomes a corner of a cube; NaN stays NaN."""
        codes = x[:, self.n_plain : self.n_plain + self.n_categories, None]
        # Multiplying by an odd number scatters neighbouring codes, and keeps them distinct.
        scattered = codes * 157 / 2.0 ** torch.arange(_PLACE_SIZE, device=x.device)
        corners = (scattered.floor() % 2 - 0.5) * (4 / _PLACE_SIZE) ** 0.5
        return torch.cat([x[:, : self.n_plain], corners.flatten(1)], 1)


@storable
@dataclass(frozen=True, eq=False)
class Encoder:
    """`scalings` has one list for each column, with one entry for each number that it gives."""

    columns: list[Column]
    scalings: list[list[Scaling]]
    named: bool
    dialect: Dialect

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        named: bool,
        categorical: Collection[str],
        dialect: Dialect,
        unused: dict[str, str],
    ) -> Self:
        """`unused` names the columns to ignore, each with the reason."""
        check_columns(categorical, frame.columns, "the table")
        settled = dialect.settled(frame)
        kinds = [
            Ignored(name, unused[name])
            if name in unused
            else columns.infer(name, values, categorical=name in categorical, dialect=settled)
            for name, values in frame.items()
        ]
        if all(isinstance(kind, Ignored) for kind in kinds):
            reasons = "; ".join(f"{kind.name!r} is {kind.describe()}" for kind in kinds[:5])
            raise ValueError(f"no column is left to learn from: {reasons}")
        scalings = [
            []
            if isinstance(kind, Category | Ignored)
            else [
                Scaling.fit(feature)
                for feature in kind.numbers(dialect.blanked(frame[kind.name])).T
            ]
            for kind in kinds
        ]
        return cls(kinds, scalings, named, dialect)

    def layout(self, frame: pd.DataFrame) -> Layout:
        """Stand-ins draw each column from other rows, so that they are no row of the table."""
        cells = self.read(frame.iloc[torch.randperm(len(frame))[:1000].numpy()])
        drawn = []
        for values in cells:
            known = values[~values.isnan().any(1)]
            known = known if len(known) else values.nan_to_num()
            ordered = known[known[:, 0].argsort()] if known.shape[1] else known
            drawn.append(
                ordered[((torch.randperm(_STAND_INS) + 0.5) * len(known) / _STAND_INS).long()]
            )
        numbers, flags, _ = self._parts(drawn)
        categories = [c.size for c in self.columns if isinstance(c, Category)]
        sizes = [size for size in categories if size > _MAX_ONE_HOT]
        repeated = [s.code_size for scalings in self.scalings for s in scalings if s.code_size]
        return Layout(len(numbers), len(flags), sizes + repeated, len(sizes), self.encode(drawn))

    def read(self, frame: pd.DataFrame) -> list[Tensor]:
        """Each column's numbers or code, `[N, k]`, with NaN for a gap or an unseen category."""
        return [as_tensor(values) for values in self._read(frame)]

    def _read(self, frame: pd.DataFrame) -> Iterator[np.ndarray]:
        # A table may be saved with another decimal mark than training's. Only inputs can show that.
        styles = {c.name: c.style for c in self.columns if isinstance(c, Number)}
        marks, decimal = {style.decimal for style in styles.values()}, frame.attrs.get("decimal")
        if decimal is None and len(marks) == 1:
            plain = marks == {"."} and frame.attrs.get("separator") == ","
            decimal = decimal_mark(frame, styles) or ("." if plain else None)
        for column in self.columns:
            if isinstance(column, Ignored):
                yield np.empty((len(frame), 0))
            elif isinstance(column, Category):
                codes = column.codes(self.dialect.blanked(frame[column.name]))
                yield np.where(codes < 0, np.nan, codes)[:, None]
            else:
                yield column.numbers(self.dialect.blanked(frame[column.name]), decimal)

    def encode(self, cells: list[Tensor], dtype: torch.dtype = torch.float64) -> Tensor:
        chunks = zip(*(split_rows(values, _CHUNK) for values in cells), strict=True)
        parts = (self._parts(list(chunk)) for chunk in chunks)
        return torch.cat([torch.stack([*a, *b, *c]).T.to(dtype) for a, b, c in parts]).contiguous()

    def linear(self, cells: list[Tensor], limit: int) -> Tensor:
        """Standardised columns with no bend in them, one-hot categories, gap flags and a one."""
        sizes = {
            c.name: c.size if isinstance(c, Category) else len(s)
            for c, s in zip(self.columns, self.scalings, strict=True)
        }
        if sum(sizes.values()) > limit:
            widest = max(sizes, key=sizes.__getitem__)
            raise ValueError(
                f"the columns make {sum(sizes.values())} inputs, and the limit is {limit}; "
                f"{widest!r} makes most"
            )
        # No training row has a surprise, so a row with one is far from all of them.
        surprises = self.surprises(cells)[:, None]
        parts = [torch.ones_like(surprises), 100 * surprises]
        for column, values, scalings in zip(self.columns, cells, self.scalings, strict=True):
            if isinstance(column, Category):
                parts.append((values == torch.arange(column.size)).double())
            for scaling, feature in zip(scalings, values.split(1, 1), strict=False):
                parts.append(((feature - scaling.centre) / scaling.spread).nan_to_num())
                parts += [feature.isnan().double()] * scaling.saw_gaps
        return torch.cat(parts, 1)

    def profiles(self, cells: list[Tensor]) -> list[Profile | None]:
        return [
            None
            if isinstance(column, Ignored | Text)
            else Profile.fit(values[:, 0], isinstance(column, Category))
            for column, values in zip(self.columns, cells, strict=True)
        ]

    def surprises(self, cells: list[Tensor]) -> Tensor:
        """How many of each row's cells hold a category, or a gap, that training never saw."""
        count = torch.zeros(len(cells[0]), dtype=torch.float64)
        for values, scalings in zip(cells, self.scalings, strict=True):
            if not (scalings and scalings[0].saw_gaps):
                count = count + values.isnan().any(1)
        return count

    def _parts(self, cells: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        numbers: list[Tensor] = []
        flags: list[Tensor] = []
        categories: list[Tensor] = []
        repeated: list[Tensor] = []
        for column, values, scalings in zip(self.columns, cells, self.scalings, strict=True):
            if not isinstance(column, Category):
                for scaling, feature in zip(scalings, values.T, strict=True):
                    for kind, new in zip((numbers, flags, repeated), scaling(feature), strict=True):
                        kind += new
            elif column.size > _MAX_ONE_HOT:
                categories.append(values[:, 0])
            else:
                one_hot = (values == torch.arange(column.size)).to(values) + values * 0
                flags += one_hot.unbind(1)
        return numbers, flags, categories + repeated
