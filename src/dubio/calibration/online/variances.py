"""How much of a history of errors each component explains, by maximum likelihood.

The likelihood is that of a few small samples of rows, from windows of every length, so its cost
does not grow with the history. The steps are those of Zhou et al. (2019) for variance components.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dubio.calibration.online.components import Component, Components
from dubio.calibration.online.drift import OUTLIER
from dubio.calibration.online.errors import Errors, Loading

_SAMPLE_ROWS, _MAX_SAMPLES, _ROWS_PER_SERIES = 80, 24, 8
_STEPS, _PRUNING_STEPS = 40, (10, 20, 30)
_MIN_NOISE = 0.02  # Of the model's own variance.
_MIN_DEGREES = 0.1  # Of freedom in a sample. A component that takes fewer is dropped.
_PRIOR_DEGREES = 0.1
_FREE_SHARED, _FREE_SERIES = 3000.0, 10.0  # Times the residuals' variance.
_MAX_SHARED_BEND, _MAX_SERIES_BEND = 0.5, 5.0  # Likewise.
_STEP_POWER = 0.8  # A half is sure to improve the likelihood, and is slow.


def fit_variances(
    errors: Errors, shared: Sequence[Component], of_series: Sequence[Component]
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The factor on each output's noise, and both kinds' variances `[outputs, components]`."""
    components = Components.of([*shared, *of_series])
    is_shared = torch.arange(len(components)) < len(shared)
    samples = _samples(errors, has_series=bool(of_series))
    n_outputs = len(errors.outcomes)
    if errors.classifies:  # One class's labels say too little, so all have the same variances.
        outputs = torch.multinomial(errors.outcomes.sum(1), len(samples), replacement=True)
        found = _fitted(errors, samples, outputs, components, is_shared).expand(n_outputs, -1)
    else:
        each = torch.arange(n_outputs)[:, None].expand(-1, len(samples))
        found = torch.stack([_fitted(errors, samples, own, components, is_shared) for own in each])
    return found[:, 0], (found[:, 1:][:, is_shared], found[:, 1:][:, ~is_shared])


def between_series(errors: Errors, loading: Loading) -> Tensor:
    """The variance of the series' lasting levels, from what two rows of one series share."""
    residuals, noise = errors.around(torch.zeros_like(errors.outcomes))
    series = errors.answers.series.unique(return_inverse=True)[1]
    loadings = errors.answers.loadings[..., loading]

    def over_pairs(values: Tensor) -> Tensor:
        sums = values.new_zeros(len(values), int(series.max()) + 1).index_add_(1, series, values)
        return sums.square().sum(1) - values.square().sum(1)

    shared = over_pairs(residuals * loadings / noise) / over_pairs(loadings.square() / noise).clamp(
        min=1e-30
    )
    return shared.clamp(min=0)


