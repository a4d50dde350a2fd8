"""What a member of the pool is."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dubio.predictive import Predictive
from dubio.storage import storable
from dubio.tabular.networks.ensemble import Ensemble
from dubio.tabular.problem import Core, Rows


class Member(Protocol):
    """It is `@storable`, and lives on the CPU."""

    def predict(self, rows: Rows) -> Predictive:
        """On the latent scale, and before calibration."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A trained member. `held_out` predicts the rows of `Folds.rows` as if they were new.

    The pool takes `noise_share` from the best candidate that has one.
    """

    name: str
    member: Member
    held_out: Predictive
    noise_share: Tensor | None = None
    holds_rows: bool = False


@storable("member.core")
@dataclass(frozen=True, eq=False)
class CoreMember:
    """A method's core, which reads the encoded rows alone."""

    core: Core

    def predict(self, rows: Rows) -> Predictive:
        is_plain = isinstance(self.core, Ensemble) and self.core.neighbourhood is None
        return self.core.predict(rows.x if is_plain else rows.x.double())
