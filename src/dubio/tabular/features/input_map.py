"""From cells to a network's inputs. Both are `[count, N]`, which suits vector instructions."""

from collections import Counter

import torch
from torch import Tensor

from dubio.tabular.features.columns import Category
from dubio.tabular.features.scaling import Scaling, Scalings

_NUMBER, _FLAG, _CATEGORY, _REPEATED = range(4)


class InputMap:
    """Each kind of input keeps the order of the columns.

    `positions` has the input that holds each numeric cell's scaled value.
    """

    def __init__(self, sources: list[Scaling | Category], max_one_hot: int) -> None:
        numeric = {cell: s for cell, s in enumerate(sources) if isinstance(s, Scaling)}
        sizes = {cell: s.size for cell, s in enumerate(sources) if isinstance(s, Category)}
        embedded = [cell for cell, size in sizes.items() if size > max_one_hot]
        hot = [(c, level) for c, n in sizes.items() if n <= max_one_hot for level in range(n)]
        repeated = [cell for cell, s in numeric.items() if s.edges is not None]
        self.scalings = Scalings(list(numeric.values())) if numeric else None
        self.numeric = _indices(list(numeric)) if sizes else None
        self.embedded, self.one_hot = _indices(embedded), _indices([cell for cell, _ in hot])
        self.levels = torch.tensor([level for _, level in hot], dtype=torch.float32)[:, None]
        # The kind and the cell of each value that `__call__` computes.
        computed = [
            *((_FLAG if s.binary else _NUMBER, cell) for cell, s in numeric.items()),
            *((_FLAG, cell) for cell, s in numeric.items() if s.flags_gaps),
            *((_NUMBER, cell) for cell, s in numeric.items() if s.knots is not None),
            *((_REPEATED, cell) for cell in repeated),
            *((_FLAG, cell) for cell, _ in hot),
            *((_CATEGORY, cell) for cell in embedded),
        ]
        order = sorted(range(len(computed)), key=computed.__getitem__)
        self.order = None if order == sorted(order) else _indices(order)
        self.positions = dict(zip(numeric, _indices(order).argsort().tolist(), strict=False))
        counts = Counter(kind for kind, _ in computed)
        self.n_numbers, self.n_flags = counts[_NUMBER], counts[_FLAG]
        self.n_categories = len(embedded)
        self.code_sizes = [sizes[cell] for cell in embedded]
        self.code_sizes += [numeric[cell].code_size for cell in repeated]

    def __call__(self, cells: Tensor, dtype: torch.dtype) -> Tensor:
        parts = []
        if self.scalings is not None:
            numbers = cells if self.numeric is None else cells.index_select(0, self.numeric)
            parts += self.scalings(numbers, dtype)
        if len(self.one_hot):
            # One for the level itself, zero for others, and NaN for a level never seen.
            gaps = cells.index_select(0, self.one_hot).to(dtype) - self.levels
            parts.append((1 - gaps.abs_()).clamp_(min=0))
        if len(self.embedded):
            parts.append(cells.index_select(0, self.embedded).to(dtype))
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if self.order is None else joined.index_select(0, self.order)


def _indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.long)
