"""What the estimators hand to a method, and what a method hands back."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from dubio import likelihoods
from dubio.likelihoods import Likelihood, RegressionLikelihood
from dubio.predictive import Predictive
from dubio.predictive.mixture import Mixture
from dubio.storage import storable
from dubio.tabular.features.encoder import Layout
from dubio.tabular.folds import Folds

_COMPONENTS = 3


@storable
@dataclass(frozen=True)
class Head:
    """`size` classes if `kind` is "classes"; otherwise `size` targets with that shape of noise."""

    kind: str
    size: int

    @property
    def classifies(self) -> bool:
        return self.kind == "classes"

    @property
    def n_outputs(self) -> int:
        return self.size * {"classes": 1, "mixture": 3 * _COMPONENTS}.get(self.kind, 2)

    def likelihood(self) -> Likelihood:
        if self.classifies:
            return likelihoods.Categorical()
        if self.kind == "mixture":
            return likelihoods.NormalMixture(_COMPONENTS)
        return (likelihoods.Normal if self.kind == "normal" else likelihoods.StudentT)("predicted")


class Spanned(RegressionLikelihood):
    """`inner`, for outcomes known only to lie in a span `[..., 2]`: rounded, or at a bound."""

    def __init__(self, inner: RegressionLikelihood) -> None:
        super().__init__()
        self.inner, self.beta = inner, inner.beta

    def mixture(self, output: Tensor) -> Mixture:
        return self.inner.mixture(output)

    def _log_prob(self, mixture: Mixture, y: Tensor) -> Tensor:
        return mixture.log_prob(*y.to(mixture.log_weights.dtype).unbind(-1))


@dataclass(frozen=True, eq=False)
class Problem:
    """Encoded training rows. `y` holds class positions, or targets on the latent scale.

    `spans` (`[N, ..., 2]`) is what is really known of each target; None for classes.
    """

    x: Tensor
    y: Tensor
    spans: Tensor | None
    weight: Tensor
    layout: Layout
    head: Head
    folds: Folds
    device: torch.device
    deadline: float = math.inf

    def __len__(self) -> int:
        return len(self.x)

    def time_left(self) -> float | None:
        """The seconds until the deadline, but never none at all."""
        return None if self.deadline == math.inf else max(self.deadline - time.monotonic(), 0.02)

    def has_time_for(self, seconds: float) -> bool:
        return time.monotonic() + seconds <= self.deadline

    def hurried(self, share: float) -> "Problem":
        """With only this share of the time that is left."""
        now = time.monotonic()
        return replace(self, deadline=now + share * (self.deadline - now))

    def objective(self, likelihood: Likelihood | None = None) -> tuple[Likelihood, Tensor]:
        """The likelihood to train by, and the outcomes in the form that it takes."""
        likelihood = self.head.likelihood() if likelihood is None else likelihood
        if self.spans is None:
            return likelihood, self.y
        if (self.spans[..., 0] == self.spans[..., 1]).all():
            return likelihood, self.y.float()
        assert isinstance(likelihood, RegressionLikelihood)
        return Spanned(likelihood), self.spans.clamp(-1e12, 1e12).float()

    def values(self) -> Tensor:
        """The outcomes as a matrix: one-hot classes, or one column for each target."""
        if self.head.classifies:
            return torch.nn.functional.one_hot(self.y, self.head.size).float()
        return self.y.reshape(len(self), -1).float()


class Core(Protocol):
    """A trained method. It is `@storable`, and lives on the CPU."""

    def predict(self, x: Tensor) -> Predictive:
        """From encoded float64 rows, on the latent scale and before calibration."""


@dataclass(frozen=True, eq=False)
class Trained:
    """`held_out` predicts the training rows `rows` as if they were new.

    `noise_share`, where a method can measure it, is how much of the held-out variance is noise.
    """

    core: Core
    rows: Tensor
    held_out: Predictive
    notes: list[str] = field(default_factory=list)
    noise_share: Tensor | None = None
