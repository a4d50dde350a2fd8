"""The predictive distribution of any `torch.distributions` object over numbers."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, TransformedDistribution, constraints

from dubio._base.arrays import TensorLike
from dubio._base.chunks import needed_for_any
from dubio._base.randomness import private_randomness
from dubio.predictive import families
from dubio.predictive.base import Values, without_lone_axis
from dubio.predictive.mixture import Mixture, bisect
from dubio.predictive.regression import RegressionPredictive
from dubio.predictive.target_map import TargetMap

GAUSSIANS = (
    distributions.Normal,
    distributions.MultivariateNormal,
    distributions.LowRankMultivariateNormal,
)
# Bisecting asinh(quantile) between -80 and 80 covers any magnitude, and needs no finite moments.
_MAX_ASINH = 80
_HALVINGS = 64  # Each costs a pass of the CDF. These reach float64's precision.


def unwrapped(distribution: Distribution) -> Distribution:
    while isinstance(distribution, distributions.Independent):
        distribution = distribution.base_dist
    return distribution


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForeignPredictive(RegressionPredictive[Values]):
    """`make` builds the distribution from rows of `output` (`[S, N, ...]`).

    Densities and draws are the distribution's own. If `mixture` is not `exact`, it holds only the
    moments, and quantiles come from the distribution's CDF or else from seeded draws.
    """

    output: Tensor
    make: Callable[[Tensor], Distribution]
    exact: bool
    n_draws: int

    @classmethod
    def of(cls, output: Tensor, make: Callable[[Tensor], Distribution], n_draws: int) -> Self:
        made = make(output.flatten(0, 1))
        shape = made.batch_shape + made.event_shape

        def shaped(values: Tensor) -> Tensor:
            return values.expand(shape).unflatten(0, output.shape[:2]).double()

        family = _family(unwrapped(made), shaped)
        exact = family is not None
        if family is None:
            try:
                mean, variance = shaped(made.mean), shaped(made.variance)
            except NotImplementedError:
                variance, mean = torch.var_mean(_draws_by_row(output, make, n_draws), 0)
            family = families.Normal(mean, variance.sqrt())
        mixture = Mixture.of(family.apply(without_lone_axis) if family.mean.ndim > 2 else family)
        counts = {"whole": True, "lower": 0} if support_of(made).is_discrete else {}
        return cls(
            mixture,
            TargetMap.build(**counts),
            dtype=output.dtype,
            output=output,
            make=make,
            exact=exact,
            n_draws=n_draws,
        )

    @cached_property
    def _made(self) -> Distribution:
        return self.make(self.output.flatten(0, 1))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        means, variances = self.mixture.moments()
        return means, variances.mean(0), means.var(0, correction=0)

    def _for_each_opinion(self, y: Tensor) -> Tensor:
        shape = self._made.batch_shape + self._made.event_shape
        return y.to(self.output.dtype).expand(len(self.output), *y.shape).reshape(shape)

    def log_prob(self, y: TensorLike) -> Values:
        y, possible = _within_support(self._made, self._for_each_opinion(self.outcomes(y)))
        parts = self._made.log_prob(y).where(possible, -math.inf).double()
        joint = parts.unflatten(0, self.output.shape[:2])[..., None].flatten(2).sum(-1)
        return self._export(joint.logsumexp(0) - math.log(len(joint)))

    def sample(self, n: int, *, seed: int | None = None) -> Values:
        seed = torch.Generator().seed() if seed is None else seed
        with private_randomness(seed, self.output.device):
            chosen = torch.randint(len(self.output), (n, len(self)), device=self.output.device)
            rows = self.output[chosen, torch.arange(len(self), device=chosen.device)]
            return self._export(self.make(rows.flatten(0, 1)).sample().reshape(n, *self.shape))

    def latent_cdf(self, z: Tensor) -> Tensor:
        if self.exact:
            return super().latent_cdf(z)
        if not self._has_cdf:
            draws = self._sorted_draws
            last = draws.shape[-1] - 1
            above = torch.searchsorted(draws, z[..., None].contiguous()).clamp(1, last)
            low, high = draws.gather(-1, above - 1)[..., 0], draws.gather(-1, above)[..., 0]
            between = ((z - low) / (high - low).clamp(min=1e-300)).clamp(0, 1)
            return (above[..., 0] - 1 + between) / last
        below = _cdf(unwrapped(self._made), self._for_each_opinion(z))
        return below.reshape(len(self.output), *self.shape).double().mean(0)

    def latent_cdfs(self, z: Tensor) -> Tensor:
        return torch.stack([self.latent_cdf(values) for values in z])

    def latent_quantiles(self, probits: Tensor, *, rough: bool = False) -> Tensor:
        if self.exact:
            return super().latent_quantiles(probits)
        levels = families.normal_cdf(self._for_each_row(probits))
        return torch.stack([self._quantile(level) for level in levels])

    def _quantile(self, level: Tensor) -> Tensor:
        if not self._has_cdf:
            draws = self._sorted_draws
            place = level[..., None] * (draws.shape[-1] - 1)
            low, high = (draws.gather(-1, end.long()) for end in (place.floor(), place.ceil()))
            return low.lerp(high, place.frac())[..., 0]
        limit = torch.full_like(level, _MAX_ASINH)
        bracket = bisect(lambda t: self.latent_cdf(t.sinh()) < level, -limit, limit, _HALVINGS)
        return bracket[1].sinh()

    @cached_property
    def _has_cdf(self) -> bool:
        inner = unwrapped(self._made)
        with suppress(NotImplementedError):
            _cdf(inner, self._for_each_opinion(self.outcomes(1.0)))
            return not inner.event_shape
        return False

    @cached_property
    def _sorted_draws(self) -> Tensor:
        draws = _draws_by_row(self.output, self.make, self.n_draws).flatten(0, 1)
        draws = draws.reshape(len(draws), *self.shape).movedim(0, -1).sort().values.contiguous()
        if not self.target_map.whole:
            return draws
        # Each run of equal counts is spread evenly over the span that rounds to it.
        first, last = (torch.searchsorted(draws, draws, right=right) for right in (False, True))
        rank = torch.arange(draws.shape[-1], device=draws.device)
        return draws + (rank - first + 0.5) / (last - first) - 0.5

    def _take(self, rows: slice | Tensor) -> Self:
        return replace(super()._take(rows), output=self.output[:, rows])


def _family(made: Distribution, shaped: Callable[[Tensor], Tensor]) -> families.Family | None:
    """Each target's own distribution, where dubio has its closed forms."""
    if isinstance(made, GAUSSIANS):
        return families.Normal(shaped(made.mean), shaped(made.stddev))
    if isinstance(made, distributions.Poisson):
        return families.Poisson(shaped(made.mean))
    if isinstance(made, distributions.NegativeBinomial):
        return families.NegativeBinomial(shaped(made.mean), shaped(made.total_count))
    if isinstance(made, distributions.StudentT):
        df = made.df.unique()
        if len(df) == 1 and df > 2:
            return families.StudentT(shaped(made.mean), shaped(made.stddev), float(df))
    return None


