"""What a fit tells the user about their table."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.checks import listed
from dubio.files.numbers import mixed_units
from dubio.files.table import Table
from dubio.tabular.features.columns import REPEATED_ID, Ignored
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.fitting.training_set import TrainingSet
from dubio.tabular.problem import Problem
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets
from dubio.tabular.time.timeline import Timeline

_SAMPLE_ROWS, _MIN_ROWS = 2000, 100
_GIVES_AWAY = 0.998  # A rank correlation, or a share of the rows.
_FEW_EFFECTIVE_ROWS, _EFFECTIVE_SHARE = 100, 0.2


def on_fit(
    data: TrainingSet[ClassTarget] | TrainingSet[NumericTargets], problem: Problem, held_out: Tensor
) -> list[str]:
    frame = data.table.frame
    return [
        *_on_outliers(frame.index[data.outliers.numpy()]),
        *_on_ids(data.encoder),
        *_on_units(frame),
        *_on_weights(data.weight[held_out]),
        *_on_leaks(problem, data.encoder, data.cells),
    ]


def on_dates(timeline: Timeline, table: Table, cells: Tensor) -> list[str]:
    times = timeline.times(timeline.stamps(table, cells))
    slips = (~timeline.is_within(times) & ~times.isnan()).nonzero()[:5, 0].tolist()
    note = "row {} is dated {}, far from all others, so forecasts do not learn from it"
    return [
        note.format(table.frame.index[row] + 1, timeline.label(float(times[row]))) for row in slips
    ]


def _on_outliers(rows: pd.Index) -> list[str]:
    note = "the target in row {} lies far beyond all others, so it shaped only the intervals"
    return [note.format(row + 1) for row in rows]


def _on_units(frame: pd.DataFrame) -> list[str]:
    mixed = {name: mixed_units(values) for name, values in frame.items()}
    note = "column {!r} mixes the units {}; convert it to one, and more of it can be used"
    return [note.format(name, listed(units)) for name, units in mixed.items() if units]


def _on_ids(encoder: Encoder) -> list[str]:
    ignored = (column for column in encoder.columns if isinstance(column, Ignored))
    note = (
        "column {!r} was taken for an id; if later rows have the same ones, name it as categorical"
    )
    return [note.format(column.name) for column in ignored if column.reason == REPEATED_ID]


def _on_weights(weight: Tensor) -> list[str]:
    """By Kish's effective number of rows."""
    effective = float(weight.sum().square() / weight.square().sum())
    if effective >= min(_FEW_EFFECTIVE_ROWS, _EFFECTIVE_SHARE * len(weight)):
        return []
    return [
        f"the weights are so uneven that {len(weight):,} held-out rows count as {effective:.0f}, "
        f"so intervals above a level of {effective / (effective + 1):.2f} are infinite, and sets "
        "hold every class"
    ]


def _on_leaks(problem: Problem, encoder: Encoder, cells: Tensor) -> list[str]:
    """A table's only column is meant to tell the target."""
    if len(encoder.leads) < 2 or len(cells) < _MIN_ROWS:
        return []
    some = slice(None, None, len(cells) // _SAMPLE_ROWS + 1)
    y = problem.y[some].reshape(len(problem.y[some]), -1)
    names = []
    for lead in encoder.leads:
        values = cells[some, lead.cell].nan_to_num(torch.inf)
        if any(_tells(values, own, problem.head.classifies, lead.position is None) for own in y.T):
            names.append(lead.column.name)
    note = "column {} alone gives the target away; leave it out unless it is known in advance"
    return [note.format(" or ".join(map(repr, names[:5])))] if names else []


def _tells(values: Tensor, y: Tensor, classifies: bool, is_category: bool) -> bool:
    """Whether outcomes rise or fall with the values, or hardly change between neighbouring ones."""
    ordered = y[values.argsort(stable=True)].numpy()
    n_changes, n_outcomes = int((ordered[1:] != ordered[:-1]).sum()), len(np.unique(ordered))
    if classifies or is_category:
        n_values = len(values.unique())
        allowed = (n_values if is_category and n_values < len(y) / 20 else n_outcomes) - 1
        is_pure = (
            len(torch.stack([values, y.to(values)], 1).unique(dim=0)) <= n_values / _GIVES_AWAY
        )
        return (
            1 < n_outcomes < len(y) / 5
            and is_pure
            and n_changes <= allowed + (1 - _GIVES_AWAY) * len(y)
        )
    ranks = pd.DataFrame({"values": values.numpy(), "y": y.numpy()}).rank()
    return bool(abs(ranks.corr().iloc[0, 1]) > _GIVES_AWAY)
