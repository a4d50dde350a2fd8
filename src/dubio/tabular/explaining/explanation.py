"""An explanation, and how it is worked out."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.checks import as_matrix, listed, readable
from dubio._base.chunks import chunk_slices
from dubio._base.threads import in_parallel
from dubio.evaluation.scores import moments
from dubio.files.table import Table
from dubio.predictive.labels import zeros_and_ones
from dubio.tabular.explaining.mixing import INDEX, Players
from dubio.tabular.explaining.shapley import coalitions, shapley_values
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.labels import FittedLabels
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets

PARTS = ("prediction", "aleatoric", "epistemic", "novelty")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Four frames, `[rows, columns]`, of how much each column adds to each answer about a row.

    A row of a frame, plus that entry of the `baseline`, adds up to the model's answer. The baseline
    holds its answers for the `typical` row. The `prediction` is the mean of the `target`, or the
    probability of that class. `aleatoric` and `epistemic` are variances, or nats for classes.
    """

    prediction: pd.DataFrame
    aleatoric: pd.DataFrame
    epistemic: pd.DataFrame
    novelty: pd.DataFrame
    baseline: pd.Series
    typical: pd.DataFrame
    target: Hashable

    def __repr__(self) -> str:
        lines = [
            f"Explanation of {self.target!r} for {len(self.prediction):,} row(s). Mean effects:"
        ]
        for part in PARTS:
            means = getattr(self, part).mean()
            largest = getattr(self, part).abs().mean().nlargest(3).index
            lines.append(
                f"  {part}: " + ", ".join(f"{name} {readable(means[name])}" for name in largest)
            )
        return "\n".join(lines)


def cost_of_a_row(fitted: Fitted[ClassTarget] | Fitted[NumericTargets]) -> int:
    """In predictions."""
    return 2 * len(coalitions(len(Players.of(fitted).names)))


def explained(
    fitted: Fitted[Targets],
    table: Table,
    index: pd.Index,
    typical: pd.DataFrame,
    read: Callable[[Table], Inputs],
    target: Hashable,
) -> Explanation:
    """`table` has training's names for its columns, and `read` gives a table's inputs."""
    players = Players.of(fitted)
    rows, usual = read(table), read(Table(typical, named=table.named))
    place, target = _place_of(fitted, target)
    members = coalitions(len(players.names))
    both = torch.cat([members, ~members])
    matters = players.differ(rows, usual) | (fitted.given is not None)

    def of_rows(own: slice) -> Tensor:
        mixed = players.mixed(rows[own], usual, both)
        if fitted.given is not None:
            as_given = players.mixed_table(table.holding(table.frame.iloc[own]), typical, both)
            mixed = replace(mixed, answers=read(as_given).answers)
        values = _answers(fitted, mixed, place).view(-1, len(both), len(PARTS)).mT
        inside, outside = values.chunk(2, -1)
        return shapley_values(members, inside, outside, matters[own, None])

    found = [torch.empty(0, len(PARTS), len(players.names), dtype=torch.float64)]
    chunks = chunk_slices(rows.cells, _ROWS_AT_ONCE // len(both)) if len(rows) else []
    # The user's own model may not be safe to call from several threads.
    found += (in_parallel if fitted.given is None else map)(of_rows, chunks)
    names = [column.name for column in fitted.encoder.columns]
    names += [INDEX] if INDEX in players.names else []
    frames = [
        pd.DataFrame(part.numpy() + 0.0, index, players.names).reindex(
            columns=names, fill_value=0.0
        )
        for part in torch.cat(found).unbind(1)
    ]
    baseline = pd.Series(_answers(fitted, usual, place)[0].numpy(), PARTS)
    prediction, aleatoric, epistemic, novelty = frames
    return Explanation(prediction, aleatoric, epistemic, novelty, baseline, typical, target)


def _answers(fitted: Fitted[Targets], inputs: Inputs, place: int) -> Tensor:
    """`[N, PARTS]`."""
    predictive = fitted.predict(inputs)
    parts = as_matrix(predictive.aleatoric), as_matrix(predictive.epistemic)
    aleatoric, epistemic = (part[:, min(place, part.shape[1] - 1)] for part in parts)
    prediction = moments(predictive)[0][:, place]
    return torch.stack([prediction, aleatoric, epistemic, fitted.novelty_of(inputs)], 1)


def _place_of(fitted: Fitted[Targets], target: Hashable) -> tuple[int, Hashable]:
    targets: Targets = fitted.targets
    known: list[Hashable] = [
        *(targets.labels if isinstance(targets, ClassTarget) else targets.names)
    ]
    if target is not None:
        spelled = [place for place, own in enumerate(known) if target in (own, str(own))]
        if not spelled:
            raise ValueError(f"target must be one of {listed(known)}; got {target!r}")
        place = spelled[0]
    elif not isinstance(targets, ClassTarget) or isinstance(fitted, FittedLabels):
        place = 0
    else:
        place = _default_class(known, fitted.conformal.positions)
    return place, known[place]


def _default_class(labels: list[Hashable], held_out: Tensor | None) -> int:
    assert held_out is not None
    counts = held_out.bincount(minlength=len(labels))
    if len(labels) > 2:
        return int(counts.argmax())
    try:
        return int(zeros_and_ones(np.array(labels, dtype=str)).argmax())
    except ValueError:
        return int(counts.argmin())
