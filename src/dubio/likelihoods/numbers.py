"""Likelihoods of numbers and counts."""

import math
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.checks import check_choice
from dubio.likelihoods.base import Information, RegressionLikelihood, per_row, positive, raw_scale
from dubio.nn.roles import OutputUnits
from dubio.predictive import RegressionPredictive, families
from dubio.predictive.base import widened
from dubio.predictive.latent import Latent
from dubio.predictive.mixture import Mixture
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable

Scale = Literal["predicted", "learned"] | float


class MeanAndScale(RegressionLikelihood):
    """A location and a standard deviation `scale`, which is one of:

    - `"predicted"`: the network gives D locations, then D raw scales (Kendall and Gal 2017);
    - `"learned"`: one parameter for each of `n_targets`, the same for all rows;
    - a number.
    """

    # Whether the location is the target's own mean.
    location_is_mean: ClassVar[bool] = True
    # About the location and about the log of the scale, at a scale of one.
    _standard_information = (1.0, 2.0)

    def __init__(
        self, scale: Scale, *, beta: float = 0.5, n_targets: int = 1, axis: int | None = None
    ) -> None:
        super().__init__(scale=scale, beta=beta, n_targets=n_targets, axis=axis)
        if isinstance(scale, str):
            check_choice("scale, unless it is a number,", scale, ("predicted", "learned"))
        elif not 0 < scale < math.inf:
            raise ValueError(f"a fixed scale must be positive and finite; got {scale!r}")
        self.scale = scale
        self.has_fixed_noise = not isinstance(scale, str)
        self.beta = beta if scale == "predicted" else 0.0
        if scale == "learned":
            self.log_std = nn.Parameter(torch.zeros(n_targets))

    def information(self, output: Tensor) -> Information:
        location, scale = self._standard_information
        std = self._mean_and_std(output[None])[1][0].reshape(len(output), -1)
        if self.scale != "predicted":
            return Information(location / std.square())
        slope = output.chunk(2, 1)[1].sigmoid()
        return Information(torch.cat([location / std.square(), scale * (slope / std).square()], 1))

    def mean_targets(self, y: Tensor) -> Tensor | None:
        return y.reshape(len(y), -1) if self.location_is_mean else None

    def adopt_units(self, y: Tensor, n_outputs: int) -> OutputUnits:
        predicted = self.scale == "predicted"
        n_targets = n_outputs // 2 if predicted else n_outputs
        mean, std = self._standard_units(y if self.location_is_mean else y.log(), n_targets)
        if self.scale == "learned":
            self.start_noise(std[: len(self.log_std)])
        level = functional.pad(mean, (0, n_outputs - n_targets))
        return OutputUnits(level, std.repeat(2)[:n_outputs], torch.arange(n_outputs) >= n_targets)

    def start_noise(self, std: Tensor) -> Tensor | None:
        if self.scale == "learned":
            self.log_std.detach().copy_(std.log())
        return raw_scale(std, self.min_std) if self.scale == "predicted" else None

    def _mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if self.scale == "predicted":
            mean, raw = self._split(output, 2).unbind(1)
            return mean, positive(raw, self.min_std)
        mean = self._split(output, 1)[:, 0]
        if not isinstance(self.scale, str):
            return mean, torch.full_like(mean, self.scale)
        is_shared_by_channels = output.ndim > 3 and len(self.log_std) == 1
        if len(self.log_std) != output.shape[-1] and not is_shared_by_channels:
            raise ValueError(
                f"the network gives {output.shape[-1]} outputs, but {self!r} learns "
                f"{len(self.log_std)} scale(s); pass n_targets={output.shape[-1]}"
            )
        return mean, (self.log_std.to(mean).exp() + self.min_std).expand_as(mean)


@storable("likelihood.normal")
class Normal(MeanAndScale):
    """Gaussian noise. `scale` is "predicted" (two outputs a target), "learned" or a number."""

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.Normal(*self._mean_and_std(output)))

    def expected_log_prob(self, latent: Latent, y: Tensor) -> Tensor:
        if self.scale == "predicted":
            return super().expected_log_prob(latent, y)
        epistemic, std = self._mean_and_std(latent.variance)
        return self.log_prob(latent.mean, y) - per_row(epistemic / (2 * std.square()))

    def latent_predictive(self, latent: Latent) -> RegressionPredictive:
        """The mean's variance is added in closed form. The noise is taken at its likeliest."""
        mean, std = self._mean_and_std(widened(latent.mean))
        epistemic = self._mean_and_std(widened(latent.variance))[0]
        variance = std.square() + epistemic
        mixture = Mixture.of(families.Normal(mean, variance.sqrt()))
        share = epistemic.mean(0) / variance.mean(0)
        return RegressionPredictive(mixture, epistemic_share=share, dtype=latent.mean.dtype)


