"""A table as one matrix: numbers, then flags, then codes. NaN marks what training never saw."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.batches import split_rows
from dubio._base.checks import as_tensor, check_columns
from dubio.evaluation.profile import Profile
from dubio.files.cells import Dialect, NumberStyle, decimal_mark
from dubio.storage import storable
from dubio.tabular.features import columns
from dubio.tabular.features.columns import Category, Column, Ignored, Number, Text
from dubio.tabular.features.scaling import Scaling, Scalings

_MAX_ONE_HOT = 16
_PLACE_SIZE = 8
_STAND_INS = 16
_CELLS_AT_ONCE = 1 << 17
_NUMBER, _FLAG, _CATEGORY, _REPEATED, _UNUSED = range(5)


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

    def layout(self, cells: Tensor) -> Layout:
        """Stand-ins draw each column from other rows, so that they are no row of the table."""
        drawn = []
        for values in self.by_column(cells[torch.randperm(len(cells))[:1000]]):
            known = values[~values.isnan().any(1)]
            known = known if len(known) else values.nan_to_num()
            ordered = known[known[:, 0].argsort()] if known.shape[1] else known
            places = (torch.randperm(_STAND_INS) + 0.5) * len(known) / _STAND_INS
            drawn.append(ordered[places.long()])
        inputs = self._inputs
        stand_ins = self.encode(torch.cat(drawn, 1))
        return Layout(
            inputs.n_numbers, inputs.n_flags, inputs.code_sizes, inputs.n_categories, stand_ins
        )

    def read(self, frame: pd.DataFrame) -> Tensor:
        """The cells: each column's numbers or code, with NaN for a gap or an unseen category."""
        # A table may be saved with another decimal mark than training's. Only inputs can show that.
        styles, decimal = self._styles, frame.attrs.get("decimal")
        kinds = dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
        # Columns that are numbers already come out together, since each look-up is slow.
        ready = [n for n, style in styles.items() if kinds[n].kind in "fiub" and not style.missing]
        block = (frame if ready == list(kinds) else frame[ready]).to_numpy(float, na_value=np.nan)
        if np.isinf(block).any():
            ready = []  # Reading them one by one names the cell.
        elif len(ready) == sum(self._widths):
            return as_tensor(block)

        marks = {style.decimal for style in styles.values()}
        if decimal is None and len(marks) == 1 and len(ready) < len(styles):
            plain = marks == {"."} and frame.attrs.get("separator") == ","
            decimal = decimal_mark(frame, styles) or ("." if plain else None)
        found = dict(zip(ready, block.T[..., None], strict=False))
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

    def by_column(self, cells: Tensor) -> list[Tensor]:
        return list(cells.split(self._widths, 1))

    def encode(self, cells: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        chunks = split_rows(cells, max(_CELLS_AT_ONCE // cells.shape[1], 1))
        return torch.cat([self._inputs(chunk.contiguous()).to(dtype) for chunk in chunks])

    def linear(self, cells: Tensor, limit: int) -> Tensor:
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
        for source, feature in zip(self._sources, cells.split(1, 1), strict=True):
            if isinstance(source, Category):
                parts.append((feature == torch.arange(source.size)).double())
            else:
                parts.append(((feature - source.centre) / source.spread).nan_to_num())
                parts += [feature.isnan().double()] * source.saw_gaps
        return torch.cat(parts, 1)

    def profiles(self, cells: Tensor) -> list[Profile | None]:
        return [
            None
            if isinstance(column, Ignored | Text)
            else Profile.fit(values[:, 0], isinstance(column, Category))
            for column, values in zip(self.columns, self.by_column(cells), strict=True)
        ]

    def surprises(self, cells: Tensor) -> Tensor:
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
        return torch.tensor(
            [
                place == 0 and (isinstance(source, Category) or not source.saw_gaps)
                for own in self._by_column
                for place, source in enumerate(own)
            ]
        )

    @cached_property
    def _inputs(self) -> "_Inputs":
        return _Inputs(self._sources)


class _Inputs:
    """From cells to a network's inputs. Each kind of input keeps the order of the columns."""

    def __init__(self, sources: list[Scaling | Category]) -> None:
        numeric = {place: s for place, s in enumerate(sources) if isinstance(s, Scaling)}
        sizes = {place: s.size for place, s in enumerate(sources) if isinstance(s, Category)}
        self.scalings = scalings = Scalings([numeric.get(place) for place in range(len(sources))])
        self.categories = [place for place, size in sizes.items() if size > _MAX_ONE_HOT]
        hot = [(p, level) for p, n in sizes.items() if n <= _MAX_ONE_HOT for level in range(n)]
        self.hot, self.levels = [p for p, _ in hot], torch.tensor([level for _, level in hot])
        # The kind and the cell of each value that `__call__` computes.
        computed = [
            *((_scaled_kind(source), place) for place, source in enumerate(sources)),
            *((_FLAG, place) for place in scalings.gaps_of),
            *((_NUMBER, place) for place in scalings.ranks_of),
            *((_REPEATED, place) for place in scalings.codes_of),
            *((_FLAG, place) for place in self.hot),
            *((_CATEGORY, place) for place in self.categories),
        ]
        counts = Counter(kind for kind, _ in computed)
        order = sorted(range(len(computed)), key=computed.__getitem__)
        self.order = torch.tensor(order[: len(order) - counts[_UNUSED]])
        self.n_numbers, self.n_flags = counts[_NUMBER], counts[_FLAG]
        self.n_categories = len(self.categories)
        self.code_sizes = [sizes[place] for place in self.categories]
        self.code_sizes += [numeric[place].code_size for place in scalings.codes_of]

    def __call__(self, cells: Tensor) -> Tensor:
        parts = self.scalings(cells)
        if self.hot:
            codes = cells[:, self.hot]
            parts.append((codes == self.levels) + codes * 0)
        if self.categories:
            parts.append(cells[:, self.categories])
        joined = torch.cat(parts, 1)
        return joined.gather(1, self.order.expand(joined.shape[0], -1))


def _scaled_kind(source: Scaling | Category) -> int:
    if isinstance(source, Category):
        return _UNUSED
    return _FLAG if source.binary else _NUMBER
