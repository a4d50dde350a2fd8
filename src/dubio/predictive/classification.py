"""The predictive distribution over classes. Uncertainty is measured in nats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio._base.arrays import Floats, Labels, TensorLike
from dubio._base.checks import as_tensor, listed, match_targets
from dubio._base.chunks import chunk_slices
from dubio._base.grid import Grid
from dubio._base.randomness import new_generator
from dubio.predictive.base import CHUNK, Predictive, Values, average, log_average, pick, widened

IGNORED = -100  # The label that torch and Hugging Face give to a position with no outcome.
# Sums over a last axis shorter than this are slow enough to repay a transposing copy.
_FEW_CLASSES = 32
_SUM_TOLERANCE = 0.02  # Enough for probabilities in half precision.


@dataclass(frozen=True, eq=False, repr=False)
class ClassPredictive(Predictive[Values]):
    """Built from each opinion's logits, `[S, N, K]`.

    Outcomes are positions 0..K-1, or the labels in `classes` if it is given. `probs` has its
    classes on `class_axis`, which is 1 for images. An outcome of `ignore_index` does not count.

    `unexplained` nats of the opinions' entropy are epistemic. Of those, the `guessed` ones are for
    being unlike the training rows, and `is_guess` may then say that no calibration applies.
    """

    logits: Tensor
    classes: Labels | None = None
    class_axis: int = -1
    opinion_weights: Tensor | None = None
    unexplained: Tensor | None = None
    is_guess: Tensor | None = None
    guessed: Tensor | None = None
    ignore_index: int | None = None

    @property
    def n_opinions(self) -> int:
        return len(self.logits)

    @property
    def is_map(self) -> bool:
        return self.logits.ndim > 3

    @property
    def _weights(self) -> Tensor | None:
        return self.opinion_weights

    @cached_property
    def _summary(self) -> tuple[Tensor, Tensor]:
        """The opinions' mean probabilities and mean entropy, from a few rows at a time."""
        logits = self.logits.flatten(1, -2)
        size = CHUNK // max(len(logits) * logits.shape[-1], 1)
        parts = (logits[:, rows] for rows in chunk_slices(logits, size, axis=1))
        summaries = (_probs_and_entropy(part, self._weights) for part in parts)
        probs, entropy = map(torch.cat, zip(*summaries, strict=True))
        if self.logits.ndim > 3:
            probs, entropy = probs.view(self.logits.shape[1:]), entropy.view(self._shape)
        if self.unexplained is not None:
            entropy = (entropy - self.unexplained).clamp(min=0)
        return probs, entropy

    @property
    def _shape(self) -> torch.Size:
        """Of the outcomes."""
        return self.logits.shape[1:-1]

    @property
    def _members(self) -> Tensor:
        axis = self.class_axis + 1 if self.class_axis > 0 else self.class_axis
        return widened(self.logits).softmax(-1).movedim(-1, axis)

    @property
    def probs(self) -> Values:
        """The probability of each class, `[N, K]`."""
        probs = self._summary[0] if self.logits.ndim > 3 else self._probs
        return self._export(probs.movedim(-1, self.class_axis))

    @cached_property
    def _probs(self) -> Tensor:
        """Sets need no entropy. With the classes first, the sums over them are quick."""
        logits = widened(self.logits).movedim(-1, 0)
        if len(logits) >= _FEW_CLASSES:
            return self._summary[0]
        return average(logits.contiguous().softmax(0).movedim(0, -1), self._weights)

    @property
    def likeliest(self) -> Values:
        """The position of the likeliest class, `[N]`. It is -1 where a map was filled out."""
        largest, positions = self._summary[0].max(-1)
        return self._export(positions.masked_fill(largest.isnan(), -1))

    @property
    def aleatoric(self) -> Values:
        """The opinions' mean entropy in nats, `[N]`."""
        return self._export(self._summary[1])

    @property
    def epistemic(self) -> Values:
        """The mutual information between the class and the choice of opinion, in nats, `[N]`."""
        return self._export(self._epistemic())

    def _epistemic(self) -> Tensor:
        if self.is_merged and self.unexplained is not None:
            return self.unexplained.double()
        probs, aleatoric = self._summary
        total = -(probs * probs.clamp(min=1e-37).log()).sum(-1)
        return (total - aleatoric).clamp(min=0)

    def log_prob(self, y: TensorLike) -> Values:
        positions = self.positions(y)
        index = positions.clamp(min=0).expand(self.logits.shape[:-1])[..., None]
        chosen = widened(self.logits).log_softmax(-1).gather(-1, index)
        each = log_average(chosen, self._weights).where(positions[..., None] >= 0, 0)
        return self._export(each.flatten(1).sum(1))

    def observed(self, y: TensorLike) -> "tuple[ClassPredictive[Values], TensorLike]":
        positions = self.positions(y)
        counted = positions >= 0
        if self.logits.ndim == 3 and counted.all():
            return self, y
        log_probs = _logs(self._summary[0][counted])[None]
        rows: ClassPredictive[Values] = ClassPredictive(
            log_probs, unexplained=self._epistemic()[counted], dtype=self.dtype, is_merged=True
        )
        return rows, positions[counted]

    def merged(self) -> Self:
        if self.n_opinions == 1:
            return self
        like = widened(self.logits[:0]) if self.logits.is_mps else self.logits
        return replace(
            self,
            logits=_logs(self._summary[0])[None].to(like),
            opinion_weights=None,
            unexplained=self._epistemic().to(like),
            is_merged=True,
        )

    def arranged(self, grid: Grid) -> Self:
        logits = self.logits.reshape(len(self.logits), *grid.shape, self.logits.shape[-1])
        unexplained = None if self.unexplained is None else self.unexplained.view(grid.shape)
        return replace(self, logits=logits, class_axis=grid.axis, unexplained=unexplained)

    def sample(self, n: int, *, seed: int | None = None) -> Values | Labels:
        probs = self._summary[0]
        drawn = pick(probs, n, new_generator(seed, probs.device)).movedim(-1, 0)
        return self._export(drawn) if self.classes is None else self.classes[drawn.cpu().numpy()]

    def positions(self, y: TensorLike) -> Tensor:
        """The column of `probs` that each outcome in `y` belongs to, or -1 if it is ignored."""
        if self.classes is not None:
            known = {label: position for position, label in enumerate(self.classes.tolist())}
            labels = np.asarray(y).ravel().tolist()
            unknown = list(set(labels) - set(known))
            if unknown:
                raise ValueError(
                    f"y has labels that the model never saw: {listed(unknown)}; "
                    f"it knows {listed(list(known))}"
                )
            y = torch.tensor([known[label] for label in labels], dtype=torch.long)
        outcomes = as_tensor(y)
        if outcomes.ndim == self.logits.ndim - 1:
            outcomes = outcomes.movedim(self.class_axis, -1)
        positions = as_positions(outcomes, self.logits.shape[1:])
        check_positions(positions, self.logits.shape[-1], self.ignore_index)
        positions = positions.to(widened(self.logits[:0]).device, torch.long)
        if self.ignore_index is None:
            return positions
        return positions.masked_fill(positions == self.ignore_index, -1)

    def _columns(self) -> dict[str, Floats]:
        arrays = self.as_arrays()
        probs = np.moveaxis(arrays.probs, self.class_axis, 0)
        labels = range(len(probs)) if self.classes is None else self.classes
        found = {f"prob_{label}": column for label, column in zip(labels, probs, strict=True)}
        names = ("aleatoric", "epistemic", "total")
        return found | {name: getattr(arrays, name) for name in names}

    def as_arrays(self) -> "ClassPredictive[Floats]":
        return self._answering_in(None)

    def as_tensors(self) -> "ClassPredictive[Tensor]":
        return self._answering_in(torch.float64)

    def __len__(self) -> int:
        return self.logits.shape[1]

    def _take(self, rows: slice | Tensor) -> Self:
        marks = self._marks_at(rows, "unexplained", "is_guess", "guessed")
        return replace(self, logits=self.logits[:, rows], **marks)

    def __repr__(self) -> str:
        typical = self._typical("aleatoric", "epistemic")
        opinions, rows, *positions, classes = self.logits.shape
        size = f"rows={rows}, positions={positions}" if positions else f"rows={rows}"
        opinions_kept = "" if self.is_merged else f", opinions={opinions}"
        return f"ClassPredictive({size}, classes={classes}{opinions_kept}{typical})"