@storable("likelihood.student_t")
class StudentT(MeanAndScale):
    """Heavy-tailed noise. As for `Normal`, `scale` is the standard deviation."""

    def __init__(
        self,
        scale: Scale,
        *,
        df: float = 4.0,
        beta: float = 0.5,
        n_targets: int = 1,
        axis: int | None = None,
    ) -> None:
        if not 2 < df < math.inf:
            raise ValueError(f"df must exceed 2, or the variance is infinite; got {df!r}")
        super().__init__(scale, beta=beta, n_targets=n_targets, axis=axis)
        self.options["df"] = df
        self.df = df
        self._standard_information = (df * (df + 1) / ((df + 3) * (df - 2)), 2 * df / (df + 3))

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.StudentT(*self._mean_and_std(output), self.df))


@storable("likelihood.laplace")
class Laplace(MeanAndScale):
    """Double-exponential noise, which fits the median. `scale` is the standard deviation."""

    _standard_information = (2.0, 1.0)

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.Laplace(*self._mean_and_std(output)))


@storable("likelihood.lognormal")
class LogNormal(MeanAndScale):
    """Positive targets. The location and `scale` are those of the target's log."""

    location_is_mean = False

    def __init__(
        self, scale: Scale, *, beta: float = 0.0, n_targets: int = 1, axis: int | None = None
    ) -> None:
        if beta:
            raise ValueError(
                "LogNormal takes no beta: weighting by the target's variance would leave only the "
                f"largest rows; got {beta!r}"
            )
        super().__init__(scale, beta=0.0, n_targets=n_targets, axis=axis)

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.LogNormal.of(*self._mean_and_std(output)))

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        if (y <= 0).any():
            raise ValueError(f"LogNormal needs positive targets; y holds {y.min().item()}")


@storable("likelihood.normal_mixture")
class NormalMixture(RegressionLikelihood):
    """Skewed, heavy-tailed or many-peaked noise, as a mixture of K Normals (Bishop 1994).

    The network gives 3K outputs a target: all the logits, then the means, then the raw scales.
    """

    # A floor on each scale, as a share of their mean. Without one, a component can win any
    # likelihood by collapsing on a repeated value. A higher one blurs sharp peaks.
    min_component_share = 0.05
    saved_settings = (*RegressionLikelihood.saved_settings, "min_component_share")

    def __init__(self, components: int = 3, *, beta: float = 0.5, axis: int | None = None) -> None:
        super().__init__(components=components, beta=beta, axis=axis)
        self.components = components
        self.beta = beta

    def mixture(self, output: Tensor) -> Mixture:
        logits, mean, raw = self._split(output, 3 * self.components).chunk(3, dim=1)
        log_weights = logits.log_softmax(1)
        std = positive(raw, self.min_std)
        floor = self.min_component_share * (log_weights.exp() * std).sum(1, keepdim=True)
        return Mixture(families.Normal(mean, std + floor), log_weights)

    def adopt_units(self, y: Tensor, n_outputs: int) -> OutputUnits:
        units = self._standard_units(y, n_outputs // (3 * self.components))
        mean, std = (part.repeat(self.components) for part in units)
        level = functional.pad(mean, (len(mean), len(mean)))
        gain = torch.cat([torch.ones_like(std), std, std])
        return OutputUnits(level, gain, torch.arange(n_outputs) >= 2 * len(std))


class _Counts(RegressionLikelihood):
    outputs_each: ClassVar[int] = 1

    def adopt_units(self, y: Tensor, n_outputs: int) -> OutputUnits:
        """Counts have no units, but their log mean starts at the data's."""
        n_targets = n_outputs // self.outputs_each
        rates = (widened(y).reshape(-1, n_targets).sum(0) + 0.5) / (y.numel() / n_targets)
        level = functional.pad(rates.log(), (0, n_outputs - n_targets))
        return OutputUnits(level, torch.ones_like(level), torch.zeros_like(level).bool())

    def target_map(self) -> TargetMap:
        return TargetMap.build(lower=0, whole=True)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        bad = (y < 0) | (y != y.long())
        if bad.any():
            raise ValueError(f"{self!r} needs counts 0, 1, 2, ...; y holds {y[bad][0].item()}")


@storable("likelihood.poisson")
class Poisson(_Counts):
    """Counts. The network gives the log of the rate."""

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.Poisson(self._split(output, 1)[:, 0].exp()))

    def information(self, output: Tensor) -> Information:
        return Information(output.exp())


@storable("likelihood.negative_binomial")
class NegativeBinomial(_Counts):
    """Counts with variance mean + dispersion * mean^2.

    The network gives D log means, then D raw dispersions.
    """

    outputs_each = 2

    def mixture(self, output: Tensor) -> Mixture:
        log_mean, raw = self._split(output, 2).unbind(1)
        size = 1 / positive(raw, self.min_std)
        return Mixture.of(families.NegativeBinomial(log_mean.exp(), size))
