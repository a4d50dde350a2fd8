"""Everything that a `Regressor` or `Classifier` learns, and the way from cells to an answer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from dubio._base.chunks import merging_order, needed_for_any, rows_where
from dubio.calibration.conformal import Conformal, WithForecasts
from dubio.calibration.online.drift import Drift, corrected
from dubio.calibration.online.errors import LEAST_PROBABILITY, Answers
from dubio.calibration.online.seen import SeenRows
from dubio.calibration.overlap import RowSketch
from dubio.evaluation.constant import Constant
from dubio.evaluation.profile import Profile
from dubio.predictive import Predictive, RegressionPredictive
from dubio.predictive.joining import joined
from dubio.storage import storable
from dubio.tabular.features.columns import Date
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.features.words import SparseColumns, Vocabulary
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.ignorance.record import Ignorance
from dubio.tabular.members.own.given import GivenModel
from dubio.tabular.pool import Pool
from dubio.tabular.problem import Core, MemberScore, Rows
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets
from dubio.tabular.time.calendar import SECONDS_A_DAY
from dubio.tabular.time.inputs import ForecastInputs
from dubio.tabular.time.timeline import Timeline
from dubio.tabular.totals.record import SharedErrors

Targets = TypeVar("Targets", ClassTarget, NumericTargets)


@storable("forecast")
@dataclass(frozen=True, eq=False)
class Forecast(Generic[Targets]):
    """The `model` of rows that are later than training, and the `inputs` that it reads."""

    inputs: ForecastInputs
    model: "Fitted[Targets]"


@dataclass(frozen=True, eq=False)
class Informed:
    """What a model `believed` of some rows, and the `loss` of signal that it has yet to allow for.

    A network's noise beyond the data is a guess, so the rows that are `beyond` the range also have
    an answer `at_edge`, whose noise stands in.
    """

    believed: Predictive
    loss: Tensor
    end_loss: Tensor
    at_edge: Predictive | None = None
    beyond: Tensor | slice | None = None

    def widened(self, ignorance: Ignorance | None) -> Predictive:
        own = self.believed
        if ignorance is not None:
            own = ignorance.added_to(own, self.loss, self.end_loss)
        if isinstance(self.at_edge, RegressionPredictive) and self.beyond is not None:
            assert isinstance(own, RegressionPredictive)
            return own.with_noise_of(self.at_edge, self.beyond)
        return own


@storable("fitted")
@dataclass(frozen=True, eq=False)
class Fitted(Generic[Targets]):
    """`holds_rows` says whether training rows could be read back out of it.

    `calibrated_by` is the column whose groups `calibrate` was given. `drift` corrects the answers
    by the outcomes so far, of which `update` has given `n_updated`. Where rows have no time, a new
    one is taken to come `lead` rows after those.
    """

    encoder: Encoder
    layout: Layout
    core: Core | Pool
    targets: Targets
    conformal: Conformal
    novelty: Novelty
    held_out: dict[str, tuple[float, float]]
    rows: dict[str, int]
    notes: list[str]
    profiles: list[Profile | None]
    members: list[MemberScore]
    holds_rows: bool
    vocabularies: list[Vocabulary] = field(default_factory=list)
    sparse_columns: SparseColumns | None = None
    given: GivenModel | None = None
    ignorance: Ignorance | None = None
    sketch: RowSketch | None = None
    calibrated_by: str | None = None
    timeline: Timeline | None = None
    forecast: Forecast[Targets] | None = None
    drift: Drift | None = None
    seen: SeenRows | None = None
    n_updated: int = 0
    lead: float = 1.0
    shared: SharedErrors | None = None
    constant: Constant | None = None
    # Rows predicted at once: enough to hide Python's overhead, few enough to keep memory small.
    chunk_rows: ClassVar[int] = 8192

    @cached_property
    def calibration(self) -> Conformal:
        """What gives intervals or sets for any of its predictions."""
        if self.forecast is None:
            return self.conformal
        return WithForecasts.of(self.conformal, self.forecast.model.conformal)

    @property
    def row_counts(self) -> dict[str, int]:
        n_updated = self.n_updated + (self.forecast.model.n_updated if self.forecast else 0)
        return self.rows | ({"updated": n_updated} if n_updated else {})

    @property
    def reads_words(self) -> bool:
        own = any(member.name == "linear" and member.weight for member in self.members)
        return own or (self.forecast is not None and self.forecast.model.reads_words)

    def in_both_models(
        self, change: Callable[["Fitted[Targets]"], "Fitted[Targets]"]
    ) -> "Fitted[Targets]":
        if self.forecast is None:
            return change(self)
        return replace(
            change(self), forecast=replace(self.forecast, model=change(self.forecast.model))
        )

    def is_later(self, inputs: Inputs) -> Tensor:
        if self.forecast is None or self.timeline is None or inputs.stamps is None:
            return torch.zeros(len(inputs), dtype=torch.bool)
        return self.timeline.steps(inputs.stamps) > 0

    def among_training(self, inputs: Inputs) -> Inputs:
        """With each row's series, but no time: the order of updates stands in for that."""
        if self.timeline is None or inputs.stamps is None:
            return inputs
        return replace(inputs, series=self.timeline.keys(inputs.stamps))

    def for_forecast(self, inputs: Inputs) -> Inputs:
        timeline, stamps = self.timeline, inputs.stamps
        assert self.forecast is not None
        assert timeline is not None
        assert stamps is not None
        # A graph asks about every row, and those that are not later must still be harmless.
        steps = timeline.steps(stamps)
        times = timeline.times(stamps).where(steps > 0, steps.new_tensor(timeline.end))
        cells = self.forecast.inputs.of(inputs.cells, times)
        return replace(
            inputs, cells=cells, steps=steps.where(steps > 0, 0), series=timeline.keys(stamps)
        )

    def predict(self, inputs: Inputs) -> Predictive:
        """Later rows by the forecast, and others by the model itself."""
        if self.forecast is None:
            return self._moved(self.among_training(inputs))
        is_later = self.is_later(inputs)
        parts = []
        if needed_for_any(~is_later) or not needed_for_any(is_later):
            parts.append(self._moved(self.among_training(inputs[rows_where(~is_later)])))
        if needed_for_any(is_later):
            later = self.for_forecast(inputs[rows_where(is_later)])
            parts.append(self.forecast.model._moved(later))
        predictive = parts[0] if len(parts) == 1 else joined(parts)._take(merging_order(is_later))
        return replace(predictive, is_forecast=is_later)

    def _moved(self, inputs: Inputs) -> Predictive:
        predictive = self.unmoved(inputs)
        if self.drift is None:
            return predictive
        return corrected(predictive, self.drift.belief(self.answers(predictive, inputs)))

    def answers(self, predictive: Predictive, inputs: Inputs) -> Answers:
        zeros = torch.zeros_like(inputs.cells[:, 0])
        steps = zeros + self.n_updated + self.lead if inputs.steps is None else inputs.steps
        series = zeros if inputs.series is None else inputs.series
        least = LEAST_PROBABILITY if self.drift is None else self.drift.least_probability
        return Answers.of(predictive, steps, series, least)

    def unmoved(self, inputs: Inputs) -> Predictive:
        """The answer before any drift."""
        return self.informed(inputs).widened(self.ignorance)

    def informed(self, inputs: Inputs) -> Informed:
        cells, ignorance = inputs.cells, self.ignorance
        loss = torch.zeros_like(cells[:, 0])
        if ignorance is None:
            rows = Rows(self.encoder.encode(cells), inputs.words, inputs.answers)
            return Informed(self.believed(rows), loss, loss)
        if (lost_cells := ignorance.lost_cells) is not None:
            values = cells[:, lost_cells.cells]
            lost = lost_cells.find(values)
            if needed_for_any(lost):
                some = rows_where(lost.any(1))
                least = lost_cells.least_loss(values[some], lost[some])
                values[some] = lost_cells.filling.filled(values[some], lost[some])
                cells = self.encoder.with_leads(cells, values)
                loss[some] = lost_cells.loss(lost[some]).maximum(least)
        rows = Rows(self.encoder.encode(cells), inputs.words, inputs.answers)
        inside, end_loss = ignorance.within_range(rows.x)
        points = self.layout.coordinates(inside)
        distance = self.novelty.distance_past(points, ignorance.usual_distance)
        loss = loss + end_loss + ignorance.distance_loss(distance)
        if self.targets.head.classifies or not needed_for_any(end_loss > 0):
            return Informed(self.believed(rows), loss, end_loss)
        beyond = rows_where(end_loss > 0)
        both = self.believed(rows.followed_by(replace(rows, x=inside), beyond))
        n_rows = cells.shape[0]
        return Informed(both[:n_rows], loss, end_loss, both[n_rows:], beyond)

    def believed(self, rows: Rows) -> Predictive:
        """The calibrated answer, as if the rows were like the training rows."""
        # Only a pool's members read more than the encoded rows.
        latent = (
            self.core.predict(rows) if isinstance(self.core, Pool) else self.core.predict(rows.x)
        )
        return self.targets.finish(latent)

    def by_model(self, inputs: Inputs) -> list[tuple["Fitted[Targets]", Tensor, Inputs]]:
        """Each model that answers some of these rows, which rows, and what it reads of them."""
        is_later = self.is_later(inputs)
        if self.forecast is None or not is_later.any():
            return [(self, ~is_later, inputs)]
        later = self.forecast.model, is_later, self.for_forecast(inputs[is_later])
        return [later] if is_later.all() else [(self, ~is_later, inputs[~is_later]), later]

    def novelty_of(self, inputs: Inputs, *, raw: bool = False) -> Tensor:
        found = torch.empty(len(inputs), dtype=torch.float64)
        for model, rows, own in self.by_model(inputs):
            points = model.layout.coordinates(model.encoder.encode(own.cells))
            distance = model.novelty.distance(points, model.encoder.count_unseen(own.cells))
            found[rows] = distance if raw else model.novelty.rank(distance)
        return found

    def keys_of(self, inputs: Inputs) -> Tensor:
        """`[N, keys]`. Rows with an equal key, such as a category or a day, may err together."""
        keys = inputs.cells[:, [lead.cell for lead in self.encoder.leads]]
        is_date = torch.tensor(
            [isinstance(lead.column, Date) for lead in self.encoder.leads], dtype=torch.bool
        )
        keys = (keys / SECONDS_A_DAY).floor().where(is_date, keys)
        if self.timeline is None or inputs.stamps is None or "year" not in self.timeline.parts:
            return keys
        return torch.cat([keys, self.timeline.times(inputs.stamps).floor()[:, None]], 1)

    def count_unusual(self, cells: Tensor) -> dict[str, int]:
        """For each column, the rows with a gap, level or size that training never saw."""
        x = self.encoder.encode(cells)
        counts = {}
        for lead in self.encoder.leads:
            is_unusual = cells[:, lead.cell].isnan() & lead.needs_value
            if lead.position is not None and self.ignorance is not None:
                low, high = self.ignorance.ends[:, lead.position]
                is_unusual |= (x[:, lead.position] < low) | (x[:, lead.position] > high)
            counts[lead.column.name] = int(is_unusual.sum())
        return counts