def as_positions(y: Tensor, shape: Sequence[int]) -> Tensor:
    """`y` for logits of this shape, from positions or from one-hot labels on the last axis."""
    if y.shape != tuple(shape) or shape[-1] == 1:
        return match_targets(y, shape[:-1])
    check_one_class_each(y)
    if (y.amax(-1) != 1).any():
        raise ValueError("y must hold class positions or one-hot labels; got probabilities")
    return y.long().argmax(-1)


def check_one_class_each(y: Tensor) -> None:
    """For labels that are one-hot, or probabilities, along the last axis."""
    totals = y.float().sum(-1)
    wrong = totals[(totals - 1).abs() > _SUM_TOLERANCE]
    if len(wrong):
        raise ValueError(
            f"each outcome must be one class, but y has one with {float(wrong[0]):.3g} labels; "
            "for several labels a row, use the likelihood Bernoulli()"
        )


def check_positions(y: Tensor, n_classes: int, ignore_index: int | None = None) -> None:
    whole = y.long()
    bad = (y != whole) | (whole < 0) | (whole >= n_classes)
    if ignore_index is not None:
        bad &= whole != ignore_index
    if bad.any():
        value = y[bad][0].item()
        advice = "" if ignore_index is None else ". If it marks no outcome, pass it as ignore_index"
        if advice and n_classes == 2:
            advice += ". If it marks the object, pass y > 0"
        raise ValueError(
            f"y must hold class positions from 0 to {n_classes - 1}; got {value}{advice}"
        )


def _logs(probs: Tensor) -> Tensor:
    return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()


def _probs_and_entropy(logits: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both from one exponential, which is most of the cost."""
    values = widened(logits).movedim(-1, 0)
    values = values.contiguous() if len(values) < _FEW_CLASSES else values
    shifted = (values - values.amax(0)).clamp(min=-1e4)
    odds = shifted.exp()
    total = odds.sum(0)
    entropy = total.log() - (odds * shifted).sum(0) / total
    return average((odds / total).movedim(0, -1), weights), average(entropy, weights)
