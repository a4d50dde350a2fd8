"""The Mahalanobis distance of a network's features from the nearest class (Lee et al. 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base import batches
from dubio._base.batches import Inputs
from dubio._base.distributed import check_same_model
from dubio.detectors.gaussians import (
    MIN_EMBEDDING_WIDTH,
    NETWORK_SHRINKAGE,
    Gaussians,
    Lengths,
    Shrinkage,
)
from dubio.detectors.of_features import FeatureDetector
from dubio.detectors.reading.features import Layers, Reader
from dubio.detectors.reading.moments import Moments
from dubio.detectors.reading.training_rows import Batch
from dubio.storage import storable

# More relative weight finds inputs between the classes, and more plain weight those far from all.
# Raising both lets the last layer drown an early one, which sees noise and attacks.
_PLAIN_WEIGHT = 0.8
_RELATIVE_WEIGHT = 2.4


@storable("layer_distance")
@dataclass(frozen=True, eq=False)
class LayerDistance:
    """plain_weight * d / length^2 + relative_weight * max(d - d0, relative_floor).

    d is the squared distance to the nearest class, and d0 that under one Gaussian of all rows.
    """

    classes: Gaussians
    background: Gaussians | None = None
    lengths: Lengths | None = None
    plain_weight: float = 1.0
    relative_weight: float = 0.0
    relative_floor: float = -math.inf

    def __call__(self, features: Tensor) -> Tensor:
        distance = self.classes.distance(features)
        score = self.plain_weight * distance
        if self.lengths is not None:
            score = score / self.lengths(features).square()
        if self.background is not None:
            relative = distance - self.background.distance(features)
            score = score + self.relative_weight * relative.clamp(min=self.relative_floor)
        return score


@storable("fitted_mahalanobis")
@dataclass(frozen=True, eq=False)
class FittedMahalanobis:
    reader: Reader
    distances: list[LayerDistance]


@storable("detector.mahalanobis")
class Mahalanobis(FeatureDetector[FittedMahalanobis]):
    """Each class is a Gaussian with a shared covariance. Rows without labels are one class.

    The score is the squared distance, which does not depend on any feature's units. For a
    classifier's last layer of 32 features or more, the default divides it by the features' squared
    length and adds the relative distance. Set `relative` or `normalise`, to True or to False, for
    the published form alone.

    Several layers' scores are each divided by their number of features and the largest counts,
    which needs no outliers to tune on.

    Args:
        network: With None, the inputs are features already.
        layers: The layers whose outputs are read, averaged over tokens or pooled over space. The
            default is the last linear layer's input and, in a convolutional network, the first
            block's output, where noise and attacks show most.
        relative: Subtract the distance under one Gaussian of all rows (Ren et al. 2021).
        normalise: Scale each feature vector to length one first (Mueller and Hein 2025).
        shrinkage: How far each correlation is moved toward zero. The default depends on the rows
            and features (Chen et al. 2010), and is at least 0.1 for a network's features.
        perturbation: First move each input this far toward its nearest class.
    """

    saved_options = ("layers", "relative", "normalise", "shrinkage", "perturbation")

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: Layers = None,
        relative: bool | None = None,
        normalise: bool | None = None,
        shrinkage: float | None = None,
        perturbation: float = 0.0,
    ) -> None:
        if shrinkage is not None and not 0 <= shrinkage <= 1:
            raise ValueError(f"shrinkage must lie between 0 and 1; got {shrinkage!r}")
        if not math.isfinite(perturbation):
            raise ValueError(f"perturbation must be a finite number; got {perturbation!r}")
        super().__init__(network, layers)
        self.relative = relative
        self.normalise = normalise
        self.shrinkage = shrinkage
        self.perturbation = perturbation

    def _for_positions(self) -> "Mahalanobis":
        shrinkage = NETWORK_SHRINKAGE if self.shrinkage is None else self.shrinkage
        return Mahalanobis(normalise=self.normalise, shrinkage=shrinkage)

    def _fit_batches(self, rows: Iterator[Batch]) -> FittedMahalanobis:
        if self.network is not None:
            check_same_model(self.network, weights=True)
        moments: list[Moments] = []
        for batch in rows:
            features = self._prepared(batch.features)
            classes = batch.classes()
            moments = moments or [Moments(part) for part in features]
            for own, part in zip(moments, features, strict=True):
                own.add(part, classes)
        for own in moments:
            own.finish()
        distances = [self._fit_layer(own, last=own is moments[-1]) for own in moments]
        return FittedMahalanobis(batch.reader, distances)

    def _fit_layer(self, moments: Moments, *, last: bool) -> LayerDistance:
        least = 0.0 if self.network is None else NETWORK_SHRINKAGE
        shrinkage = Shrinkage.of(moments, self.shrinkage, least)
        classes = shrinkage.classes(moments)
        if self.relative:
            if moments.n_classes < 2:
                raise ValueError(
                    "relative=True compares classes, so it needs labels of two or more"
                )
            background = shrinkage.background(moments)
            return LayerDistance(classes, background, plain_weight=0.0, relative_weight=1.0)
        automatic = self.relative is None and self.normalise is None
        classifier = self.network is not None and moments.n_classes > 1
        if automatic and classifier and last and len(moments.origin) >= MIN_EMBEDDING_WIDTH:
            background = shrinkage.background(moments)
            lengths = Lengths.of(moments)
            # The relative distance is about this at a class's mean. Far from the data it can fall
            # without limit, which would make the strangest inputs look the most usual.
            floor = -float(min(moments.n_classes - 1, len(moments.origin)))
            return LayerDistance(
                classes, background, lengths, _PLAIN_WEIGHT, _RELATIVE_WEIGHT, floor
            )
        return LayerDistance(classes)

    def _prepared(self, features: list[Tensor]) -> list[Tensor]:
        return [functional.normalize(part) for part in features] if self.normalise else features

    def _score(self, x: Inputs) -> Tensor:
        return self._distance(self._perturbed(x) if self.perturbation else x)

    def _perturbed(self, x: Inputs) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise ValueError("perturbation needs inputs that are one tensor of real numbers")
        x = x if self.network is None else x.to(batches.anchor_of(self.network))
        with torch.inference_mode(False), torch.enable_grad():
            free = x.detach().clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self._distance(free).sum(), free)
        return x - self.perturbation * gradient.sign()

    def _distance(self, x: Inputs) -> Tensor:
        fitted = self._learned()
        features = self._prepared(fitted.reader.read(self.network, x)[0])
        if len(features) == 1:
            return fitted.distances[0](features[0])
        pairs = zip(fitted.distances, features, strict=True)
        return torch.stack([distance(part) / part.shape[1] for distance, part in pairs]).amax(0)
