"""Everything that a `Regressor` or `Classifier` learns."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from dubio.calibration.conformal import Conformal
from dubio.evaluation.profile import Profile
from dubio.predictive import Predictive
from dubio.storage import storable
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.features.words import SparseColumns, Vocabulary
from dubio.tabular.members.given import GivenModel
from dubio.tabular.pool import Pool
from dubio.tabular.problem import Core, MemberScore, Rows
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets

Targets = TypeVar("Targets", ClassTarget, NumericTargets)


@storable("fitted")
@dataclass(frozen=True, eq=False)
class Fitted(Generic[Targets]):
    """`holds_rows` says whether training rows could be read back out of it."""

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
    vocabularies: list[Vocabulary]
    sparse_columns: SparseColumns | None
    given: GivenModel | None
    holds_rows: bool

    def latent(self, rows: Rows) -> Predictive:
        """Before calibration. Only a pool's members read more than the encoded rows."""
        return self.core.predict(rows) if isinstance(self.core, Pool) else self.core.predict(rows.x)

    def predict(self, rows: Rows) -> Predictive:
        return self.targets.finish(self.latent(rows))

    def distance(self, cells: Tensor, x: Tensor) -> Tensor:
        return self.novelty.distance(self.layout.coordinates(x), self.encoder.count_unseen(cells))
