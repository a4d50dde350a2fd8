"""The groups that a user asks totals for, and the frame that answers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor
from dubio.files import cells
from dubio.files.table import TableLike, as_column, check_same_order
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets

Grouping = str | Sequence[str] | TensorLike | None


def grouped(X: TableLike, frame: pd.DataFrame, by: Grouping) -> tuple[Tensor, pd.Index | None]:
    """Each row's group, and the groups' labels in order. Rows with no label are a group too."""
    if by is None:
        return torch.zeros(len(frame), dtype=torch.long), None
    if isinstance(by, pd.Grouper):
        raise TypeError(
            "by takes no Grouper; pass each row's period, as in X.date.dt.to_period('W')"
        )
    given: list[TensorLike] = [by]
    if (
        isinstance(by, list | tuple)
        and by
        and all(isinstance(own, str) or np.ndim(own) for own in by)
    ):
        are_labels = len(by) == len(frame) and any(
            isinstance(own, str) and own not in frame for own in by
        )
        given = given if are_labels else list(by)
    keys = [_key(own, X, frame) for own in given]
    groups = pd.Series(range(len(frame))).groupby(keys, dropna=False, observed=True)
    return as_tensor(groups.ngroup().to_numpy()), groups.size().index


def _key(given: TensorLike, X: TableLike, frame: pd.DataFrame) -> pd.Series:
    """Spellings that the model reads as one category are one group."""
    check_same_order(X, given, "by")
    values = as_column(given, "by", frame).reset_index(drop=True)
    if pd.api.types.infer_dtype(values) == "string":
        values = pd.Series(cells.tidied(values), name=values.name)
    return values.rename(getattr(given, "name", None) or values.name)


def as_frame(
    totals: Tensor, groups: pd.Index | None, targets: ClassTarget | NumericTargets
) -> pd.DataFrame:
    """From `[groups, targets or classes, 3]`."""
    if isinstance(targets, ClassTarget):
        kinds = pd.Index(
            targets.labels, name=targets.names[0] if len(targets.names) == 1 else "label"
        )
    else:
        kinds = pd.Index(targets.names, name="target")
    if groups is None:
        index = kinds
    elif len(kinds) == 1:
        index = groups
    else:
        repeated = groups.repeat(len(kinds))
        levels = [repeated.get_level_values(own) for own in range(groups.nlevels)]
        index = pd.MultiIndex.from_arrays([*levels, kinds.take([*range(len(kinds))] * len(groups))])
    return pd.DataFrame(totals.flatten(0, 1).numpy(), index, ["pred", "lower", "upper"])