def _samples(errors: Errors, has_series: bool) -> Tensor:
    """`[samples, rows]`. Every other one keeps to a few series, so that each has several rows."""
    n_rows, series = len(errors), errors.answers.series.unique(return_inverse=True)[1]
    size = min(_SAMPLE_ROWS, n_rows)
    count = min(math.ceil(3 * (n_rows / size - 1)) + 1, _MAX_SAMPLES)
    samples = []
    for number, share in enumerate(torch.linspace(1.3, 0, count).clamp(max=1).tolist()):
        rows = torch.arange(n_rows)
        if has_series and number % 2:
            order = torch.randperm(int(series.max()) + 1)
            sizes = series.bincount()[order].cumsum(0)
            n_series = max(int((sizes < size).sum()) + 1, size // _ROWS_PER_SERIES // 2)
            rows = rows[torch.isin(series, order[:n_series])]
        length = round(size * (len(rows) / size) ** share)
        first = int(torch.randint(len(rows) - length + 1, ()))
        samples.append(rows[first + torch.randperm(length)[:size]])
    return torch.stack(samples)


def _fitted(
    errors: Errors, samples: Tensor, outputs: Tensor, components: Components, is_shared: Tensor
) -> Tensor:
    """The noise's factor, and then each component's variance."""
    answers, chosen = errors.answers, (outputs[:, None], samples)
    residuals, noise = (own[chosen] for own in errors.around(torch.zeros_like(answers.means)))
    times, series, loadings = (
        answers.times[samples],
        answers.series[samples],
        answers.loadings[chosen],
    )
    same_series = series[:, :, None] == series[:, None]
    own = loadings[..., components.loadings]
    kernels = components.correlation(times[:, :, None] - times[:, None])
    kernels *= own[:, :, None] * own[:, None]
    kernels[..., ~is_shared] *= same_series[..., None]
    kernels = torch.cat([noise.diag_embed()[..., None], kernels], -1).movedim(-1, 0).contiguous()

    # Each sample, and each series in it, may have any level of its own. Otherwise a level that
    # moves far would be ruled out by samples in which it is near its average.
    free = loadings[..., components.loadings[components.loadings != Loading.SIGNAL].unique()]
    free = free / free.square().mean().sqrt()
    nuisance = free @ free.mT * (_FREE_SHARED + _FREE_SERIES * same_series) * residuals.var()

    is_slow = (components.memories > (times.max() - times.min()) / 2) & components.periods.isinf()
    prior = _prior_degrees(components, is_shared, is_slow) * len(samples) ** 0.5
    # A slow component shows only in the few samples that are long enough.
    needed = _MIN_DEGREES * len(samples) * torch.where(is_slow, 0.1, 1) * (prior == 0)
    # A trend that could turn faster than this would make every far forecast useless.
    spans = components.memories / (times.max() - times.min()).clamp(min=1)
    bends = torch.where(is_shared, _MAX_SHARED_BEND, _MAX_SERIES_BEND) * spans**3
    most = bends * residuals.var() / own.square().mean((0, 1)).clamp(min=1e-12)
    most = most.where(components.smooth > 0, math.inf)
    problem = _Sampled(residuals, answers.guessed[chosen], nuisance, errors.classifies)
    return problem.likeliest(
        kernels,
        functional.pad(prior, (1, 0)),
        functional.pad(needed, (1, 0)),
        functional.pad(most, (1, 0), value=math.inf),
    )


def _prior_degrees(components: Components, is_shared: Tensor, is_slow: Tensor) -> Tensor:
    """A lasting level and a shared trend are never ruled out, but only found to be small."""
    is_smooth = components.smooth > 0
    is_level = is_slow & ~is_smooth & (components.loadings == Loading.CONSTANT)
    longest = components.memories[is_smooth].max()
    is_trend = is_smooth & is_shared & (components.memories == longest)
    return _PRIOR_DEGREES * (is_level | is_trend).double()


@dataclass(frozen=True, eq=False)
class _Sampled:
    """`[samples, rows]`, with the `guessed` variances and the `nuisance` covariance held fixed."""

    residuals: Tensor
    guessed: Tensor
    nuisance: Tensor
    classifies: bool

    def likeliest(self, kernels: Tensor, prior: Tensor, needed: Tensor, most: Tensor) -> Tensor:
        """The first kernel is the noise's. One with fewer degrees than `needed` is dropped."""
        start = self._equal_shares(kernels)
        variances, used, extra = start.clone(), torch.arange(len(kernels)), self.guessed
        for step in range(_STEPS):
            covariance = torch.tensordot(variances[used], kernels, 1) + self.nuisance
            rounding = 1e-11 * covariance.diagonal(dim1=1, dim2=2) + 1e-30
            precision = torch.linalg.inv(covariance + (extra + rounding).diag_embed())
            pull = (precision @ self.residuals[..., None])[..., 0]
            pairs = torch.stack([pull[:, :, None] * pull[:, None], precision]).flatten(1)
            found, degrees = pairs @ kernels.flatten(1).T * variances[used]
            # The prior only lifts a variance that is below its start.
            expected = degrees + (prior * (variances / start).clamp(max=1))[used]
            ratios = (found + prior[used]) / expected.clamp(min=1e-300)
            variances[used] *= ratios.clamp(0.2, 5) ** _STEP_POWER
            variances = variances.minimum(most)
            variances[0] = 1 if self.classifies else variances[0].clamp(min=_MIN_NOISE)
            if not self.classifies:
                # An outlier gets the noise that makes it ordinary, given all the other rows.
                alone = 1 / precision.diagonal(dim1=1, dim2=2)
                extra = ((pull * alone / OUTLIER).square() - alone + extra).maximum(self.guessed)
            if step in _PRUNING_STEPS:
                is_kept = degrees.clamp(min=0) >= needed[used] * step / _STEPS
                variances[used[~is_kept]] = 0
                used, kernels = used[is_kept], kernels[is_kept]
        return variances

    def _equal_shares(self, kernels: Tensor) -> Tensor:
        """Of how the residuals differ within a sample."""
        diagonals = kernels.diagonal(dim1=-2, dim2=-1).mean((1, 2))
        spreads = (diagonals - kernels.mean((1, 2, 3))).maximum(1e-6 * diagonals).clamp(min=1e-12)
        variances = self.residuals.var(1).mean().clamp(min=1e-12) / spreads / len(kernels)
        variances[0] = 1
        return variances
