"""The recommended score: several scores, each standardised on rows that it was not fitted on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from dubio._base.batches import Inputs
from dubio._base.distributed import check_same_model, join, world_size
from dubio._base.randomness import new_generator
from dubio.detectors.base import check_count
from dubio.detectors.gaussians import MIN_EMBEDDING_WIDTH, NETWORK_SHRINKAGE, Lengths, Shrinkage
from dubio.detectors.of_features import FeatureDetector
from dubio.detectors.panel import Panel
from dubio.detectors.reading.features import Layers, Reader
from dubio.detectors.reading.moments import Moments, gathered
from dubio.detectors.reading.training_rows import Batch, Reservoir
from dubio.storage import storable

_MIN_ROWS = 3  # One to hold out, and two to have a spread.
# More held-out rows give steadier scales, and slow the fit. They come from up to this many folds.
_HELD_OUT_ROWS = 500
_FOLDS = 5
_NEIGHBOURS_OF_POSITIONS = 1000
# The last vote is the only one that reads the logits, against three that read the features. More
# weight finds inputs that resemble the classes, and less finds those that resemble nothing.
_BOUNDARY_WEIGHT = 2.0
# Far from the data the relative distance can fall without limit, and outvote the rest. A higher
# floor stops that sooner, and ties more of the most usual inputs.
_LOWEST_VOTE = -3.0
# How many standard deviations out a plain distance starts to count. Sooner finds more far or noisy
# inputs, and blurs the vote on near ones, where plain distances are little better than chance.
_LAST_LAYER_ALLOWANCE = 2.0
_EARLY_LAYER_ALLOWANCE = 1.0


@storable("standardiser")
@dataclass(frozen=True, eq=False)
class Standardiser:
    """By quantiles, because a unit that seldom fires gives a few usual rows huge distances."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        """For each column. A Gaussian's 16% and 84% quantiles are one standard deviation out."""
        low, middle, high = scores.quantile(scores.new_tensor([0.16, 0.5, 0.84]), dim=0)
        spread = (high - low) / 2
        # Where most rows tie, as copies do, the few others give the scale.
        deviation = scores.std(0)
        spread = spread.where(spread > 1e-6 * deviation, deviation)
        return cls(middle, spread.where(deviation > 1e-9 * middle.abs(), 1.0))

    def __call__(self, scores: Tensor) -> Tensor:
        return (scores - self.centre.to(scores)) / self.spread.to(scores)


@storable("combination")
@dataclass(frozen=True, eq=False)
class Combination:
    """The votes' weighted sum, standardised, plus each distance's excess over its allowance."""

    votes: Standardiser
    lowest_vote: float
    weights: Tensor
    total: Standardiser
    distances: Standardiser
    allowances: Tensor

    @classmethod
    def of(cls, votes: Tensor, weights: Tensor, distances: Tensor) -> Self:
        """From the scores of held-out rows."""
        each = Standardiser.of(votes)
        total = Standardiser.of(each(votes).clamp(min=_LOWEST_VOTE) @ weights)
        allowances = torch.full_like(distances[0], _EARLY_LAYER_ALLOWANCE)
        allowances[-1] = _LAST_LAYER_ALLOWANCE
        return cls(each, _LOWEST_VOTE, weights, total, Standardiser.of(distances), allowances)

    def __call__(self, votes: Tensor, distances: Tensor) -> Tensor:
        excess = (self.distances(distances) - self.allowances.to(distances)).relu()
        standardised = self.votes(votes).clamp(min=self.lowest_vote)
        return self.total(standardised @ self.weights.to(votes)) + excess.sum(1)


@storable("fitted_detector")
@dataclass(frozen=True, eq=False)
class FittedDetector:
    reader: Reader
    panel: Panel
    combination: Combination


@dataclass(frozen=True, eq=False)
class _Sample:
    """Training rows, of which some are held out and the rest are their neighbours."""

    features: list[Tensor]
    logits: Tensor | None
    classes: Tensor