def support_of(made: Distribution) -> constraints.Constraint:
    with suppress(NotImplementedError):
        if made.support is not None:
            return made.support
    return constraints.independent(constraints.real, len(made.event_shape))


def _within_support(made: Distribution, y: Tensor) -> tuple[Tensor, Tensor]:
    """`y` with draws in place of the impossible values that torch refuses, and where it is kept."""
    possible = support_of(made).check(y)
    if needed_for_any(~possible):
        kept = possible.view(possible.shape + (1,) * (y.ndim - possible.ndim))
        with private_randomness(0, y.device):
            y = y.where(kept, made.sample())
    return y, possible


def bounds_of(support: constraints.Constraint) -> tuple[float, float]:
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def _cdf(made: Distribution, z: Tensor) -> Tensor:
    """`made.cdf` on the whole line. Torch's refuses a value outside its own or a base's support."""
    if isinstance(made, TransformedDistribution) and type(made).cdf is TransformedDistribution.cdf:
        base = z
        for transform in reversed(made.transforms):
            base = transform.inv(base.clamp(*bounds_of(transform.codomain)))
        below = _cdf(made.base_dist, base)
        sign = math.prod(transform.sign for transform in made.transforms)
        if isinstance(sign, Tensor) or sign < 0:
            below = sign * (below - 0.5) + 0.5
    else:
        below = made.cdf(_within_support(made, z)[0])
    lower, upper = bounds_of(support_of(made))
    return below.where(z > lower, 0).where(z < upper, 1)


def _draws_by_row(output: Tensor, make: Callable[[Tensor], Distribution], n_draws: int) -> Tensor:
    """`[draws, S, N, ...]`. Each row starts from the same seed, so its batch does not matter."""
    count = max(n_draws // len(output), 2)
    if not output.shape[1]:
        return make(output.flatten(0, 1)).sample((count,)).unflatten(1, output.shape[:2]).double()
    rows = []
    for row in output.unbind(1):
        with private_randomness(0, output.device):
            rows.append(make(row).sample((count,))[:, :, None])
    return torch.cat(rows, 2).double()
