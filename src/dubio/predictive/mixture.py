"""S opinions, each a mixture of K components."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dubio._base.chunks import overridable
from dubio.predictive.base import average, leading, log_average, pick
from dubio.predictive.families import Family, LocationScale, Normal, normal_cdf

_MAX_ITERATIONS = 200
_LAST_MISS = 1e-5  # In probits. Newton's error is about the square of its last miss.
_ROUGH_MISS = 1e-3
# Dropping finished quantiles copies the rest, which pays only if many of many are finished.
_DROP_FROM_COUNT = 64
_DROP_FROM_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class Mixture:
    """Components and their `log_weights` are `[S, K, N, ...]`, and each opinion's sum to one.

    The opinions themselves are equal, unless `opinion_weights` (`[S]`) is given.
    """

    components: Family
    log_weights: Tensor
    opinion_weights: Tensor | None = None

    @classmethod
    def of(cls, family: Family) -> Self:
        """One component for each opinion, from a family of shape `[S, N, ...]`."""
        components = family.apply(lambda values: values[:, None])
        return cls(components, torch.zeros_like(components.mean))

    def apply(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(
            self.components.apply(change), change(self.log_weights), self.opinion_weights
        )

    def average(self, values: Tensor) -> Tensor:
        """Of one value for each opinion, `[S, ...]`."""
        return average(values, self.opinion_weights)

    def log_average(self, logs: Tensor) -> Tensor:
        return log_average(logs, self.opinion_weights)

    def variance(self) -> Tensor:
        """Of the whole mixture, `[N, ...]`."""
        means, variances = self.moments()
        return self.average(variances + (means - self.average(means)).square())

    def pool(self, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """Each opinion's mean and variance, `[S, N, ...]`, from those of its components."""
        if self.log_weights.shape[1] == 1:
            return means[:, 0], variances[:, 0]
        mean = (self.weights * means).sum(1)
        gaps = means - mean[:, None]
        return mean, (self.weights * variances.addcmul(gaps, gaps)).sum(1)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self._moments

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.pool(self.components.mean, self.components.variance)

    @cached_property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    def with_components(self, components: Family) -> Self:
        """`replace`, but it keeps the `weights` if they are worked out already."""
        changed = replace(self, components=components)
        vars(changed).update({name: own for name, own in vars(self).items() if name == "weights"})
        return changed

    def log_prob(self, low: Tensor, high: Tensor | None = None) -> Tensor:
        """Each opinion's log density at `low`, or log mass where `high` exceeds it."""
        if high is None:
            parts = self.components.log_prob(low)
        elif (high > low).all():
            parts = self.components.log_mass(low, high)
        else:
            spans = high > low
            parts = self.components.log_prob(low.where(~spans, 0))
            within = self.components.apply(lambda values: values[:, :, spans])
            parts[:, :, spans] = within.log_mass(low[spans], high[spans])
        return parts[:, 0] if parts.shape[1] == 1 else (parts + self.log_weights).logsumexp(1)

    def cdf(self, z: Tensor) -> Tensor:
        return self.average((self.weights * self.components.cdf(z)).sum(1)).clamp(max=1)

    def at_probits(self, probits: Tensor, *, rough: bool = False) -> Tensor:
        """Quantiles of the whole mixture at the levels Phi(probits), both `[Q, N, ...]`."""
        if self.log_weights.shape[:2] == (1, 1):
            return self.components.at_probit(probits[:, None, None])[:, 0, 0]
        weights = self.weights
        own_weights = self.opinion_weights
        weights = (
            weights / len(weights)
            if own_weights is None
            else weights * leading(own_weights, weights)
        )
        weights = weights.flatten(0, 1)[:, None]
        family = self.components.apply(lambda values: values.flatten(0, 1)[:, None])
        if rough and isinstance(family, Normal):
            return solve_roughly(family, weights, probits)
        if family.discrete:
            own = family.at_probit(probits)
            return self._least_count(normal_cdf(probits), own.amin(0) - 1, own.amax(0))
        return bracketed(family, weights, probits)

    def _least_count(self, level: Tensor, below: Tensor, reaching: Tensor) -> Tensor:
        """The least whole number whose CDF reaches `level`."""
        for _ in range(_MAX_ITERATIONS):
            if not (reaching - below > 1).any():
                break
            middle = ((below + reaching) / 2).ceil()
            enough = torch.stack([self.cdf(counts) for counts in middle]) >= level
            below, reaching = below.where(enough, middle), middle.where(enough, reaching)
        return reaching

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """`[n, N, ...]`. The targets of one row share an opinion in each draw."""
        opinions, _, rows, *event = self.log_weights.shape
        shape = (n, 1, rows, *(1 for _ in event))
        if self.opinion_weights is None:
            chosen = torch.randint(opinions, shape, generator=generator, device=generator.device)
        else:
            chosen = pick(self.opinion_weights, n * rows, generator).view(shape)
        chosen = chosen.expand(n, *self.log_weights.shape[1:])
        drawn = self.apply(lambda values: _taken(values, chosen, 0))
        part = pick(drawn.log_weights.exp().movedim(1, -1), 1, generator).movedim(-1, 1)
        family = drawn.components.apply(lambda values: _taken(values, part, 1)[:, 0])
        return family.at_probit(torch.empty_like(family.mean).normal_(generator=generator))

    def adjusted(self, *, noise: Tensor | float = 1.0, disagreement: Tensor | float = 1.0) -> Self:
        """With the spread within each opinion, and that between opinions, multiplied."""
        family = self.components
        assert isinstance(family, LocationScale)
        own = (self.weights * family.mean).sum(1, keepdim=True)
        centre = self.average(own)
        mean = centre + (own - centre) * disagreement + (family.mean - own) * noise
        return self.with_components(replace(family, mean=mean, std=family.std * noise))


