"""What the estimators hand to a method, and what a method hands back."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, Self

import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.grid import Grid
from dubio.likelihoods import Categorical, Likelihood, RegressionLikelihood
from dubio.predictive import Predictive
from dubio.predictive.mixture import Mixture
from dubio.predictive.target_map import TargetMap
from dubio.storage import ModuleState, storable
from dubio.tabular.features.layout import Layout
from dubio.tabular.features.words import Sparse
from dubio.tabular.folds import Folds

if TYPE_CHECKING:
    from dubio.tabular.pool import Pool

_FORECAST_EFFORT = 0.5  # With the time left out, there is less to learn.


@storable("head")
@dataclass(frozen=True, eq=False)
class Head:
    """The likelihood that reads a method's `n_outputs` as `size` classes or targets."""

    kind: type[Likelihood]
    options: dict[str, object]
    state: ModuleState
    size: int
    n_outputs: int

    @classmethod
    def of(cls, likelihood: Likelihood, size: int, outputs_each: int = 1) -> Self:
        state = ModuleState.of(likelihood)
        return cls(type(likelihood), likelihood.options, state, size, size * outputs_each)

    @property
    def classifies(self) -> bool:
        return issubclass(self.kind, Categorical)

    @cached_property
    def likelihood(self) -> Likelihood:
        likelihood = self.kind(**self.options)
        self.state.load_into(likelihood)
        return likelihood


class IntervalCensored(RegressionLikelihood):
    """`inner`, for outcomes known only to lie in a span `[..., 2]`: rounded, or at a bound."""

    def __init__(self, inner: RegressionLikelihood) -> None:
        super().__init__()
        self.inner, self.beta = inner, inner.beta

    def mixture(self, output: Tensor) -> Mixture:
        return self.inner.mixture(output)

    def _log_prob(self, mixture: Mixture, y: Tensor, grid: Grid) -> Tensor:
        return mixture.log_prob(*y.to(mixture.log_weights.dtype).unbind(-1))


@dataclass(frozen=True, eq=False)
class Rows:
    """Encoded float64 rows, with any `words` of theirs and `answers` from the user's model."""

    x: Tensor
    words: Sparse | None = None
    answers: Tensor | None = None

    def followed_by(self, other: Self, rows: Tensor | slice) -> Self:
        """These rows, and then those `rows` of the other."""
        words, answers = self.words, self.answers
        if words is not None and other.words is not None:
            chosen = rows if isinstance(rows, slice) else rows.numpy()
            words = scipy.sparse.vstack([words, other.words[chosen]], "csr")
        if answers is not None and other.answers is not None:
            answers = torch.cat([answers, other.answers[rows]])
        return type(self)(torch.cat([self.x, other.x[rows]]), words, answers)


@dataclass(frozen=True, eq=False)
class Problem:
    """Encoded training rows. `y` holds class positions, or targets on the latent scale.

    `spans` (`[N, ..., 2]`) is what is really known of each target; None for classes. `words` holds
    any inputs that are too many for `x`, and `keep_rows` is the leave to store rows.
    `error_to_beat` is the least `first_fold_error` of the members so far. A problem that
    `forecasts` is a dated table's second, with the time left out.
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
    target_map: TargetMap = field(default_factory=TargetMap.build)
    words: Sparse | None = None
    keep_rows: bool = False
    error_to_beat: float = math.inf
    forecasts: bool = False

    def __len__(self) -> int:
        return len(self.x)

    def rows(self, positions: Tensor) -> Rows:
        words = None if self.words is None else self.words[positions.numpy()]
        return Rows(self.x[positions].double(), words)

    def first_fold_error(self, answers: Tensor) -> float:
        """The mean squared error of means, or class probabilities, for that fold's rows."""
        values = self.values()[self.folds.scored(0)]
        return float((answers[: len(values)].reshape(values.shape) - values).square().mean())

    def of_rows(self, rows: Tensor) -> Self:
        """These rows alone, every one of them held out in some fold."""
        spans = None if self.spans is None else self.spans[rows]
        own = {"x": self.x[rows], "y": self.y[rows], "weight": self.weight[rows]}
        return replace(self, **own, spans=spans, folds=self.folds.of_rows(rows), words=None)  # type: ignore[arg-type]

    @property
    def effort(self) -> float:
        """The share of their usual training that members get."""
        return _FORECAST_EFFORT if self.forecasts else 1.0

    @property
    def usual_seconds(self) -> float:
        """About how long the networks take on two cores, with no limit."""
        return len(self) ** 0.5 / 10

    @property
    def is_hurried(self) -> bool:
        return not self.has_time_for(self.usual_seconds)

    def time_left(self) -> float | None:
        """The seconds until the deadline, but never none at all."""
        return None if self.deadline == math.inf else max(self.deadline - time.monotonic(), 0.02)

    def has_time_for(self, seconds: float) -> bool:
        return time.monotonic() + seconds <= self.deadline

    def with_time_share(self, share: float) -> Self:
        """With only this share of the time that is left."""
        now = time.monotonic()
        return replace(self, deadline=now + share * (self.deadline - now))

    def objective(self) -> tuple[Likelihood, Tensor]:
        """The likelihood to train by, and the outcomes in the form that it takes."""
        likelihood = self.head.likelihood
        if self.spans is None or not isinstance(likelihood, RegressionLikelihood):
            return likelihood, self.y
        if (self.spans[..., 0] == self.spans[..., 1]).all():
            return likelihood, self.y.float()
        return IntervalCensored(likelihood), self.spans.clamp(-1e12, 1e12).float()

    def values(self) -> Tensor:
        """The outcomes as a matrix: one-hot classes, or one column for each target."""
        if self.head.classifies:
            return torch.nn.functional.one_hot(self.y, self.head.size).float()
        return self.y.reshape(len(self), -1).float()

    def member_weights(self, member_folds: Tensor) -> Tensor:
        """`[N, members]`: each row's weight, or zero for a member that holds it out."""
        return self.folds.trains(member_folds) * self.weight[:, None]


class Core(Protocol):
    """A trained method. It is `@storable`, and lives on the CPU."""

    def predict(self, x: Tensor) -> Predictive:
        """From encoded float64 rows, on the latent scale and before calibration."""


@storable("member_score")
@dataclass(frozen=True)
class MemberScore:
    name: str
    weight: float
    score: float


@dataclass(frozen=True, eq=False)
class Trained:
    """`held_out` predicts the training rows `rows` as if they were new.

    `noise_share`, where a method can measure it, is how much of the held-out variance is noise.
    """

    core: "Core | Pool"
    rows: Tensor
    held_out: Predictive
    notes: list[str] = field(default_factory=list)
    noise_share: Tensor | None = None
    members: list[MemberScore] = field(default_factory=list)
    holds_rows: bool = False
