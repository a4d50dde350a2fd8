"""How a model's errors have moved, by a bank of Kalman filters (West and Harrison 1997).

The filters expect the level to move at different speeds, and each follows the errors' spread at
several rates. All are weighed by their recent loss, so that nobody chooses a step size.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dubio.calibration.online.errors import LEAST_PROBABILITY, Answers, Errors, by_row
from dubio.calibration.online.levels import Levels, Reading
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.families import LocationScale
from dubio.storage import storable

# The share of the way that a filter's variance moves toward one new squared error.
_SPREAD_RATES = (0.002, 0.015, 0.08)
# Likewise for guessed variances, of which those up to this many times the recent ones are usual.
_GUESS_RATE, _GUESS_REACH = 0.25, 3
_WEIGHT_MEMORY = 300  # Independent errors.
_MIN_LOG_WEIGHT = -9.0
OUTLIER = 4.0  # Standard deviations. A larger error counts as one of this size.
_TAIL_DEGREES = 8  # Of the Student's t whose log loss weighs the filters.
_MAX_BATCH, _BATCH_CELLS = 100, 1 << 17


@dataclass(frozen=True, eq=False)
class Belief:
    """The level's `mean` and `variance`, and the factor on the noise's variance: `[outputs, N]`.

    `trend` is the part of the mean that carries a trend on. `guess_factor` multiplies the variance
    that is added to strange rows.
    """

    mean: Tensor
    variance: Tensor
    trend: Tensor
    noise_factor: Tensor
    guess_factor: Tensor

    def tempered(self, persistence: float) -> Self:
        """With only this share of the trend. What is left out may yet happen."""
        dropped = (1 - persistence) * self.trend
        return replace(
            self, mean=self.mean - dropped, variance=self.variance + dropped.square() / 4
        )


class Part(NamedTuple):
    """A `variance`, `[outputs, N]`, that rows share for about `span` steps."""

    variance: Tensor
    span: float
    by_series: bool


@storable("drift")
@dataclass(frozen=True, eq=False)
class Drift:
    """`noise_factors` (`[outputs]`) are the shares of the model's variance that are not drift.

    `scales` multiply each filter's variances. They and the log weights are
    `[rates, filters, outputs]`. `persistence` is the share of a trend that backtests support.
    Outcomes have shown that guessed variances of up to `usual_guesses` should be multiplied
    by the `guess_factors`.

    Two doubts are beyond any backtest. A trend may be off by `trend_error` times itself, and
    one `span` of the history ahead, the variance has grown by `relation_change` times itself.
    """

    levels: list[Levels]
    noise_factors: Tensor
    scales: Tensor
    log_weights: Tensor
    prior_log_weights: Tensor
    guess_factors: Tensor
    usual_guesses: Tensor
    persistence: float = 1.0
    trend_error: float = 0.0
    span: float = 1.0
    relation_change: float = 0.0
    least_probability: float = LEAST_PROBABILITY

    @classmethod
    def start(cls, levels: list[Levels], noise_factors: Tensor, prior: Tensor) -> Self:
        """`prior` (`[rates, filters]`) holds the log weights that losses then move."""
        prior = prior[..., None].expand(-1, -1, len(noise_factors)).double()
        ones = torch.ones_like(noise_factors)
        return cls(levels, noise_factors, torch.ones_like(prior), prior, prior, ones, ones * 0)

    def belief(self, answers: Answers) -> Belief:
        readings = [own.read(answers) for own in self.levels]
        means = _total(own.mean for own in readings)
        variances = _total(own.variance for own in readings)
        weights = self._weights[..., None]
        scaled = (weights * self.scales[..., None]).sum(0)
        mean = (weights.sum(0) * means).sum(0)
        variance = (scaled * variances + weights.sum(0) * (means - mean).square()).sum(0)
        noise_factor = scaled.sum(0) * self.noise_factors[:, None]
        trend = (weights.sum(0) * _total(map(Levels.trend, self.levels, readings))).sum(0)
        guess_factor = self._guessed(answers) / answers.guessed.clamp(min=1e-30)
        ahead = ((answers.times - self.levels[0].times) / self.span).clamp(0, 1)
        changed = self.relation_change * ahead * (variance + noise_factor * answers.variances / 2)
        variance = variance + changed + (self.trend_error * trend).square()
        belief = Belief(mean, variance, trend, noise_factor.expand_as(mean), guess_factor)
        return belief.tempered(self.persistence)

    def parts(self, answers: Answers) -> list[Part]:
        """A belief's variance, by how long each part of it lasts and which rows share it."""
        scaled = (self._weights * self.scales).sum(0)[..., None, None]
        parts = []
        for levels in self.levels:
            variances = (scaled * levels.read(answers).variances).sum(0).unbind(-1)
            spans = levels.components.spans.tolist()
            by_series = levels.keys is not None
            parts += [Part(*own, by_series) for own in zip(variances, spans, strict=True)]
        rest = self.belief(answers).variance - _total(part.variance for part in parts)
        return [*parts, Part(rest.clamp(min=0), math.inf, by_series=False)]

    def _guessed(self, answers: Answers) -> Tensor:
        usual = answers.guessed.minimum(self.usual_guesses[:, None])
        return answers.guessed + usual * (self.guess_factors[:, None] - 1)

    @property
    def _weights(self) -> Tensor:
        return self.log_weights.flatten(0, 1).softmax(0).view_as(self.log_weights)

    @property
    def _batch_size(self) -> int:
        """The rows to take in one step, whose cost grows as the cube of their number."""
        return min(max(math.isqrt(_BATCH_CELLS // len(self.noise_factors)), 8), _MAX_BATCH)

    def learned(self, errors: Errors) -> Self:
        """The rows must be in order of time."""
        drift = self
        n_batches = math.ceil(len(errors) / self._batch_size)
        for rows in torch.arange(len(errors)).tensor_split(n_batches):
            drift = drift._step(errors[rows])
        return drift

    def _step(self, errors: Errors) -> Self:
        answers, weights = errors.answers, self._weights[..., None]
        levels = [own.with_slots_for(answers) for own in self.levels]
        pairs = [(own, own.read(answers)) for own in levels]
        means = _total(reading.mean for _, reading in pairs)
        residuals, noise = errors.around((weights.sum(0) * means).sum(0))
        guessed, usual_scales = self._guessed(answers), self.scales[1, ..., None]
        noise = noise * self.noise_factors[:, None] + guessed / usual_scales
        misses = residuals - means
        variances = noise + _total(reading.variance for _, reading in pairs)

        covariance = _total(own.covariance(answers, reading) for own, reading in pairs)
        # The allowance covers the rounding of a level that is far larger than the noise.
        noise = noise + 1e-9 * variances
        if not errors.classifies:
            expected = (covariance + noise.diag_embed()) * usual_scales[..., None]
            pairs, has_jumped = _after_jumps(pairs, answers, misses, expected)
            if has_jumped:
                covariance = _total(own.covariance(answers, reading) for own, reading in pairs)
            allowed = covariance.diagonal(dim1=-2, dim2=-1) + noise
            noise = noise + (misses.square() / (OUTLIER**2 * usual_scales) - allowed).clamp(min=0)
        precision = torch.linalg.inv(covariance + noise.diag_embed())
        pull = (precision @ misses[..., None])[..., 0]
        levels = [own.conditioned(answers, reading, precision, pull) for own, reading in pairs]

        drift = replace(self._reweighed(misses, variances, errors.classifies), levels=levels)
        if not answers.guessed.any():
            return drift
        total = (weights * self.scales[..., None] * variances).sum((0, 1))
        squares = (weights.sum(0) * misses).sum(0).square() / total
        return drift._with_guesses_checked(answers.guessed, guessed / total, squares)

    def _with_guesses_checked(self, guessed: Tensor, shares: Tensor, squares: Tensor) -> Self:
        """Rows that stay strange, such as a new season's, narrow once outcomes allow it."""
        counts = shares.sum(1).clamp(min=1e-30)
        steps = 1 - (1 - _GUESS_RATE) ** counts.minimum(counts.sqrt())
        found = (shares * squares.clamp(max=OUTLIER**2)).sum(1) / counts
        factors = (self.guess_factors * (1 + steps * (found - 1))).clamp(1e-6, 1)
        typical = guessed.square().sum(1) / guessed.sum(1).clamp(min=1e-30)
        usual = self.usual_guesses.lerp(_GUESS_REACH * typical, steps)
        return replace(self, guess_factors=factors, usual_guesses=usual)

    def _reweighed(self, misses: Tensor, variances: Tensor, classifies: bool) -> Self:
        count = independent_rows(misses.shape[-1])
        variances = variances * self.scales[..., None]
        squares = misses.square() / variances
        if classifies:
            losses, scales = (squares + variances.log()) / 2, self.scales
        else:
            degrees = _TAIL_DEGREES
            losses = (variances.log() + (degrees + 1) * (squares / (degrees - 2)).log1p()) / 2
            steps = 1 - (1 - torch.tensor(_SPREAD_RATES).double()[:, None, None]) ** count
            found = squares.clamp(max=OUTLIER**2).mean(-1)
            scales = (self.scales * (1 + steps * (found - 1))).clamp(min=1e-6)
        kept = (1 - 1 / _WEIGHT_MEMORY) ** count
        log_weights = self.prior_log_weights.lerp(self.log_weights, kept) - count * losses.mean(-1)
        # A filter that was far behind must soon be able to lead again.
        log_weights = (log_weights - log_weights.amax((0, 1))).clamp(min=_MIN_LOG_WEIGHT)
        return replace(self, scales=scales, log_weights=log_weights)


def _after_jumps(
    pairs: list[tuple[Levels, Reading]], answers: Answers, misses: Tensor, covariance: Tensor
) -> tuple[list[tuple[Levels, Reading]], bool]:
    """The levels and their readings, and whether any level was found to have jumped."""
    found, any_jumped = [], False
    for before, reading in pairs:
        levels = before.after_jumps(reading, misses, covariance)
        has_jumped = levels.known is not before.known
        found.append((levels, levels.read(answers) if has_jumped else reading))
        any_jumped |= has_jumped
    return found, any_jumped


def _total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def independent_rows(n_rows: int) -> float:
    """What a batch is worth. Rows that arrive together share much of their error."""
    return math.sqrt(n_rows)


def corrected(predictive: Predictive, belief: Belief) -> Predictive:
    """Moved by the level, with the doubt about that level counted as epistemic."""
    if isinstance(predictive, ClassPredictive):
        return _corrected_classes(predictive, belief)
    assert isinstance(predictive, RegressionPredictive)
    factor, before = by_row(belief.noise_factor), predictive.mixture.variance()
    guessed = predictive.guessed_share
    if guessed is not None:
        factor, guessed = factor * (1 - guessed), guessed * by_row(belief.guess_factor)
        factor = factor + guessed
    mixture = predictive.mixture.adjusted(noise=factor.sqrt(), disagreement=factor.sqrt())
    family = mixture.components
    assert isinstance(family, LocationScale)
    mixture = replace(mixture, components=replace(family, mean=family.mean + by_row(belief.mean)))
    added = by_row(belief.variance)
    moved = replace(predictive, mixture=mixture).with_epistemic_variance(added)
    if guessed is None:
        return moved
    return replace(moved, guessed_share=guessed * before / (factor * before + added))


def _corrected_classes(predictive: ClassPredictive, belief: Belief) -> ClassPredictive:
    offsets = belief.mean.T
    if offsets.shape[1] == 1:
        offsets = torch.cat([offsets * 0, offsets], 1)
    moved = replace(predictive, logits=predictive.logits + offsets)
    # The probit approximation (MacKay 1992).
    softening = (1 + belief.variance.mean(0) * math.pi / 8).rsqrt()
    softened = replace(moved, logits=moved.logits * softening[:, None])
    added = (softened.aleatoric - moved.aleatoric).clamp(min=0)
    if predictive.unexplained is None:
        return replace(softened, unexplained=added, is_guess=added < 0)
    return replace(softened, unexplained=predictive.unexplained + added)
