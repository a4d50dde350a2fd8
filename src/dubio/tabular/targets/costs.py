"""The costs of decisions, as users write them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_array, listed

Costs: TypeAlias = Mapping[Hashable, Mapping[Hashable, float]] | TensorLike


def cost_matrix(costs: Costs, labels: Sequence[Hashable]) -> Floats:
    """With a row for each true label, and a column for each decided one."""
    if isinstance(costs, pd.DataFrame):
        raise TypeError(
            "a DataFrame of costs can be read either way round; pass costs.to_dict('index') if "
            "its rows are the true labels, or costs.to_dict() if its columns are"
        )
    if not isinstance(costs, Mapping):
        return as_array(costs)
    if not all(isinstance(row, Mapping) for row in costs.values()):
        raise TypeError("costs must be a dict of dicts, as costs[true][decided]")
    named = [*costs, *(decided for row in costs.values() for decided in row)]
    if unknown := [label for label in dict.fromkeys(named) if label not in labels]:
        raise ValueError(f"costs names {listed(unknown)}, but the classes are {listed(labels)}")

    def cost(true: Hashable, decided: Hashable) -> float:
        found = costs.get(true, {}).get(decided, 0 if true == decided else None)
        if found is None:
            raise ValueError(f"costs[{true!r}][{decided!r}] is missing; every mistake needs a cost")
        return found

    return np.array([[cost(true, decided) for decided in labels] for true in labels], dtype=float)
