"""How unlike the training rows a row is, by distance. Members can agree far from the data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dubio._base.chunks import chunk_slices, needed_for_any, rows_where
from dubio._base.neighbours import fewest_apart, nearest, nearest_apart
from dubio.storage import storable

# More rows, and held-out rows, give finer ranks and a slower fit.
_MAX_ROWS, _MAX_HELD_OUT, _MAX_CELLS = 20_000, 4000, 4_000_000
# Added to each direction's variance, so that whitening does not blow up a nearly constant one.
_RIDGE = 0.1
_FOLDS, _STEP_ROWS = 5, 2000
# A cluster starts with about this many rows. Each round drops those that have fewer than the next
# size, so no cluster ends with under ten.
_CLUSTER_ROWS, _MIN_SIZES = 20, (4, 8, 10)
_AXES, _CANDIDATES = 4, 3  # More of either follow the rows more closely, and cost time.
# Of the typical variance. An axis along which a cluster spreads less counts little.
_AXIS_FLOOR = 0.5
_CELLS_PER_PASS = 1 << 20
_ROUNDING = 1e-4


@storable("clusters")
@dataclass(frozen=True, eq=False)
class Clusters:
    """The `means` of clusters, and the `axes` (`[clusters, d, axes]`) along which each spreads.

    An axis's squared length is the share of a move along it that does not count as distance.
    """

    means: Tensor
    axes: Tensor
    n_candidates: int = _CANDIDATES

    @classmethod
    def fit(cls, points: Tensor) -> Self:
        """By a few rounds of k-means. The points must be in random order."""
        means = points[: max(len(points) // _CLUSTER_ROWS, 1)]
        for min_size in (*_MIN_SIZES, 0):
            own = nearest(points, means, 1)[1][:, 0]
            sizes = own.bincount(minlength=len(means))
            # The last round keeps the centres that held ten rows, so each can only gain rows.
            if min_size != _MIN_SIZES[-1]:
                means = torch.zeros_like(means).index_add_(0, own, points) / sizes[:, None].clamp(1)
            if min_size:
                means = means[(sizes >= min_size) | (torch.arange(len(sizes)) == sizes.argmax())]
        return cls(means, _axes(points - means[own], own, sizes))

    def squared_distance(self, queries: Tensor) -> Tensor:
        k = min(self.n_candidates, len(self.means))
        squares, found = nearest(queries, self.means, k)
        size = max(_CELLS_PER_PASS // max(k * self.axes[0].numel(), 1), 1)
        allowed = []
        for rows in chunk_slices(queries, size):
            offsets = queries[rows, None] - self.means[found[rows]]
            along = offsets[:, :, None] @ self.axes[found[rows]].to(offsets)
            allowed.append(along.square().sum((2, 3)))
        return (squares - torch.cat(allowed)).amin(1).clamp(min=0)

    def squared_bound(self, queries: Tensor) -> Tensor:
        """To the nearest mean, which is no less than `squared_distance`, and far quicker."""
        means = self.means.to(queries)
        lengths, size = means.square().sum(1), _CELLS_PER_PASS // (4 * len(means))
        least = [
            torch.addmm(lengths, queries[rows], means.T, alpha=-2).amin(1)
            for rows in chunk_slices(queries, size)
        ]
        return torch.cat(least) + queries.square().sum(1) * (1 + _ROUNDING)


def _axes(deviations: Tensor, own: Tensor, sizes: Tensor) -> Tensor:
    """Each cluster's leading principal components, by a few steps of subspace iteration."""
    # With few rows, more axes would together spell the rows out.
    n_axes = min(_AXES, deviations.shape[1], max(int(sizes.min()) // 2 - 1, 0))
    axes = torch.randn(len(sizes), deviations.shape[1], n_axes)
    for _ in range(4):
        axes = torch.linalg.qr(axes).Q
        along = deviations[:, None] @ axes[own]
        found, axes = axes, torch.zeros_like(axes).index_add_(0, own, deviations[..., None] * along)
    variances = (
        torch.zeros_like(axes[:, :1]).index_add_(0, own, along.square()) / sizes[:, None, None]
    )
    floor = _AXIS_FLOOR * deviations.square().mean().clamp(min=1e-12)
    return found * (variances / (variances + floor)).sqrt()


@storable("novelty")
@dataclass(frozen=True, eq=False)
class Novelty:
    """The distance to the nearest cluster of training rows, whitened by steps between neighbours.

    A move in a direction along which neighbours seldom differ then counts for more.
    """

    centre: Tensor
    whitening: Tensor
    clusters: Clusters
    held_out_distances: Tensor
    unseen_margin: float = 1.0

    @classmethod
    def fit(cls, x: Tensor, parts: Tensor) -> Self:
        """A held-out row is compared with clusters that have no row of its own part."""
        max_rows = min(_MAX_ROWS, max(_MAX_CELLS // x.shape[1], _STEP_ROWS))
        chosen = torch.randperm(len(x))[:max_rows]
        x = x[chosen].double().nan_to_num()
        folds = parts[chosen].unique(return_inverse=True)[1] % _FOLDS
        centre = x.mean(0)
        x = x - centre
        whitening = _whitening(x, folds)
        points = (x @ whitening).float()
        squares: list[Tensor] = []
        for fold in folds.unique():
            if sum(map(len, squares)) < _MAX_HELD_OUT / 2:
                others = Clusters.fit(points[folds != fold])
                squares.append(others.squared_distance(points[folds == fold].double()))
        return cls(centre, whitening, Clusters.fit(points), torch.cat(squares).sqrt().sort().values)

    def distance(self, x: Tensor, n_unseen: Tensor | int = 0) -> Tensor:
        """Each value of a kind never seen puts a row past any held-out one, by `unseen_margin`."""
        squares = self.clusters.squared_distance((x.nan_to_num() - self.centre) @ self.whitening)
        past_all = self.held_out_distances[-1].square() + self.unseen_margin
        return (squares + n_unseen * past_all).sqrt()

    def distance_past(self, x: Tensor, usual: float) -> Tensor:
        """The `distance`, but at least `usual`. Most rows then need no exact search."""
        rough = (x.nan_to_num() - self.centre).float() @ self._single_whitening
        found = torch.full_like(x[:, 0], usual)
        if needed_for_any(may_be_past := ~(self.clusters.squared_bound(rough) < usual**2)):
            rows = rows_where(may_be_past)
            found[rows] = self.distance(x[rows]).clamp(min=usual)
        return found

    @cached_property
    def _single_whitening(self) -> Tensor:
        return self.whitening.float()

    def rank(self, distance: Tensor) -> Tensor:
        """The share of held-out rows at a smaller distance."""
        # The allowance covers the rounding of the stored means, which must not break a tie.
        n_nearer = torch.searchsorted(self.held_out_distances, distance - 1e-5)
        return n_nearer.double() / len(self.held_out_distances)


def _whitening(x: Tensor, folds: Tensor) -> Tensor:
    some = slice(_STEP_ROWS)
    found = nearest_apart(x[some], folds[some], x, folds, min(5, fewest_apart(folds)))[1]
    steps = (x[found] - x[some, None]).flatten(0, 1)
    variances, axes = torch.linalg.eigh(steps.T @ steps / len(steps))
    typical = variances.mean() if steps.any() else 1
    return axes * (variances / typical + _RIDGE).rsqrt()