@storable("detector.combined")
class Detector(FeatureDetector[FittedDetector]):
    """The recommended score of how strange an input is. It needs no outliers, and one pass.

    No single score is best on every network, so four vote: the Mahalanobis distance over the
    features' length, the relative distance, the distance to near training rows, and the distance
    to the decision boundaries. Those that need classes or logits are left out where there are
    none. The plain Mahalanobis distance of each layer adds to the score once it is unusually large.

    If the network gives maps, `score` reads features that are pooled over the whole image or
    sentence, and `score_map` those at each position.

    Scores are in standard deviations: usual inputs lie near 0. For a threshold, use `calibrate`.
    Under `torchrun`, every process gets the same detector, fitted on the rows of all.

    Args:
        network: With None, the inputs are features already. Without labels, a network's own
            predictions stand for the classes.
        layers: The layers whose outputs are read, of which the last one votes. The default is the
            last linear layer's input and, in a convolutional network, the first block's output.
        max_rows: How many training rows' features are kept as neighbours, in the saved file too.
    """

    saved_options = ("layers", "max_rows")

    def __init__(
        self, network: nn.Module | None = None, *, layers: Layers = None, max_rows: int = 5000
    ) -> None:
        super().__init__(network, layers)
        self.max_rows = check_count("max_rows", max_rows, _MIN_ROWS)

    def _for_positions(self) -> "Detector":
        return Detector(max_rows=min(self.max_rows, _NEIGHBOURS_OF_POSITIONS))

    def _fit_batches(self, batches: Iterator[Batch]) -> FittedDetector:
        reader, moments, sample = self._read(batches)
        last = moments[-1]
        if last.n_rows < _MIN_ROWS:
            raise ValueError(f"Detector needs at least {_MIN_ROWS} rows; got {last.n_rows:.0f}")
        has_classes = last.n_classes > 1
        regression = self.network is not None and not has_classes
        embedding = len(last.origin) >= MIN_EMBEDDING_WIDTH and not regression
        least = NETWORK_SHRINKAGE if embedding or self.network is not None else 0.0
        shrinkages = [Shrinkage.of(own, least=least) for own in moments]
        n_logits = 0 if sample.logits is None else max(sample.logits.shape[1], 2)
        fit_panel = partial(
            Panel.of,
            lengths=Lengths.of(last) if embedding else None,
            has_classes=has_classes,
            reads_logits=has_classes and len(last.counts) <= n_logits,
        )

        # Rows lie closer to a model that was fitted on them than new rows will.
        votes, distances = [], []
        for held in _folds(sample.classes):
            features = [part[held] for part in sample.features]
            pairs = zip(moments, features, strict=True)
            rest = [own.without(part, sample.classes[held]) for own, part in pairs]
            panel = fit_panel(rest, shrinkages, sample.features[-1][~held])
            scores = panel(features, None if sample.logits is None else sample.logits[held])
            votes.append(scores[0])
            distances.append(scores[1])
        panel = fit_panel(moments, shrinkages, sample.features[-1])
        weights = torch.ones_like(votes[0][0])
        if panel.reads_logits:
            weights[-1] = _BOUNDARY_WEIGHT
        combination = Combination.of(torch.cat(votes), weights, torch.cat(distances))
        return FittedDetector(reader, panel, combination)

    def _read(self, batches: Iterator[Batch]) -> tuple[Reader, list[Moments], _Sample]:
        if self.network is not None:
            check_same_model(self.network, weights=True)
        moments: list[Moments] = []
        join()
        reservoir = Reservoir(math.ceil(self.max_rows / world_size()))
        for batch in batches:
            classes = _given_or_predicted_classes(batch)
            moments = moments or [Moments(part) for part in batch.features]
            for own, part in zip(moments, batch.features, strict=True):
                own.add(part, classes)
            if classes is None:
                classes = torch.zeros_like(batch.features[0][:, 0], dtype=torch.long)
            logits = [] if batch.logits is None else [batch.logits]
            reservoir.add([classes, *batch.features, *logits])
        for own in moments:
            own.finish()
        classes, *parts = map(gathered, reservoir.sample())
        sample = _Sample(parts[: len(moments)], parts[-1] if logits else None, classes)
        return batch.reader, moments, sample

    def _score(self, x: Inputs) -> Tensor:
        fitted = self._learned()
        features, logits = fitted.reader.read(self.network, x)
        return fitted.combination(*fitted.panel(features, logits))


def _given_or_predicted_classes(batch: Batch) -> Tensor | None:
    if batch.targets is None and batch.logits is not None and batch.logits.shape[1] > 1:
        return batch.logits.argmax(1)
    return batch.classes()


def _folds(classes: Tensor) -> list[Tensor]:
    """Masks of the rows that each fold holds out."""
    n_rows = len(classes)
    size = min(math.ceil(n_rows / _FOLDS), _HELD_OUT_ROWS)
    order = torch.randperm(n_rows, generator=new_generator(0)).to(classes.device)
    n_folds = math.ceil(min(n_rows, _HELD_OUT_ROWS) / size)
    return [order // size == fold for fold in range(n_folds)]
