"""The predictive distribution of numbers. Uncertainty is measured as variance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_tensor, check_level, match_targets
from dubio._base.chunks import chunk_slices
from dubio._base.grid import Grid
from dubio._base.randomness import new_generator
from dubio.predictive.base import CHUNK, Predictive, Values, without_lone_axis
from dubio.predictive.families import LocationScale, Normal
from dubio.predictive.mixture import Mixture
from dubio.predictive.target_map import TargetMap


@dataclass(frozen=True, eq=False, repr=False)
class RegressionPredictive(Predictive[Values]):
    """A float64 mixture over a latent value, and the map from there to the target.

    `epistemic_share` (`[N, ...]`) is the part of each opinion's own variance that is epistemic.
    `guessed_share` is the part of the whole variance that no calibration applies to.
    Results have shape `[N]` for one target and `[N, D]` for several. Maps also have positions,
    on their `map_axes`, and there an outcome of NaN does not count.
    """

    mixture: Mixture
    target_map: TargetMap = field(default_factory=TargetMap.build)
    epistemic_share: Tensor | None = None
    guessed_share: Tensor | None = None
    map_axes: tuple[int, ...] = ()

    @property
    def n_opinions(self) -> int:
        return len(self.mixture.log_weights)

    @property
    def is_map(self) -> bool:
        return bool(self.map_axes)

    @property
    def shape(self) -> torch.Size:
        """The shape of the outcomes."""
        return self.mixture.log_weights.shape[2:]

    @cached_property
    def _map(self) -> TargetMap:
        return self.target_map.to(self.mixture.log_weights.device)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The opinions' means, the aleatoric variance and the epistemic variance."""

        def of_opinions(mixture: Mixture, _: slice) -> Tensor:
            moments = mixture.pool(*self._map.moments(mixture.components))
            return torch.stack(moments).movedim(2, 0)

        means, variances = self._by_rows(of_opinions, cost=16).movedim(0, 2)
        average = self.mixture.average
        within = average(variances)
        epistemic = self._epistemic_part(within)
        return means, within - epistemic, average((means - average(means)).square()) + epistemic

    @property
    def _weights(self) -> Tensor | None:
        return self.mixture.opinion_weights

    def _epistemic_part(self, within: Tensor) -> Tensor:
        return within * (0 if self.epistemic_share is None else self.epistemic_share)

    @property
    def _members(self) -> Tensor:
        return self._moments[0]

    @property
    def mean(self) -> Values:
        """The expected outcome, `[N, ...]`."""
        mean = self.mixture.average(self._moments[0])
        return self._export(mean.clamp(self._map.lower, self._map.upper))

    @property
    def aleatoric(self) -> Values:
        """The opinions' mean noise variance, `[N, ...]`."""
        return self._export(self._moments[1])

    @property
    def epistemic(self) -> Values:
        """The variance of the opinions' means plus any ignorance that they share, `[N, ...]`."""
        return self._export(self._moments[2])

    @property
    def std(self) -> Values:
        """The root of `total`, `[N, ...]`."""
        return self.total**0.5

    @property
    def aleatoric_std(self) -> Values:
        """The noise in the target's units, `[N, ...]`."""
        return self.aleatoric**0.5

    @property
    def epistemic_std(self) -> Values:
        """The ignorance in the target's units, `[N, ...]`."""
        return self.epistemic**0.5

    def log_prob(self, y: TensorLike) -> Values:
        """Log density; log probability at a whole number or a bound. Joint over a row's targets."""
        y, counted = self.filled(y)
        low, high = self._map.preimage(y)
        possible = self._map.can_give(y) | y.isnan()
        stretch = self._map.invert(y)[1].where(low == high, 0).where(possible, -math.inf)
        low, high = low.where(possible, 0), high.where(possible, 0)

        def of_rows(mixture: Mixture, rows: slice) -> Tensor:
            parts = mixture.log_prob(low[rows], high[rows]) + stretch[rows]
            if self.is_map:
                return mixture.log_average(parts).where(counted[rows], 0).flatten(1).sum(1)
            return mixture.log_average(parts[..., None].flatten(2).sum(-1))

        return self._export(self._by_rows(of_rows))

    def cdf(self, y: TensorLike) -> Values:
        """P(Y <= y), `[N, ...]`, at one number or at one for each row."""
        return self._export(self.latent_cdf(self._map.preimage(self.outcomes(y))[1]))

    def quantile(self, q: TensorLike) -> Values:
        """The quantile at one level, `[N, ...]`, or at Q levels, `[N, ..., Q]`."""
        levels = as_tensor(q, like=self.mixture.log_weights)
        for level in levels.flatten().tolist():
            check_level(level, "q")
        probits = torch.special.ndtri(levels).flatten()
        values = self._map(self.latent_quantiles(probits)).movedim(0, -1)
        return self._export(values.reshape(*self.shape, *levels.shape))

    def credible_interval(self, level: float = 0.9) -> Values:
        """The central interval that the model believes in, `[N, ..., 2]`. It has no guarantee."""
        tail = (1 - check_level(level)) / 2
        return self.quantile([tail, 1 - tail])

    def sample(self, n: int, *, seed: int | None = None) -> Values:
        generator = new_generator(seed, self.mixture.log_weights.device)
        z = self._by_rows(lambda mixture, _: mixture.sample(n, generator).movedim(0, 1), cost=8)
        return self._export(self._map(z.movedim(1, 0)))

    def with_epistemic_variance(self, variance: Tensor) -> Self:
        """With this much more epistemic variance, `[N, ...]` on the latent scale."""
        family = self.mixture.components
        assert isinstance(family, LocationScale)
        wider = family.widened(variance)
        within = self.mixture.average(self.mixture.moments()[1])
        share = (variance + self._epistemic_part(within)) / (within + variance)
        return replace(self, mixture=self.mixture.with_components(wider), epistemic_share=share)

    def with_noise_of(self, other: Self, rows: Tensor | slice) -> Self:
        """The same distribution. These `rows` take the other's noise, and the rest is epistemic."""
        mixtures = self._mixture_at(rows), other.mixture
        within, theirs = (own.average(own.moments()[1]) for own in mixtures)
        share = torch.zeros_like(self.mixture.log_weights[0, 0]) + self._epistemic_part(
            torch.ones(())
        )
        share[rows] = (1 - (theirs - other._epistemic_part(theirs)) / within).clamp(min=0)
        return replace(self, epistemic_share=share)

    def outcomes(self, y: TensorLike) -> Tensor:
        """`y` as a tensor with one value for each row and target."""
        values = as_tensor(y, like=self.mixture.log_weights)
        return values.expand(self.shape) if values.ndim == 0 else match_targets(values, self.shape)

    def filled(self, y: TensorLike) -> tuple[Tensor, Tensor]:
        """The outcomes, with a value that can occur in each gap of a map, and which ones count."""
        outcomes = self.outcomes(y)
        counted = ~(outcomes.isnan() & self.is_map)
        return outcomes.where(counted, 1), counted

    def observed(self, y: TensorLike) -> "tuple[RegressionPredictive[Values], TensorLike]":
        if not self.is_map:
            return self, y
        outcomes, counted = self.filled(y)
        mixture = self.mixture.apply(lambda values: values[:, :, counted])
        share = None if self.epistemic_share is None else self.epistemic_share[counted]
        return replace(self, mixture=mixture, epistemic_share=share, map_axes=()), outcomes[counted]

    def merged(self) -> Self:
        """The result is a Normal, whatever the opinions were."""
        if self.n_opinions == 1:
            return self
        means, aleatoric, epistemic = self._moments
        total = aleatoric + epistemic
        mixture = Mixture.of(Normal(self.mixture.average(means)[None], total.sqrt()[None]))
        return replace(
            self,
            mixture=mixture,
            target_map=TargetMap.build(),
            epistemic_share=epistemic / total,
            is_merged=True,
        )

    def arranged(self, grid: Grid) -> Self:
        """Images keep the axis of their one target, as the network's outputs have it."""

        def placed(values: Tensor, n_leading: int = 2) -> Tensor:
            own = grid.arranged(values, n_leading)
            return without_lone_axis(own) if grid.axis == -1 else own

        share = None if self.epistemic_share is None else placed(self.epistemic_share, 0)
        n_axes = len(grid.shape) + 1
        axes = tuple(axis for axis in range(1, n_axes) if axis != grid.axis % n_axes)
        mixture = self.mixture.apply(placed)
        return replace(self, mixture=mixture, epistemic_share=share, map_axes=axes)

    def latent_cdf(self, z: Tensor) -> Tensor:
        return self._by_rows(lambda mixture, rows: mixture.cdf(z[rows]))

    def latent_cdfs(self, z: Tensor) -> Tensor:
        """`latent_cdf` at Q values for each row, `[Q, N, ...]`, in one pass over the mixture."""
        return self._at_each(lambda mixture, z: mixture.apply(lambda v: v[:, :, None]).cdf(z), z)

    def latent_quantiles(self, probits: Tensor, *, rough: bool = False) -> Tensor:
        """`[Q, N, ...]`, at the levels Phi(probits). Probits have that shape, or `[Q]`.

        `rough` ones may be off by a few millionths of the spread, and are quicker.
        """
        return self._at_each(partial(Mixture.at_probits, rough=rough), self._for_each_row(probits))

    def _at_each(self, compute: Callable[[Mixture, Tensor], Tensor], points: Tensor) -> Tensor:
        """`compute` at Q points for each row, `[Q, N, ...]`."""

        def of_rows(mixture: Mixture, rows: slice) -> Tensor:
            return compute(mixture, points[:, rows]).movedim(0, 1)

        return self._by_rows(of_rows, cost=len(points)).movedim(1, 0)

    def _for_each_row(self, probits: Tensor) -> Tensor:
        spread = probits.reshape(-1, *[1] * len(self.shape)) if probits.ndim == 1 else probits
        return spread.expand(-1, *self.shape)

    def _columns(self) -> dict[str, Floats]:
        arrays = self.as_arrays()
        names = ("mean", "std", "aleatoric_std", "epistemic_std")
        return {name: getattr(arrays, name) for name in names}

    def _by_rows(self, compute: Callable[[Mixture, slice], Tensor], cost: int = 1) -> Tensor:
        opinions, components, _, *event = self.mixture.log_weights.shape
        size = CHUNK // max(opinions * components * math.prod(event) * cost, 1)
        chunks = chunk_slices(self.mixture.log_weights, size, axis=2)
        if len(chunks) == 1:
            return compute(self.mixture, slice(None))
        return torch.cat([compute(self._mixture_at(rows), rows) for rows in chunks])

    def _mixture_at(self, rows: slice | Tensor) -> Mixture:
        return self.mixture.apply(lambda values: values[:, :, rows])

    def as_arrays(self) -> "RegressionPredictive[Floats]":
        return self._answering_in(None)

    def as_tensors(self) -> "RegressionPredictive[Tensor]":
        return self._answering_in(torch.float64)

    def __len__(self) -> int:
        return self.shape[0]

    def _take(self, rows: slice | Tensor) -> Self:
        marks = self._marks_at(rows, "epistemic_share", "guessed_share")
        return replace(self, mixture=self._mixture_at(rows), **marks)

    def __repr__(self) -> str:
        opinions = self.n_opinions
        typical = self._typical("mean", "aleatoric_std", "epistemic_std")
        return f"RegressionPredictive(shape={list(self.shape)}, opinions={opinions}{typical})"
