"""What a fitted `Regressor` and `Classifier` both answer, a few rows at a time."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio import decisions
from dubio._base.arrays import Floats, Labels, Positions, TensorLike
from dubio._base.checks import check_level
from dubio._base.chunks import chunk_slices
from dubio._base.threads import in_parallel
from dubio.files import cells
from dubio.files.table import Table, TableLike, as_column, as_table, spelled_as
from dubio.predictive import Predictive
from dubio.predictive.joining import joined
from dubio.tabular.answering.facts import fidelity_of
from dubio.tabular.answering.table_model import TableModel
from dubio.tabular.explaining.explanation import Explanation, explained
from dubio.tabular.explaining.mixing import typical_row
from dubio.tabular.features.words import Sparse, as_sparse, words_of
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.members.own import given
from dubio.tabular.totals.frames import Grouping, as_frame, grouped
from dubio.tabular.totals.summing import summed

_DOUBT_ROWS = 1024
# Reading has a cost for each column, so it takes more cells at a time than predicting does.
_READ_CELLS, _CHUNK_CELLS = 1 << 23, 1 << 19
_UNUSUAL_SHARE = 0.15


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some rows' positions in their table, and what a model reads of them."""

    positions: slice
    inputs: Inputs


class Predictor(TableModel[Fitted[Targets]]):
    """`estimator_` is the user's own model, if one was given."""

    estimator_: given.Estimator

    def novelty(self, X: TableLike, *, raw: bool = False) -> Floats:
        """The share of held-out training rows that look less strange than each row, from 0 to 1.

        The result is `[N]`.

        `raw=True` gives the distance behind it, which does not saturate.
        """
        fitted = self._fitted()
        chunks = self._chunks(X, cells_only=True)
        found = in_parallel(lambda chunk: fitted.novelty_of(chunk.inputs, raw=raw), chunks)
        return torch.cat(list(found)).numpy()

    def predict_frame(
        self, X: TableLike, level: float = 0.9, *, per_class: bool | None = None
    ) -> pd.DataFrame:
        """Every answer about each row, in the columns that `dubio predict` writes.

        It has a row for each row of `X`, with the same index.

        `per_class` is as in a classifier's `predict_set`.
        """
        fitted = self._fitted()
        groups = self.groups_of(X)

        def answers(chunk: Chunk) -> pd.DataFrame:
            by = None if groups is None else groups[chunk.positions]
            predictive, novelty = self._predicted(chunk), fitted.novelty_of(chunk.inputs)
            return fitted.targets.answers(
                predictive, fitted.calibration, level, by, novelty, per_class
            )

        frame = pd.concat(in_parallel(answers, self._chunks(X)), ignore_index=True)
        if (own := self._own_answers(X)) is not None:
            names = [f"{name}_pred" for name in fitted.targets.names]
            frame[names] = own.reshape(len(frame), len(names))
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def predict_total(self, X: TableLike, by: Grouping = None, level: float = 0.9) -> pd.DataFrame:
        """The sum of the rows' outcomes, as `pred`, `lower` and `upper`. For classes, their counts.

        The interval allows for what the rows' errors have in common, which does not cancel.

        Args:
            by: A column's name, a list of names, or a label for each row. Each group gets a total.

        Returns:
            A row for each group and, if there are several, for each target or class.
        """
        check_level(level)
        fitted, frame = self._fitted(), self._table(X)[0].frame
        groups, index = grouped(X, frame, by)
        units = fitted.shared.units_of(frame) if fitted.shared else None
        totals = summed(fitted, self.read_inputs(X), groups, units, level)
        return as_frame(totals, index, fitted.targets)

    def explain(self, X: TableLike, target: Hashable = None) -> Explanation:
        """How much each column adds to each row's prediction, two uncertainties and novelty.

        Each of the four parts is a frame of shape `[N, columns]`.

        The parts are Shapley values, measured from one typical row. They are exact for up to eight
        columns, and estimated beyond that. They describe the model, and not causes in the world.

        Args:
            target: The class whose probability is the prediction, or one of several targets. The
                default is 1 or yes among two classes, or else the rarer; the commonest of more
                classes; or the first target.
        """
        fitted = self._fitted()
        if fitted.sparse_columns is not None:
            raise ValueError("a model of a wide sparse matrix has too many columns to explain")
        table = self._matched(as_table(X))
        index = X.index if isinstance(X, pd.DataFrame) else table.frame.index
        typical = typical_row(fitted, table.frame)
        return explained(fitted, table, index, typical, self.read_inputs, target)

    def label_next(self, X: TableLike, n: int = 10) -> Positions:
        """The positions of the `n` rows whose outcomes would teach most, with no two much alike."""
        fitted = self._fitted()
        parts, points = [], []
        # Many rows' opinions of every class would not fit in memory.
        for chunk in self._chunks(X, _DOUBT_ROWS):
            parts.append(self._predicted(chunk).epistemic)
            points.append(
                fitted.layout.coordinates(fitted.encoder.encode(chunk.inputs.cells))
                .nan_to_num()
                .float()
            )
        epistemic = torch.cat(parts)
        epistemic = epistemic[:, None] if epistemic.ndim == 1 else epistemic
        relative = epistemic / epistemic.mean(0).clamp(min=1e-300)
        return decisions.label_next(relative.sum(1), torch.cat(points), n)

    def unusual_columns(self, X: TableLike) -> list[str]:
        """Those in which many of these rows have a gap, level or size that training never saw."""
        counts: Counter[str] = Counter()
        n_rows = 0
        for chunk in self._chunks(X, cells_only=True):
            n_rows += len(chunk.inputs)
            for model, _, inputs in self._fitted().by_model(chunk.inputs):
                counts.update(model.count_unusual(inputs.cells))
        shares = {name: count / n_rows for name, count in counts.items() if count}
        ordered = sorted(shares, key=shares.__getitem__, reverse=True)
        return [name for name in ordered if shares[name] > _UNUSUAL_SHARE]

    @property
    def members_(self) -> pd.DataFrame:
        """Each member that was tried: its weight in the pool, and its own held-out score.

        The score is the CRPS or the log loss. A member with no weight was dropped.
        """
        members = map(astuple, self._fitted().members)
        return pd.DataFrame(members, columns=["member", "weight", "score"]).set_index("member")

    @property
    def fidelity_(self) -> dict[str, float]:
        """How closely a compact model follows its teacher. It is empty for any other model.

        "more CRPS" or "more log loss" is the share by which that score would rise if the teacher
        were right. The ratios are medians of the compact model's values over the teacher's.
        """
        return fidelity_of(self._fitted())

    @property
    def held_out_(self) -> dict[str, tuple[float, float]]:
        """Out-of-fold scores, each beside that of a model that ignores the inputs.

        A compact model keeps its original's. `fidelity_` says how far it falls short of them.
        """
        return dict(self._fitted().held_out)

    @property
    def time_(self) -> str | None:
        """The columns that tell the time and the series, or None if the table is not dated."""
        fitted = self._fitted()
        return (
            None
            if fitted.forecast is None or fitted.timeline is None
            else fitted.timeline.describe()
        )

    @property
    def backtest_(self) -> dict[str, tuple[float, float]]:
        """Like `held_out_`, for forecasts from many points in a dated table. Otherwise empty."""
        forecast = self._fitted().forecast
        return {} if forecast is None else dict(forecast.model.held_out)

    @property
    def rows_(self) -> dict[str, int]:
        """How many rows were used, left out, and scored while held out, and any that updated it."""
        return self._fitted().row_counts

    @property
    def notes_(self) -> list[str]:
        """What to know about this fit, such as an outlying target or chains that did not mix."""
        return list(self._fitted().notes)

    @property
    def n_features_in_(self) -> int:
        wide = self._fitted().sparse_columns
        return super().n_features_in_ if wide is None else wide.n_columns

    def read_cells(self, X: TableLike) -> Tensor:
        """Each column as numbers or codes, before scaling."""
        return super().read_cells(self._table(X)[0])

    def read_inputs(self, X: TableLike, *, cells_only: bool = False) -> Inputs:
        return Inputs.joined([chunk.inputs for chunk in self._chunks(X, cells_only=cells_only)])

    def _also_needed(self) -> list[str]:
        timeline = self._fitted().timeline
        parts = [] if timeline is None else timeline.parts.values()
        return [source.name for source in parts if source.reading != "index"]

    def _table(self, X: TableLike) -> tuple[Table, Sparse | None]:
        """For a model that was fitted on a wide sparse matrix, a summary of X and its words."""
        wide = self._fitted().sparse_columns
        if wide is None:
            return as_table(X), None
        words = wide.words(as_sparse(X.frame.astype(float) if isinstance(X, Table) else X))
        return as_table(wide.summary(words)), words

    def _chunks(
        self, X: TableLike, max_rows: int | None = None, *, cells_only: bool = False
    ) -> Iterator[Chunk]:
        fitted = self._fitted()
        table, words = self._table(X)
        if fitted.encoder.named and not (table.named or isinstance(X, Table)):
            message = "X has no column names, so its columns are taken to be in training's order"
            warnings.warn(message, stacklevel=4)
        matched = self._matched(table)
        answers = None if cells_only else self._given_answers(X, table)
        n_rows, n_columns = matched.frame.shape
        max_rows = max_rows or fitted.chunk_rows
        at_once = max(_READ_CELLS // n_columns, 1)
        for first in range(0, max(n_rows, 1), at_once):
            frame = matched.frame if n_rows <= at_once else matched.frame.iloc[first:][:at_once]
            part = matched if n_rows <= at_once else matched.holding(frame)
            read = fitted.encoder.read(part)
            stamps = None if fitted.timeline is None else fitted.timeline.stamps(part, read)
            for own in chunk_slices(read, min(max_rows, _CHUNK_CELLS // n_columns)):
                positions = slice(first + own.start, first + min(own.stop, len(read)))
                own_words = None if words is None else words[positions]
                if fitted.vocabularies and not cells_only:
                    own_words = words_of(frame.iloc[own], fitted.vocabularies)
                own_answers = None if answers is None else answers[positions]
                own_stamps = None if stamps is None else stamps[own]
                yield Chunk(positions, Inputs(read[own], own_words, own_answers, own_stamps))

    def _given_answers(self, X: TableLike, table: Table) -> Tensor | None:
        fitted = self._fitted()
        if fitted.given is None:
            return None
        if table.frame.empty:  # Most models refuse a table with no rows.
            return torch.empty(0, fitted.targets.head.size, dtype=torch.float64)
        return fitted.given.answers(self.estimator_, fitted.given.inputs(X, table))

    def _own_answers(self, X: TableLike) -> Floats | Labels | None:
        """What the user's model predicts, if there is one and `update` has not corrected it."""
        model = self._fitted().given
        if (
            model is None
            or self._fitted().seen is not None
            or (table := self._table(X)[0]).frame.empty
        ):
            return None
        return model.own_answers(self.estimator_, model.inputs(X, table))

    def _predicted(self, chunk: Chunk) -> Predictive:
        return self._fitted().predict(chunk.inputs)

    def predict_dist(self, X: TableLike) -> Predictive[Floats]:
        return self._predictive(X).as_arrays()

    def _each_chunk(self, X: TableLike, read: Callable[[Any], Tensor]) -> Floats:
        """What is `read` from the predictives, which are of the subclass's own kind."""
        parts = in_parallel(lambda chunk: read(self._predicted(chunk)), self._chunks(X))
        return torch.cat(list(parts)).numpy()

    def _predictive(self, X: TableLike) -> Any:
        return joined(list(in_parallel(self._predicted, self._chunks(X))))

    def _regions(self, X: TableLike, by: TensorLike | None, find: Callable[..., Tensor]) -> Tensor:
        """Intervals or sets, from `find(predictive, by=groups)`."""
        groups = self.groups_of(X, by)

        def regions(chunk: Chunk) -> Tensor:
            own_groups = None if groups is None else groups[chunk.positions]
            with torch.inference_mode():  # Without its records, a few rows take a sixth less time.
                return find(self._predicted(chunk), by=own_groups)

        parts = list(in_parallel(regions, self._chunks(X)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def groups_of(self, X: TableLike, by: TensorLike | None = None) -> Labels | None:
        """Each row's group: from `by`, or else from the column that `calibrate` was given."""
        by = self._fitted().calibrated_by if by is None else by
        if by is None:
            return None
        frame = self._table(X)[0].frame
        if isinstance(by, str):
            by = spelled_as(
                by, frame.columns, "the table", "intervals and sets are calibrated by it"
            )
        codes, keys = cells.keys(as_column(by, "by", frame), exact_case=True)
        return np.array(keys, dtype=object)[codes]
