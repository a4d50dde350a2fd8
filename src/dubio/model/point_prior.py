"""The prior on ordinary weights, which makes training find the posterior's mode."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from torch import Tensor, nn

from dubio._base.checks import check_choice
from dubio._base.linalg import at_least_float32, in_float64
from dubio.nn.stacked import StackedLinear

PriorStd = Literal["auto"] | float | None

_AUTO_STD = 10.0  # A narrower prior would bias a regression on a few dozen rows.
# Biases, embeddings and normalisers have no natural size, and so are left free.
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, StackedLinear)


class PointPrior:
    """A Normal with standard deviation `std` or, under "auto", a Student's t for each layer.

    Near zero, the t is a Normal that is much wider than the targets. Far from zero it lets go,
    so weights that raw inputs need to be large are not held back.
    """

    def __init__(self, layers: Sequence[nn.Module], std: PriorStd) -> None:
        if isinstance(std, str):
            check_choice("prior_std, unless a number or None,", std, ("auto",))
        elif std is not None and not 0 < std < math.inf:
            raise ValueError(f"prior_std must be positive and finite; got {std!r}")
        self.std = std
        self.layers = [] if std is None else [m for m in layers if isinstance(m, _LAYERS)]
        self.needs_scale = std == "auto" and bool(self.layers)
        self.variance = (_AUTO_STD if std is None or isinstance(std, str) else std) ** 2

    def adopt_scale(self, targets: Tensor | None) -> None:
        if self.needs_scale and targets is not None:
            self.variance = _AUTO_STD**2 * max(float(in_float64(targets).square().mean()), 1)

    def penalties(self) -> Iterator[Tensor]:
        """The negative log density of each trainable weight matrix, measured from that of zero."""
        for layer in self.layers:
            if not layer.weight.requires_grad:
                continue
            members = len(layer.weight) if isinstance(layer, StackedLinear) else 1
            weights = at_least_float32(layer.weight).reshape(members, -1)
            squares, size = weights.square().sum(1), weights.shape[1]
            if self.std == "auto":
                yield (squares / (2 * self.variance * size)).log1p().sum() * size
            else:
                yield squares.sum() / (2 * self.variance)
