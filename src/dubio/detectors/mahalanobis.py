"""The Mahalanobis distance of a network's features from the nearest class (Lee et al. 2018)."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.checks import check_finite
from dubio._base.distributed import check_same_model, copy_from_first, rank, summed, world_size
from dubio.detectors.base import Data, Detector, Layers
from dubio.storage import storable

_LEAST_SHRINKAGE = 1e-6  # Keeps dead features from dividing by zero, and barely moves the rest.


@storable("detector.mahalanobis")
class Mahalanobis(Detector):
    """Each class is a Gaussian with a shared covariance. Rows without labels are one class.

    The score is the squared distance. Several layers' scores are each divided by their number of
    features and the largest counts, which needs no outliers to tune on. For a convolutional
    network the default adds the first block's output, where noise and attacks show most.

    Args:
        relative: Subtract the distance under one Gaussian of all rows (Ren et al. 2021).
        normalise: Scale each feature vector to length one first.
        shrinkage: The share of the mean variance blended into every direction. The default
            depends on the rows and features (Chen et al. 2010).
        perturbation: First move each input this far toward its nearest class.
    """

    looks_early = True

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: Layers = None,
        relative: bool = False,
        normalise: bool = False,
        shrinkage: float | None = None,
        perturbation: float = 0.0,
    ) -> None:
        if shrinkage is not None and not 0 <= shrinkage <= 1:
            raise ValueError(f"shrinkage must lie between 0 and 1; got {shrinkage!r}")
        options = {"relative": relative, "normalise": normalise, "shrinkage": shrinkage}
        super().__init__(network, layers=layers, perturbation=perturbation, **options)

    def _features(self, x: batches.Inputs) -> list[Tensor]:
        parts = [part.double() for part in super()._features(x)]
        return [functional.normalize(p) for p in parts] if self.options["normalise"] else parts

    def fit(self, data: Data, y: TensorLike | None = None) -> Self:
        if self.network is not None:
            check_same_model(self.network, weights=True)
        moments: list[_Moments] = []
        for features, labels in self._batches(data, y):
            moments = moments or [_Moments(part) for part in features]
            for own, part in zip(moments, features, strict=True):
                own.add(part, labels)
        if not moments:
            raise ValueError("there are no rows to fit on")
        self.state.pop("threshold", None)
        relative, shrinkage = self.options["relative"], self.options["shrinkage"]
        self.state["gaussians"] = [own.gaussians(relative, shrinkage) for own in moments]
        return self

    def _score(self, x: batches.Inputs) -> Tensor:
        if self.options["perturbation"]:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                raise ValueError("perturbation needs inputs that are one tensor of real numbers")
            x = x if self.network is None else x.to(batches.anchor_of(self.network))
            with torch.inference_mode(False), torch.enable_grad():
                free = x.detach().clone().requires_grad_()
                (gradient,) = torch.autograd.grad(self._distance(free).sum(), free)
            x = x - self.options["perturbation"] * gradient.sign()
        return self._distance(x)

    def _distance(self, x: batches.Inputs) -> Tensor:
        gaussians = self._learned("gaussians")
        scores = []
        for (own, *background), features in zip(gaussians, self._features(x), strict=True):
            score = _nearest(features, *own) - sum(_nearest(features, *g) for g in background)
            scores.append(score if len(gaussians) == 1 else score / features.shape[1])
        return torch.stack(scores).amax(0)


def _nearest(features: Tensor, centre: Tensor, whitening: Tensor, means: Tensor) -> Tensor:
    whitened = (features - centre.to(features)) @ whitening.to(features)
    means = means.to(features)
    closest = (means.square().sum(1) - 2 * whitened @ means.T).argmin(1)
    return (whitened - means[closest]).square().sum(1)


class _Moments:
    """Sums about the first batch's mean, so that a large offset does not cancel."""

    def __init__(self, first: Tensor) -> None:
        self.centre = first.mean(0)
        copy_from_first([self.centre])
        self.products = first.new_zeros(first.shape[1], first.shape[1])
        self.sums = first.new_zeros(1, first.shape[1] + 1)

    def add(self, features: Tensor, labels: Tensor) -> None:
        if labels.min() < 0:
            raise ValueError(f"labels must be class positions from 0; got {int(labels.min())}")
        centred = features - self.centre
        self.products.addmm_(centred.T, centred)
        self._make_room(int(labels.max()) + 1)
        self.sums.index_add_(0, labels, functional.pad(centred, (0, 1), value=1))

    def _make_room(self, n_classes: int) -> None:
        if n_classes > len(self.sums):
            self.sums = functional.pad(self.sums, (0, 0, 0, n_classes - len(self.sums)))

    def gaussians(self, relative: bool, shrinkage: float | None) -> list[list[Tensor]]:
        """The classes' Gaussian and, if relative, that of all rows."""
        n_classes = torch.where(torch.arange(world_size()) == rank(), len(self.sums), 0)
        self._make_room(int(summed(n_classes).max()))
        products, sums = summed(self.products), summed(self.sums)
        check_finite("the features", products)
        by_class = sums[sums[:, -1] > 0]
        groupings = [by_class, sums.sum(0, keepdim=True)] if relative else [by_class]
        return [[self.centre, *_whitened(products, totals, shrinkage)] for totals in groupings]


def _whitened(products: Tensor, totals: Tensor, shrinkage: float | None) -> tuple[Tensor, Tensor]:
    """The whitening, and the whitened means. Each group's `totals` end in its count of rows."""
    sums, counts = totals[:, :-1], totals[:, -1:]
    means = sums / counts
    n_rows = float(counts.sum())
    values, vectors = torch.linalg.eigh((products - means.T @ sums) / n_rows)
    values = values.clamp(min=0)
    share = _oracle_shrinkage(values, n_rows) if shrinkage is None else shrinkage
    shrunk = values.lerp(values.mean(), max(share, _LEAST_SHRINKAGE))
    whitening = vectors * shrunk.clamp(min=1e-24).rsqrt()
    return whitening, means @ whitening


def _oracle_shrinkage(values: Tensor, n_rows: float) -> float:
    squares, trace = values.square().sum(), values.sum()
    share = (squares + trace**2) / ((n_rows + 1) * (squares - trace**2 / len(values)))
    return float(share.nan_to_num(1).abs().clamp(max=1))
