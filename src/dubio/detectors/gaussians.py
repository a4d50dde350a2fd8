"""Gaussians of features, and lengths of feature vectors. Neither depends on a feature's units."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from dubio._base.linalg import cholesky, eye_like, solve_lower
from dubio.detectors.reading.moments import Moments
from dubio.storage import storable

# A vector's direction says more than its length only when it is wide, as an embedding is. Narrow
# ones may be measurements, where a row near zero is nothing strange.
MIN_EMBEDDING_WIDTH = 32
# For a network's features. More ignores rare but harmless directions; less sees finer structure.
NETWORK_SHRINKAGE = 0.1

_LEAST_SHRINKAGE = 1e-6  # Keeps copied features from dividing by zero, and barely moves the rest.
_LEAST_VARIANCE = 1e-6  # As a share of a feature's whole variance, where its classes are points.
# Lengths are evened out from this share of the typical one, up to this many standard deviations
# above it. A wider range ignores more harmless variation, and more inputs that are too large.
_SHORTEST = 0.25
_LONGEST = 1.3


@storable("gaussians")
@dataclass(frozen=True, eq=False)
class Gaussians:
    """Gaussians that share a covariance. `means` are centred and whitened."""

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def distance(self, features: Tensor) -> Tensor:
        """The squared Mahalanobis distance to the nearest mean."""
        check_width(features, len(self.centre))
        whitened = (features - self.centre.to(features)) @ self.whitening.to(features)
        means = self.means.to(features)
        closest = (means.square().sum(1) - 2 * whitened @ means.T).argmin(1)
        return (whitened - means[closest]).square().sum(1)


@dataclass(frozen=True, eq=False)
class Shrinkage:
    """A covariance C becomes (1 - share) C + share diag(scales^2).

    The scales are the features' own spreads within a class. The classes' Gaussians and that of
    all rows take the same shrinkage, or the gap between their distances would be mostly its doing.
    """

    scales: Tensor
    share: float

    @classmethod
    def of(cls, moments: Moments, share: float | None = None, least: float = 0.0) -> Self:
        """With no `share`, the larger of `least` and the estimate of Chen et al. (2010)."""
        within = moments.of_classes()[1]
        overall = moments.of_all_rows()[1].diagonal()
        scales = _filled(within.diagonal().maximum(_LEAST_VARIANCE * overall)).sqrt()
        if share is None:
            correlations = within / scales.outer(scales)
            share = max(_oracle_share(correlations, moments.n_rows), least)
        return cls(scales, max(share, _LEAST_SHRINKAGE))

    def classes(self, moments: Moments) -> Gaussians:
        return self._gaussians(moments.origin, *moments.of_classes())

    def background(self, moments: Moments) -> Gaussians:
        return self._gaussians(moments.origin, *moments.of_all_rows())

    def _gaussians(self, centre: Tensor, means: Tensor, covariance: Tensor) -> Gaussians:
        identity = eye_like(covariance)
        shrunk = (covariance / self.scales.outer(self.scales)).lerp(identity, self.share)
        whitening = solve_lower(cholesky(shrunk), identity).T / self.scales[:, None]
        return Gaussians(centre, whitening, means @ whitening)


@storable("feature_lengths")
@dataclass(frozen=True, eq=False)
class Lengths:
    """A vector's length, with each feature as a share of its largest size in training.

    Strange inputs often give short vectors, which lie close to every class. Dividing by the length
    mends that (Mueller and Hein 2025), but would hide a very long vector, so the length is capped.
    """

    scales: Tensor  # In these units, the training rows' mean squared length is 1.
    shortest: float
    longest: float

    @classmethod
    def of(cls, moments: Moments) -> Self:
        sizes = _filled(moments.largest)
        mean = moments.mean() / sizes
        covariance = moments.of_all_rows()[1] / sizes.outer(sizes)
        # The mean and variance of a Gaussian vector's squared length.
        typical = float(mean.square().sum() + covariance.trace()) or 1.0
        variance = float(2 * covariance.square().sum() + 4 * mean.dot(covariance @ mean))
        longest = (1 + _LONGEST * max(variance, 0) ** 0.5 / typical) ** 0.5
        return cls(sizes * typical**0.5, _SHORTEST, longest)

    def scaled(self, features: Tensor) -> Tensor:
        return features / self.scales.to(features)

    def __call__(self, features: Tensor) -> Tensor:
        return self.scaled(features).norm(dim=1).clamp(self.shortest, self.longest)


def check_width(features: Tensor, width: int) -> None:
    if features.shape[1] != width:
        raise ValueError(f"the detector was fitted on {width} features; got {features.shape[1]}")


def _filled(sizes: Tensor) -> Tensor:
    """A feature that never varied shows no units, so it borrows the median of the others."""
    known = sizes > 0
    return sizes.where(known, sizes[known].median() if known.any() else 1.0)


def _oracle_share(covariance: Tensor, n_rows: float) -> float:
    squares = covariance.square().sum()
    trace = covariance.trace()
    share = (squares + trace**2) / ((n_rows + 1) * (squares - trace**2 / len(covariance)))
    return float(share.nan_to_num(1).abs().clamp(max=1))
