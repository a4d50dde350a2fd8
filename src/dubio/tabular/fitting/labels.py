"""A model of several labels: one for each, and a threshold that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dubio.calibration.conformal import Conformal, Groups
from dubio.calibration.overlap import RowSketch, labelled_hashes
from dubio.calibration.risk_control import RiskControl
from dubio.predictive import ClassPredictive, Predictive
from dubio.predictive.base import Values
from dubio.predictive.labels import LabelPredictive
from dubio.storage import storable
from dubio.tabular.fitting.fitted import Fitted
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.learning import Learned
from dubio.tabular.problem import MemberScore
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.labels import LabelTargets


@storable("fitted_labels")
@dataclass(frozen=True, eq=False, kw_only=True)
class FittedLabels(Fitted[ClassTarget]):
    """It reads rows, and judges their novelty, as the first of its `labels` does."""

    targets: LabelTargets
    labels: list[Fitted[ClassTarget]]
    control: RiskControl

    @classmethod
    def of(cls, learned: Sequence[Learned[ClassTarget]], targets: LabelTargets, y: Tensor) -> Self:
        """`y` has the training rows' labels, `[N, K]`."""
        labels = [own.fitted for own in learned]
        named = list(zip(targets.names, labels, strict=True))
        shared = {field.name: getattr(labels[0], field.name) for field in fields(Fitted)}
        shared |= {
            "targets": targets,
            "held_out": _mean_scores(labels),
            "notes": list(dict.fromkeys(note for own in labels for note in own.notes)),
            "members": [
                MemberScore(f"{name}: {member.name}", member.weight, member.score)
                for name, own in named
                for member in own.members
            ],
            "sketch": RowSketch.fit(labelled_hashes(learned[0].cells, y)),
            "holds_rows": any(own.holds_rows for own in labels),
            "vocabularies": max((own.vocabularies for own in labels), key=len),
        }
        return cls(**shared, labels=labels, control=_held_out_control(learned, y))

    @cached_property
    def calibration(self) -> Conformal:
        return _LabelSets(self.conformal.scores, self.conformal.weights, control=self.control)

    def predict(self, inputs: Inputs) -> LabelPredictive:
        each = [own.predict(inputs).merged() for own in self.labels]
        logits = [own.logits for own in each if isinstance(own, ClassPredictive)]
        return LabelPredictive(
            torch.stack(logits, 2),
            unexplained=torch.stack([own.epistemic for own in each], 1),
            names=self.targets.names,
            is_merged=True,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _LabelSets(Conformal):
    control: RiskControl

    def label_set(
        self,
        predictive: Predictive[Values],
        level: float,
        per_class: bool | None = None,
        by: Groups = None,
    ) -> Tensor:
        if by is not None:
            raise ValueError("sets of several labels take no by=")
        return self.control.label_set(predictive, level)


def _held_out_control(learned: Sequence[Learned[ClassTarget]], y: Tensor) -> RiskControl:
    """Labels may have held out different rows, so each one's are weighted to the fewest."""
    fewest = min(len(own.rows) for own in learned)
    control = RiskControl.empty()
    for label, own in enumerate(learned):
        has_label = y[own.rows, label] == 1
        scores = -own.held_out.log_prob(torch.ones_like(own.rows))[has_label]
        masses = fewest / len(own.rows) / y[own.rows][has_label].sum(1).double()
        control = control.with_scores(torch.zeros_like(scores, dtype=torch.long), scores, masses)
    return control


def _mean_scores(labels: Sequence[Fitted[ClassTarget]]) -> dict[str, tuple[float, float]]:
    """Each label's own sets are not the model's, so their scores are left out."""

    def mean(name: str, place: int) -> float:
        return sum(own.held_out[name][place] for own in labels) / len(labels)

    return {name: (mean(name, 0), mean(name, 1)) for name in ("log loss", "accuracy")}
