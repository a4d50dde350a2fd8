"""A Kalman filter's belief about levels: one that all rows share, or one for each series.

Several filters run side by side, so tensors about rows are `[filters, outputs, N, ...]`. A batch
of rows is taken in one step, as a Gaussian process would take it, so their order does not matter.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.calibration.online.components import Components
from dubio.calibration.online.errors import Answers
from dubio.storage import storable

_MAX_SURPRISE, _RUN_MEMORY, _LONG_RUN = 3.0, 0.75, 5.0
_MAX_DELAY = 200  # Steps.
_MAX_STATE = 1 << 22  # Numbers. Past it, the series that were seen longest ago are forgotten.


@dataclass(frozen=True, eq=False)
class Reading:
    """Each row's `slot`, its components' `sizes`, and the `design` from its slot's state to it.

    `explained` is the design times the part of the state's covariance that is known.
    """

    slots: Tensor
    sizes: Tensor
    design: Tensor
    explained: Tensor
    mean: Tensor

    @property
    def variances(self) -> Tensor:
        """`variance`, divided among the components on a last axis."""
        explained = (self.explained * self.design).unflatten(-1, (-1, 2)).sum(-1)
        unknown = (self.sizes.square() - explained).clamp(min=0)
        return unknown * (self.variance / unknown.sum(-1).clamp(min=1e-300))[..., None]

    @property
    def variance(self) -> Tensor:
        unknown = self.sizes.square().sum(-1) - (self.explained * self.design).sum(-1)
        return unknown.clamp(min=0)


@storable("drift.levels")
@dataclass(frozen=True, eq=False)
class Levels:
    """`stds` (`[filters, outputs, components]`) scale the components.

    Each slot holds a state at one of the `times`: its `means` (`[slots, filters, outputs, d]`), and
    the identity less its covariance, `known`. With no `keys` there is one slot. Otherwise the keys
    of the series are in order, and the first slot stands for a series that was never seen.

    `runs` sum each slot's recent errors. The last component is a plain level, which takes any jump.
    """

    components: Components
    stds: Tensor
    keys: Tensor | None
    times: Tensor
    means: Tensor
    known: Tensor
    runs: Tensor

    @classmethod
    def unknown(
        cls, components: Components, stds: Tensor, start: float, *, by_series: bool
    ) -> Self:
        size = 2 * len(components)
        means = stds.new_zeros(1, *stds.shape[:2], size)
        keys = stds.new_full([1], -torch.inf) if by_series else None
        return cls(
            components,
            stds,
            keys,
            stds.new_full([1], start),
            means,
            means.diag_embed(),
            means[..., 0] * 0,
        )

    def read(self, answers: Answers) -> Reading:
        slots = self._slots(answers.series)
        sizes = self.stds[:, :, None] * answers.loadings[..., self.components.loadings]
        ahead = self.components.transition(answers.times - self.times[slots])[..., 0, :]
        design = (sizes[..., None] * ahead).flatten(-2)
        if self.keys is None:
            explained, means = design @ self.known[0], self.means[0, :, :, None]
        else:
            explained = (design[..., None] * self.known[slots].movedim(0, 2)).sum(-2)
            means = self.means[slots].movedim(0, 2)
        return Reading(slots, sizes, design, explained, (design * means).sum(-1))

    def trend(self, reading: Reading) -> Tensor:
        """The part of the mean that smooth components have gained since their last outcome."""
        is_smooth = self.components.smooth
        means = self.means[reading.slots].movedim(0, 2).unflatten(-1, (-1, 2))
        ahead = (reading.design.unflatten(-1, (-1, 2)) * means).sum(-1)
        return ((ahead - reading.sizes * means[..., 0]) * is_smooth).sum(-1)

    def covariance(self, answers: Answers, reading: Reading) -> Tensor:
        """Between the rows' levels, `[filters, outputs, N, N]`."""
        correlation = self.components.correlation(answers.times[:, None] - answers.times)
        loadings = answers.loadings[..., self.components.loadings]
        loaded = loadings[:, :, None] * loadings[:, None] * correlation
        prior = torch.einsum("fdc,dijc->fdij", self.stds.square(), loaded)
        return self._within_series(prior - reading.explained @ reading.design.mT, reading)

    def with_slots_for(self, answers: Answers) -> Self:
        """With a slot for each of these rows' series."""
        if self.keys is None or not (is_new := self._slots(answers.series) == 0).any():
            return self
        new = answers.series[is_new].unique()
        room = max(_MAX_STATE // self.known[0].numel() - len(new), 0)
        is_in_use = torch.isin(self.keys, answers.series)
        is_in_use[0] = True
        recency = self.times.masked_fill(is_in_use, torch.inf).argsort(descending=True, stable=True)
        kept = recency[: max(room, int(is_in_use.sum()))]
        keys, order = torch.cat([self.keys[kept], new]).sort()
        sources = torch.cat([kept, torch.zeros_like(new, dtype=torch.long)])[order]
        times = self.times[sources].where(sources > 0, answers.times.min())
        return replace(
            self,
            keys=keys,
            times=times,
            means=self.means[sources],
            known=self.known[sources],
            runs=self.runs[sources],
        )

    def of_series(self, keys: Tensor) -> Self:
        """Without what it knows of any other series."""
        if self.keys is None:
            return self
        kept = torch.isin(self.keys, keys) | self.keys.isinf()
        state = {
            name: getattr(self, name)[kept] for name in ("keys", "times", "means", "known", "runs")
        }
        return replace(self, **state)

    def after_jumps(self, reading: Reading, misses: Tensor, covariance: Tensor) -> Self:
        """A slot whose errors keep to one side has jumped, so its level is made unknown again."""
        slots, own = reading.slots.unique(return_inverse=True)
        members = (own[:, None] == torch.arange(len(slots))).to(misses)
        # No lone outlier can make a run.
        limits = _MAX_SURPRISE * covariance.diagonal(dim1=-2, dim2=-1).sqrt()
        stds = (covariance @ members * members).sum(-2).sqrt()
        surprises = (misses.clamp(-limits, limits) @ members / stds).movedim(-1, 0)
        runs = _RUN_MEMORY * self.runs[slots] + surprises
        has_jumped = runs.abs() > _LONG_RUN
        levels = replace(self, runs=self.runs.index_copy(0, slots, runs * ~has_jumped))
        if not has_jumped.any():
            return levels
        jumps = (misses @ members / members.sum(0)).movedim(-1, 0)
        return levels.less_sure(slots, jumps.square() * has_jumped)

    def less_sure(self, slots: Tensor, variances: Tensor) -> Self:
        """With these added to the levels' own, `[slots, filters, outputs]`."""
        known = self.known.clone()
        known[slots, ..., -2, -2] -= variances / self.stds[..., -1].square()
        return replace(self, known=known)

    def conditioned(
        self, answers: Answers, reading: Reading, precision: Tensor, pull: Tensor
    ) -> Self:
        """`precision` inverts the errors' covariance, and `pull` is that times the errors."""
        slots, own = reading.slots.unique(return_inverse=True)
        times = self.times[slots].scatter_reduce(0, own, answers.times, "amax")
        # One mistyped date must not leave the state in the future for good.
        latest = times.scatter_reduce(0, own, answers.times, "amax", include_self=False)
        times = latest.where(times - latest > _MAX_DELAY, times)
        blocks = self.components.transition(times - self.times[slots])
        identity = torch.eye(len(self.components), dtype=blocks.dtype)
        forward = (blocks[:, :, :, None] * identity[:, None, :, None]).flatten(3).flatten(1, 2)
        # The covariance of each row with its slot's state at the new time.
        back = self.components.transition(times[own] - answers.times)[..., 0]
        cross = (reading.sizes[..., None] * back).flatten(-2)
        cross = cross - torch.einsum("nij,fdnj->fdni", forward[own], reading.explained)
        gain = self._within_series(precision, reading) @ cross
        members = (own == torch.arange(len(slots))[:, None]).to(cross)
        forward = forward[:, None, None]
        means = (forward @ self.means[slots, ..., None])[..., 0]
        means += torch.einsum("sn,fdni->sfdi", members, cross * pull[..., None])
        known = forward @ self.known[slots] @ forward.mT
        known += (members[:, None, None, :, None] * cross).mT @ gain
        return replace(
            self,
            times=self.times.index_copy(0, slots, times),
            means=self.means.index_copy(0, slots, means),
            known=self.known.index_copy(0, slots, (known + known.mT) / 2),
        )

    def _slots(self, series: Tensor) -> Tensor:
        if self.keys is None:
            return torch.zeros_like(series, dtype=torch.long)
        found = torch.searchsorted(self.keys[None], series[None].contiguous())[0].long()
        found = found.clamp(max=len(self.keys) - 1)
        return found.where(self.keys[found] == series, 0)

    def _within_series(self, pairs: Tensor, reading: Reading) -> Tensor:
        return pairs if self.keys is None else pairs * (reading.slots[:, None] == reading.slots)
