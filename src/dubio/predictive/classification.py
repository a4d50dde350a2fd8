"""The predictive distribution over classes. Uncertainty is measured in nats."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio._base.arrays import Floats, Labels, TensorLike
from dubio._base.checks import as_tensor, listed, match_targets
from dubio._base.chunks import chunk_slices
from dubio._base.randomness import new_generator
from dubio.predictive.base import CHUNK, Predictive, Values, average, log_average, pick, widened

# Sums over a last axis shorter than this are slow enough to repay a transposing copy.
_FEW_CLASSES = 32


@dataclass(frozen=True, eq=False, repr=False)
class ClassPredictive(Predictive[Values]):
    """Built from each opinion's logits, `[S, N, K]`.

    Outcomes are positions 0..K-1, or the labels in `classes` if it is given. `probs` has its
    classes on `class_axis`, which is 1 for images.

    For a row unlike the training rows, `unexplained` nats of the opinions' entropy are epistemic,
    and `is_guess` may say that no calibration applies to it.
    """

    logits: Tensor
    classes: Labels | None = None
    class_axis: int = -1
    opinion_weights: Tensor | None = None
    unexplained: Tensor | None = None
    is_guess: Tensor | None = None

    @property
    def _weights(self) -> Tensor | None:
        return self.opinion_weights

    @cached_property
    def _summary(self) -> tuple[Tensor, Tensor]:
        """The opinions' mean probabilities and mean entropy, from a few rows at a time."""
        size = CHUNK // max(len(self.logits) * self.logits.shape[2:].numel(), 1)
        parts = (self.logits[:, rows] for rows in chunk_slices(self.logits, size, axis=1))
        probs, entropies = zip(*(_probs_and_entropy(p, self._weights) for p in parts), strict=True)
        entropy = torch.cat(entropies)
        if self.unexplained is not None:
            entropy = (entropy - self.unexplained).clamp(min=0)
        return torch.cat(probs), entropy

    @property
    def members(self) -> Values:
        axis = self.class_axis + 1 if self.class_axis > 0 else self.class_axis
        return self._export(widened(self.logits).softmax(-1).movedim(-1, axis))

    @property
    def probs(self) -> Values:
        """The probability of each class, `[N, K]`."""
        return self._export(self._summary[0].movedim(-1, self.class_axis))

    @property
    def aleatoric(self) -> Values:
        """The opinions' mean entropy."""
        return self._export(self._summary[1])

    @property
    def epistemic(self) -> Values:
        """The mutual information between the class and the choice of opinion."""
        probs, aleatoric = self._summary
        total = -(probs * probs.clamp(min=1e-37).log()).sum(-1)
        return self._export((total - aleatoric).clamp(min=0))

    def log_prob(self, y: TensorLike) -> Values:
        positions = self.positions(y).expand(self.logits.shape[:-1])
        chosen = widened(self.logits).log_softmax(-1).gather(-1, positions[..., None])
        joint = chosen.flatten(2).sum(-1)
        return self._export(log_average(joint, self._weights))

    def sample(self, n: int, *, seed: int | None = None) -> Values | Labels:
        probs = self._summary[0]
        drawn = pick(probs, n, new_generator(seed, probs.device)).movedim(-1, 0)
        return self._export(drawn) if self.classes is None else self.classes[drawn.cpu().numpy()]

    def positions(self, y: TensorLike) -> Tensor:
        """The column of `probs` that each outcome in `y` belongs to."""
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
        positions = match_targets(as_tensor(y), self.logits.shape[1:-1])
        check_positions(positions, self.logits.shape[-1])
        return positions.to(widened(self.logits[:0]).device, torch.long)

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
        marks = self._marks_at(rows, "unexplained", "is_guess")
        return replace(self, logits=self.logits[:, rows], **marks)

    def __repr__(self) -> str:
        typical = self._typical("aleatoric", "epistemic")
        opinions, rows, *_, classes = self.logits.shape
        return f"ClassPredictive(rows={rows}, classes={classes}, opinions={opinions}{typical})"


def check_positions(y: Tensor, n_classes: int) -> None:
    bad = (y != y.long()) | (y < 0) | (y.long() >= n_classes)
    if bad.any():
        value = y[bad][0].item()
        raise ValueError(f"y must hold class positions from 0 to {n_classes - 1}; got {value}")


def _probs_and_entropy(logits: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both from one exponential, which is most of the cost."""
    values = widened(logits).movedim(-1, 0)
    values = values.contiguous() if len(values) < _FEW_CLASSES else values
    shifted = (values - values.amax(0)).clamp(min=-1e4)
    odds = shifted.exp()
    total = odds.sum(0)
    entropy = total.log() - (odds * shifted).sum(0) / total
    return average((odds / total).movedim(0, -1), weights), average(entropy, weights)