def _taken(values: Tensor, index: Tensor, axis: int) -> Tensor:
    """A family's tensor may have one more axis, for its shape."""
    return values.take_along_dim(index if values.ndim == index.ndim else index[..., None], axis)


def bracketed(
    family: Family, weights: Tensor, probits: Tensor, last_miss: float = _LAST_MISS
) -> Tensor:
    own = family.at_probit(probits)
    start = (weights * own).sum(0)
    return solve_quantiles(family, weights, probits, start, own.amin(0), own.amax(0), last_miss)


@overridable
def solve_roughly(family: Normal, weights: Tensor, probits: Tensor) -> Tensor:
    """In single precision, which suffices about the mixture's centre and in its lower tail."""
    centre = (weights * family.mean).sum(0)
    signs = torch.where(probits > 0, -1.0, 1.0).float()
    mirrored = Normal((family.mean - centre).float() * signs, family.std.float())
    return centre + signs * bracketed(
        mirrored, weights.float(), -probits.abs().float(), _ROUGH_MISS
    )


@overridable
def solve_quantiles(
    family: Family,
    weights: Tensor,
    probits: Tensor,
    z: Tensor,
    low: Tensor,
    high: Tensor,
    last_miss: float,
) -> Tensor:
    """Newton's method on the probit of the CDF, which is nearly straight, inside a bracket."""
    answer = z.contiguous().clone()
    positions = torch.arange(z.numel(), device=z.device).view(z.shape)
    last_move = high - low
    done = torch.zeros_like(z, dtype=torch.bool)
    for _ in range(_MAX_ITERATIONS):
        below, density = (part.mul_(weights).sum(0) for part in family.cdf_and_density(z))
        reached = torch.special.ndtri(below.clamp(max=1))
        miss = reached - probits
        low, high = z.where(miss < 0, low), high.where(miss < 0, z)
        move = miss * (reached.square() / -2).exp() / (density * (2 * torch.pi) ** 0.5)
        # Between distant modes Newton's steps can cycle; halving the bracket cannot.
        trusted = (z - move >= low) & (z - move <= high) & (2 * move.abs() <= last_move)
        new = torch.where(trusted, z - move, (low + high) / 2).where(~done, z)
        done = done | (trusted & (miss.abs() < last_miss)) | (new == z) | new.isnan()
        last_move = (new - z).abs()
        z = new
        answer.view(-1)[positions] = z
        if done.all():
            break
        if done.numel() > _DROP_FROM_COUNT and done.float().mean() > _DROP_FROM_SHARE:
            left = ~done

            def unfinished(values: Tensor, left: Tensor = left) -> Tensor:
                return values.expand(-1, *left.shape)[:, left]

            family = family.apply(unfinished)
            weights = unfinished(weights)
            probits, positions = probits[left], positions[left]
            low, z, high = low[left], z[left], high[left]
            last_move, done = last_move[left], done[left]
    return answer


def bisect(
    too_low: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, halvings: int
) -> tuple[Tensor, Tensor]:
    """A narrower bracket around the point at which `too_low` stops holding."""
    for _ in range(halvings):
        middle = (low + high) / 2
        short = too_low(middle)
        low, high = middle.where(short, low), high.where(short, middle)
    return low, high
