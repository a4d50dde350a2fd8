"""What `Regressor` and `Classifier` share: cross-fitting, calibration and novelty."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import monotonic
from typing import Generic, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn.utils import check_random_state
from torch import Tensor

from dubio import decisions
from dubio._base.arrays import Floats, Labels, Positions, TensorLike
from dubio._base.checks import as_tensor, check_choice, check_device, listed
from dubio._base.chunks import chunk_slices
from dubio._base.distributed import single_process
from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.evaluation.profile import Profile
from dubio.evaluation.scores import held_out_scores
from dubio.files import cells
from dubio.files.dates import timestamps
from dubio.files.numbers import mixed_units
from dubio.files.table import TableLike, as_column, as_table
from dubio.predictive import Predictive
from dubio.predictive.joining import joined
from dubio.storage import storable
from dubio.tabular.estimators.base import TableEstimator
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.folds import MIN_ROWS, Folds, related_rows
from dubio.tabular.methods import METHODS
from dubio.tabular.problem import Core, Problem
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets

Seed = int | np.random.RandomState | None
_Targets = TypeVar("_Targets", ClassTarget, NumericTargets)

# Rows predicted at once: enough to hide Python's overhead, few enough to keep memory small.
CHUNK_ROWS, _DOUBT_ROWS = 8192, 1024
_READ_CELLS, _CHUNK_CELLS = 1 << 23, 1 << 21
# Of a time limit. The rest is left for calibration and novelty.
_TRAINING_SHARE = 0.9
# A slip in a target would wreck training, but still counts against the intervals.
_OUTLIER_WEIGHT = 1e-6
_OUTLIER_NOTE = "the target in row {} lies far beyond all others, so it shaped only the intervals"


@storable("fitted")
@dataclass(frozen=True, eq=False)
class Fitted(Generic[_Targets]):
    """Everything that `fit` learns."""

    encoder: Encoder
    layout: Layout
    core: Core
    targets: _Targets
    conformal: Conformal
    novelty: Novelty
    held_out: dict[str, tuple[float, float]]
    rows: dict[str, int]
    notes: list[str]
    profiles: list[Profile | None]

    def predict(self, x: Tensor) -> Predictive:
        return self.targets.finish(self.core.predict(x))

    def distance(self, cells: Tensor, x: Tensor) -> Tensor:
        return self.novelty.distance(self.layout.coordinates(x), self.encoder.count_unseen(cells))


class CalibratedEstimator(TableEstimator[Fitted[_Targets]]):
    method: str
    device: torch.device | str
    time_limit: float | None
    random_state: Seed

    @abstractmethod
    def _infer_targets(self, outcomes: pd.DataFrame, y: TableLike) -> _Targets:
        """From the usable `outcomes`, and `y` as it was written."""

    @single_process()
    def fit(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None = None,
        *,
        groups: TensorLike | None = None,
        time: TensorLike | None = None,
    ) -> Self:
        """Learn from a table, and calibrate on out-of-fold predictions.

        Rows without a target, or with zero weight, are left out and counted in `rows_`.

        Args:
            groups: A label for each row, or a column's name. Rows of one group are held out
                together, so that intervals hold for new groups. A named column is not an input.
            time: A number or date for each row, or a column's name. Each fold is then scored on
                rows later than those it trained on. A named column stays an input.
        """
        check_choice("method", self.method, METHODS)
        device, deadline = check_device(self.device), self._deadline()
        if groups is not None and time is not None:
            raise ValueError("pass groups or time, not both")
        table = as_table(X)
        frame = table.frame
        kept, outcomes, weight = self._usable_rows(len(frame), y, sample_weight, MIN_ROWS)
        group_labels = None if groups is None else as_column(groups, "groups", frame)[kept]
        times = None if time is None else as_column(time, "time", frame)[kept]
        table = table if kept.all() else table.holding(frame[kept])
        targets = self._infer_targets(outcomes, y)
        with private_randomness(self._seed(), device), torch.no_grad():
            encoder = self._fit_encoder(
                table, {groups: "the group"} if isinstance(groups, str) else {}
            )
            x, layout, profiles = encoder.encode_training(table)
            latent, spans, outliers = targets.latent(outcomes)
            if times is not None:
                folds = Folds.in_time(as_tensor(timestamps(times, encoder.dialect)))
            else:
                units = related_rows(x, latent, group_labels, discrete=targets.discrete)
                folds = Folds.shuffled(units, strata=latent if spans is None else None)

            trusted = weight.where(~outliers, _OUTLIER_WEIGHT)
            problem = Problem(
                x, latent, spans, trusted, layout, targets.head, folds, device, deadline
            )
            trained = METHODS[self.method].train(problem)

            targets = targets.calibrated(problem, trained)
            held_out, rows = targets.finish(trained.held_out), trained.rows
            observed = targets.observed(outcomes)
            conformal = Conformal.fit(held_out, observed[rows.numpy()], weight[rows])
            novelty = Novelty.fit(layout.coordinates(x)[~outliers], folds.blocks[~outliers])
            scores = held_out_scores(held_out, conformal, observed, rows, weight)
        counts = {"used": len(x), "left out": len(frame) - len(x), "held out": len(rows)}
        outlier_rows = table.frame.index[outliers.numpy()]
        notes = trained.notes + [_OUTLIER_NOTE.format(row + 1) for row in outlier_rows]
        notes += _unit_notes(table.frame)
        self.fitted_ = Fitted(
            encoder,
            layout,
            trained.core,
            targets,
            conformal,
            novelty,
            scores,
            counts,
            notes,
            profiles,
        )
        return self

    def novelty(self, X: TableLike, *, raw: bool = False) -> Floats:
        """The share of held-out training rows that look less strange than each row, from 0 to 1.

        `raw=True` gives the distance behind it, which does not saturate.
        """
        fitted = self._fitted()
        distance = torch.cat([fitted.distance(read, x) for _, read, x in self._chunks(X)])
        return (distance if raw else fitted.novelty.rank(distance)).numpy()

    def predict_frame(self, X: TableLike, level: float = 0.9) -> pd.DataFrame:
        """Every answer about each row, in the columns that `dubio predict` writes."""
        fitted = self._fitted()
        frames = []
        for _, read, x in self._chunks(X):
            latent = fitted.core.predict(x)
            novelty = fitted.novelty.rank(fitted.distance(read, x))
            frames.append(fitted.targets.answers(latent, fitted.conformal, level, novelty))
        frame = pd.concat(frames, ignore_index=True)
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def label_next(self, X: TableLike, n: int = 10) -> Positions:
        """The positions of the `n` rows whose outcomes would teach most, with no two much alike."""
        fitted = self._fitted()
        parts, points = [], []
        for _, _, x in self._chunks(X):
            # Many rows' opinions of every class would not fit in memory.
            parts += [fitted.predict(rows).epistemic for rows in x.split(_DOUBT_ROWS)]
            points.append(fitted.layout.coordinates(x).nan_to_num().float())
        epistemic = torch.cat(parts)
        epistemic = epistemic[:, None] if epistemic.ndim == 1 else epistemic
        relative = epistemic / epistemic.mean(0).clamp(min=1e-300)
        return decisions.label_next(relative.sum(1), torch.cat(points), n)

    def calibrate(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None = None,
        *,
        by: TensorLike | None = None,
    ) -> Self:
        """Base intervals and sets on fresh rows, which gives the split-conformal guarantee.

        `by` is each row's group, or a column's name. Pass it again at prediction, and the guarantee
        holds within every group.
        """
        fitted = self._fitted()
        predictive = fitted.targets.finish(self._latent(X))
        y = fitted.targets.read(y, fitted.encoder.dialect)
        kept, outcomes, weight = self._usable_rows(len(predictive), y, sample_weight, 1)
        groups = None if by is None else _group_keys(X, by)[kept]
        observed = fitted.targets.observed(outcomes)
        conformal = Conformal.fit(predictive[kept], observed, weight, groups)
        self.fitted_ = replace(fitted, conformal=conformal)
        return self

    @property
    def held_out_(self) -> dict[str, tuple[float, float]]:
        """Out-of-fold scores, each beside that of a model that ignores the inputs."""
        return dict(self._fitted().held_out)

    @property
    def notes_(self) -> list[str]:
        """What to know about this fit, such as an outlying target or chains that did not mix."""
        return list(self._fitted().notes)

    def _deadline(self) -> float:
        limit = np.inf if self.time_limit is None else self.time_limit
        if not limit > 0:
            raise ValueError(f"time_limit must be a positive number of seconds; got {limit!r}")
        return monotonic() + _TRAINING_SHARE * limit

    def _seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _chunks(self, X: TableLike) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """A few rows at a time: their positions, their cells and their encoding."""
        table = as_table(X)
        n_rows, n_columns = table.frame.shape
        # Reading has a cost for each column, so it takes more rows at a time than predicting does.
        at_once = max(_READ_CELLS // n_columns, 1)
        for first in range(0, max(n_rows, 1), at_once):
            part = (
                table
                if n_rows <= at_once
                else table.holding(table.frame.iloc[first : first + at_once])
            )
            read = self._cells_of(part)
            for own in chunk_slices(read, min(CHUNK_ROWS, _CHUNK_CELLS // n_columns)):
                rows = slice(first + own.start, first + min(own.stop, len(read)))
                yield rows, read[own], self._fitted().encoder.encode(read[own])

    def _latent(self, X: TableLike) -> Predictive:
        return joined(list(self._latents(X)))

    def _latents(self, X: TableLike) -> Iterator[Predictive]:
        return (self._fitted().core.predict(x) for _, _, x in self._chunks(X))

    def _regions(self, X: TableLike, by: TensorLike | None, find: Callable[..., Tensor]) -> Tensor:
        """Intervals or sets, from `find(predictive, by=groups)`."""
        groups = None if by is None else _group_keys(X, by)
        regions = [
            find(self._fitted().predict(x), by=None if groups is None else groups[rows])
            for rows, _, x in self._chunks(X)
        ]
        return torch.cat(regions)


def _unit_notes(frame: pd.DataFrame) -> list[str]:
    mixed = {name: mixed_units(values) for name, values in frame.items()}
    note = "column {!r} mixes the units {}; convert it to one, and more of it can be used"
    return [note.format(name, listed(units)) for name, units in mixed.items() if units]


def _group_keys(X: TableLike, by: TensorLike) -> Labels:
    codes, keys = cells.keys(as_column(by, "by", as_table(X).frame), exact_case=True)
    return np.array(keys, dtype=object)[codes]
