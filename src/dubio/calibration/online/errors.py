"""A model's answers and errors, in the one form that a `Drift` reads for numbers and classes.

An output is a target's latent mean or a class's logit. Two classes share one. Tensors here are
`[outputs, N, ...]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import without_lone_axis

LEAST_PROBABILITY = 1e-4  # A smaller one would give one row all the leverage.
_GOLDEN = (5**0.5 - 1) / 2


class Loading(IntEnum):
    """What a drift multiplies: one, the answer's size, its distance from the average, its noise."""

    CONSTANT = 0
    SIZE = 1
    SIGNAL = 2
    SPREAD = 3


@dataclass(frozen=True, eq=False)
class Answers:
    """Each row's time and series (`[N]`), and its outputs' `means` and `variances`.

    `guessed` is the variance, beside that, which is added to rows unlike the training rows.
    `loadings` has one last entry for each `Loading`.
    """

    times: Tensor
    series: Tensor
    means: Tensor
    variances: Tensor
    guessed: Tensor
    loadings: Tensor

    @classmethod
    def of(
        cls,
        predictive: Predictive,
        times: Tensor,
        series: Tensor,
        least_probability: float = LEAST_PROBABILITY,
    ) -> Self:
        if isinstance(predictive, ClassPredictive):
            logs = predictive.probs.clamp(min=least_probability).log().T
            means = logs[1:] - logs[:1] if logs.shape[0] == 2 else logs - logs.mean(0)
            ones = torch.ones_like(means)
            return cls(
                times, series, means, ones, ones * 0, torch.stack([ones, ones, means, ones], -1)
            )
        assert isinstance(predictive, RegressionPredictive)
        mixture, target_map = predictive.mixture, predictive.target_map
        own_means, own_variances = mixture.moments()
        mean = mixture.average(own_means)
        variance = mixture.average(own_variances + (own_means - mean).square())
        size = mean - target_map.invert(torch.zeros_like(target_map.centre))[0]
        loadings = torch.stack([torch.ones_like(mean), size.abs(), mean, variance.sqrt()], -1)
        guessed = variance * (0 if predictive.guessed_share is None else predictive.guessed_share)
        means, variances, guessed = map(_by_output, (mean, variance - guessed, guessed))
        loadings = loadings[None] if mean.ndim == 1 else loadings.transpose(0, 1)
        return cls(times, series, means, variances, guessed, loadings)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        outputs = (
            own[:, rows] for own in (self.means, self.variances, self.guessed, self.loadings)
        )
        return type(self)(self.times[rows], self.series[rows], *outputs)


@dataclass(frozen=True, eq=False)
class Errors:
    """Answers beside `outcomes`: latent values or, if it `classifies`, ones and zeros."""

    answers: Answers
    outcomes: Tensor
    classifies: bool

    @classmethod
    def of_classes(cls, answers: Answers, positions: Tensor) -> Self:
        n_outputs = len(answers.means)
        one_hot = functional.one_hot(positions, max(n_outputs, 2)).T.double()
        return cls(answers, one_hot[-n_outputs:], classifies=True)

    @classmethod
    def of_numbers(cls, answers: Answers, latent: Tensor) -> Self:
        return cls(answers, _by_output(latent), classifies=False)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        fields = zip(*(vars(own.answers).values() for own in parts), strict=True)
        answers = Answers(*(torch.cat(own, min(own[0].ndim - 1, 1)) for own in fields))
        return replace(
            parts[0], answers=answers, outcomes=torch.cat([own.outcomes for own in parts], 1)
        )

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, answers=self.answers[rows], outcomes=self.outcomes[:, rows])

    def around(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals, and their noise's variances. For classes, those of a Newton step."""
        means = self.answers.means
        if not self.classifies:
            return self.outcomes - means, self.answers.variances
        logits = means + offsets
        probs = logits.sigmoid() if len(logits) == 1 else logits.softmax(0)
        misses = self.outcomes - probs
        # Where a rare class has become common, the curvature alone would send the step too far.
        information = probs * (1 - probs) + misses.mean(1, keepdim=True).abs() / 8 + 1e-4
        return offsets + misses / information, 1 / information


def latent_outcomes(predictive: RegressionPredictive, spans: Tensor, first: int = 0) -> Tensor:
    """A latent value in each of the `spans`, which are wide for whole numbers and at bounds.

    They are spread as the prediction expects, so that their mean and variance are not biased.
    `first` counts the rows before these.
    """
    low, high = spans.double().unbind(-1)
    shares = (torch.arange(first, first + len(low)).double() * _GOLDEN + 0.5) % 1
    shares = shares.reshape(-1, *[1] * (low.ndim - 1))
    latent = torch.lerp(low, high, shares)
    rows = ~latent.isfinite().reshape(len(low), -1).all(1)
    if rows.any():
        own, ends = predictive[rows], torch.stack([low[rows], high[rows]])
        cdfs = own.latent_cdfs(ends)
        levels = cdfs[0].lerp(cdfs[1], shares[rows]).clamp(1e-6, 1 - 1e-6)
        drawn = own.latent_quantiles(torch.special.ndtri(levels)[None])[0].clamp(*ends)
        latent[rows] = latent[rows].where(latent[rows].isfinite(), drawn)
    return latent


def by_row(values: Tensor) -> Tensor:
    """From `[targets, N]` to the shape of the outcomes."""
    return without_lone_axis(values.T)


def _by_output(values: Tensor) -> Tensor:
    return values[None] if values.ndim == 1 else values.T
