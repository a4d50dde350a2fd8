"""The small network, and the model that predicts with it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base.chunks import chunk_slices, needed_for_any
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.mixture import Mixture
from dubio.predictive.piecewise import PiecewiseNormal
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.fitting.fitted import Fitted, Informed, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.ignorance.record import Ignorance
from dubio.tabular.targets.classes import ClassTarget

_PASS_ROWS = 4096  # So that the activations stay in cache.


@storable("student.network")
@dataclass(frozen=True, eq=False)
class Network:
    """Two hidden layers over the encoded inputs, cosines of the `periodic` ones, and embeddings.

    Inputs are held within the `limits` that it was taught. One that is unknown counts as zero, and
    adds its column of `gaps` to the first layer. Codes start at `first_levels` in the `embeddings`.
    """

    limits: Tensor
    periodic: Tensor
    frequencies: Tensor
    phases: Tensor
    first_levels: Tensor
    embeddings: Tensor
    gaps: Tensor
    weights: list[Tensor]
    biases: list[Tensor]

    @cached_property
    def _limits(self) -> tuple[Tensor, ...]:
        return self.limits.unbind()

    def __call__(self, x: Tensor) -> Tensor:
        """From `[inputs, N]` to `[outputs, N]`."""
        x, bias = x.clamp(*self._limits), self.biases[0]
        if needed_for_any(x.sum(0).isnan()):
            is_unknown = x.isnan()
            x, bias = x.masked_fill(is_unknown, 0), torch.addmm(bias, self.gaps, is_unknown.to(x))
        angles = torch.addcmul(self.phases, x.index_select(0, self.periodic), self.frequencies)
        parts = [x, angles.cos()]
        if n_codes := len(self.first_levels):
            rows = x[-n_codes:].long() + self.first_levels
            levels = functional.embedding(rows, self.embeddings).mT.flatten(0, 1)
            parts = [x[:-n_codes], parts[1], levels]
        hidden = torch.addmm(bias, self.weights[0], torch.cat(parts))
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            hidden = torch.addmm(
                bias, weight, functional.hardswish(hidden, not hidden.requires_grad)
            )
        return hidden


@storable("core.student")
@dataclass(frozen=True, eq=False)
class Student:
    """The network's first output is the root of the signal that a row loses, if that is positive.

    For classes, the log of the epistemic nats and the logits follow. For numbers, each target has
    its mean, the log-odds of its epistemic share, and the log of a slope for each piece between the
    `knots`. The student's `own_error` is a share of the variance, which counts as epistemic.
    """

    network: Network
    knots: tuple[float, ...] | None
    own_error: float = 0.0

    def answer(self, x: Tensor, target_map: TargetMap) -> tuple[Predictive, Tensor]:
        """The belief about encoded rows, and their loss."""
        parts = [self.network(x[rows].T) for rows in chunk_slices(x, _PASS_ROWS)]
        outputs = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).double().T
        loss = outputs[:, 0].relu().square()
        if self.knots is None:
            return ClassPredictive(outputs[None, :, 2:], unexplained=outputs[:, 1].exp()), loss
        each = outputs[None, None, :, 1:]
        if each.shape[-1] > len(self.knots) + 3:
            each = each.unflatten(-1, (-1, len(self.knots) + 3))
        growth = 1 + self.own_error
        mean, slopes = each[..., 0], each[..., 2:].exp() * growth**0.5
        mixture = Mixture(PiecewiseNormal.of(mean, slopes, self.knots), torch.zeros_like(mean))
        share = (each[0, 0, ..., 1].sigmoid() + self.own_error) / growth
        return RegressionPredictive(mixture, target_map, share), loss

    def predict(self, x: Tensor) -> Predictive:
        return self.answer(x.float(), TargetMap.build())[0]


class Read(NamedTuple):
    """Encoded rows with lost cells unknown, and the `loss` that needs no network.

    That loss goes on growing beyond anything that the student was taught. `end_loss` is a part of
    it, and `least_loss` is what a wild value costs at least.
    """

    x: Tensor
    loss: Tensor
    end_loss: Tensor
    least_loss: Tensor | None = None


def as_read(encoder: Encoder, ignorance: Ignorance, cells: Tensor) -> Read:
    gap_loss = least_loss = None
    if (lost_cells := ignorance.lost_cells) is not None:
        values = cells.T.index_select(0, lost_cells.cells).T
        if needed_for_any(lost := lost_cells.find(values)):
            gap_loss, least_loss = lost_cells.alone(lost), lost_cells.least_loss(values, lost)
            cells = encoder.with_leads(cells, values.masked_fill(lost, torch.nan))
    x = encoder.encode_quickly(cells)
    end_loss = ignorance.within_range(x)[1]
    return Read(x, end_loss if gap_loss is None else gap_loss + end_loss, end_loss, least_loss)


@storable("fitted_student")
@dataclass(frozen=True, eq=False, kw_only=True)
class FittedStudent(Fitted[Targets], Generic[Targets]):
    """`fidelity` says how closely it follows its teacher, on rows that it was not taught."""

    fidelity: dict[str, float]
    chunk_rows: ClassVar[int] = 16_384

    def informed(self, inputs: Inputs) -> Informed:
        assert isinstance(self.core, Student)
        assert self.ignorance is not None
        x, loss, end_loss, least_loss = as_read(self.encoder, self.ignorance, inputs.cells)
        believed, learned_loss = self.core.answer(x, self.targets.target_map)
        if isinstance(believed, ClassPredictive) and isinstance(self.targets, ClassTarget):
            believed = replace(believed, classes=self.targets.classes)
        loss = loss + learned_loss
        return Informed(
            believed, loss if least_loss is None else loss.maximum(least_loss), end_loss
        )
