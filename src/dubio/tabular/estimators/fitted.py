"""Everything that a `Regressor` or `Classifier` learns, and the way from cells to an answer."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor

from dubio._base.chunks import needed_for_any
from dubio.calibration.conformal import Conformal
from dubio.calibration.overlap import RowSketch
from dubio.evaluation.profile import Profile
from dubio.predictive import Predictive
from dubio.storage import storable
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.features.words import Sparse, SparseColumns, Vocabulary
from dubio.tabular.ignorance.record import Ignorance
from dubio.tabular.members.own.given import GivenModel
from dubio.tabular.pool import Pool
from dubio.tabular.problem import Core, MemberScore, Rows
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets

Targets = TypeVar("Targets", ClassTarget, NumericTargets)


@storable("fitted")
@dataclass(frozen=True, eq=False)
class Fitted(Generic[Targets]):
    """`holds_rows` says whether training rows could be read back out of it.

    `calibrated_by` is the column whose groups `calibrate` was given.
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

    def predict(
        self, cells: Tensor, words: Sparse | None = None, answers: Tensor | None = None
    ) -> Predictive:
        """`answers` are those of the user's own model."""
        ignorance = self.ignorance
        if ignorance is None:
            return self.believed(Rows(self.encoder.encode(cells), words, answers))
        loss: Tensor | float = 0.0
        if (lost_cells := ignorance.lost_cells) is not None:
            values = cells[:, lost_cells.cells]
            if needed_for_any(lost := lost_cells.find(values)):
                cells = self.encoder.with_leads(cells, lost_cells.filling.filled(values, lost))
                loss = lost_cells.loss(lost)
        x = self.encoder.encode(cells)
        inside, end_loss = ignorance.within_range(x)
        distance = self.novelty.distance(self.layout.coordinates(inside))
        total = loss + end_loss + ignorance.distance_loss(distance)
        return ignorance.added_to(self.believed(Rows(x, words, answers)), total)

    def believed(self, rows: Rows) -> Predictive:
        """The calibrated answer, as if the rows were like the training rows."""
        # Only a pool's members read more than the encoded rows.
        latent = (
            self.core.predict(rows) if isinstance(self.core, Pool) else self.core.predict(rows.x)
        )
        return self.targets.finish(latent)

    def distance(self, cells: Tensor) -> Tensor:
        points = self.layout.coordinates(self.encoder.encode(cells))
        return self.novelty.distance(points, self.encoder.count_unseen(cells))
