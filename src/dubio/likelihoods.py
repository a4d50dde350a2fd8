"""Likelihoods: how a network's raw output `[S, N, P]` is read as a distribution of the target."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio.checks import check_choice, match_targets
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive, families
from dubio.predictive.base import widened
from dubio.predictive.classification import check_positions
from dubio.predictive.mixture import Mixture
from dubio.predictive.target_map import TargetMap

__all__ = [
    "Bernoulli",
    "Categorical",
    "Likelihood",
    "Normal",
    "NormalMixture",
    "Poisson",
    "RegressionLikelihood",
    "StudentT",
]

Scale = Literal["predicted", "learned"] | float

_MIN_STD = 1e-5
_NARROWEST_SHARE = 0.05


class Likelihood(nn.Module, ABC):
    """Subclass `RegressionLikelihood` for a new distribution of numbers."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    @abstractmethod
    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """Each opinion's log-likelihood of each row, `[S, N]`."""

    @abstractmethod
    def predictive(self, output: Tensor) -> Predictive: ...

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """What training minimises, `[S, N]`."""
        return -self.log_prob(output, y)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        """Refuse outcomes that cannot occur. `fit` calls this outside the training step."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class RegressionLikelihood(Likelihood):
    """A distribution of numbers, defined by `mixture`.

    With `beta` > 0, training weights each row's gradient by its predicted variance to that power
    (beta-NLL, Seitzer et al. 2022). Plain NLL lets a network excuse a poor mean as noise and then
    stop learning there. The loss keeps the value of the true NLL.
    """

    beta = 0.0

    @abstractmethod
    def mixture(self, output: Tensor) -> Mixture: ...

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return _per_row(self._log_prob(self.mixture(output), y))

    def _log_prob(self, mixture: Mixture, y: Tensor) -> Tensor:
        like = mixture.log_weights
        return mixture.log_prob(match_targets(y.to(like.dtype), like.shape[2:]))

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        mixture = self.mixture(output)
        nll = -self._log_prob(mixture, y)
        if self.beta:
            with torch.no_grad():
                weight = mixture.moments()[1] ** self.beta
                weight /= weight.mean(1, keepdim=True)
            nll = torch.lerp(nll.detach(), nll, weight)
        return _per_row(nll)

    def predictive(self, output: Tensor) -> RegressionPredictive:
        return RegressionPredictive(self.mixture(widened(output)), dtype=output.dtype)

    def _split(self, output: Tensor, per_target: int) -> Tensor:
        """`[S, N, per_target * D]` as `[S, per_target, N, D]`, without the last axis if D = 1."""
        if output.shape[-1] % per_target:
            raise ValueError(
                f"{self!r} reads {per_target} outputs for each target, "
                f"but the network gives {output.shape[-1]}"
            )
        return output.unflatten(-1, (per_target, -1)).movedim(-2, 1).squeeze(-1).contiguous()


class _MeanAndScale(RegressionLikelihood):
    def __init__(self, scale: Scale, *, beta: float, n_targets: int, **options: Any) -> None:
        super().__init__(scale=scale, beta=beta, n_targets=n_targets, **options)
        if isinstance(scale, str):
            check_choice("scale, unless it is a number,", scale, ("predicted", "learned"))
        elif not 0 < scale < math.inf:
            raise ValueError(f"a fixed scale must be positive and finite; got {scale!r}")
        self.scale = scale
        self.beta = beta if scale == "predicted" else 0.0
        if scale == "learned":
            self.log_std = nn.Parameter(torch.zeros(n_targets))

    def _mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if self.scale == "predicted":
            mean, raw = self._split(output, 2).unbind(1)
            return mean, _positive(raw)
        mean = self._split(output, 1)[:, 0]
        if not isinstance(self.scale, str):
            return mean, torch.full_like(mean, self.scale)
        if len(self.log_std) != output.shape[-1]:
            raise ValueError(
                f"the network gives {output.shape[-1]} outputs, but {self!r} learns "
                f"{len(self.log_std)} scale(s); pass n_targets={output.shape[-1]}"
            )
        return mean, (self.log_std.to(mean).exp() + _MIN_STD).expand_as(mean)


class Normal(_MeanAndScale):
    """Gaussian noise, whose standard deviation `scale` is one of:

    - `"predicted"`: the network gives D means, then D raw scales (Kendall and Gal 2017);
    - `"learned"`: one parameter for each of `n_targets`, the same for all rows;
    - a number.
    """

    def __init__(self, scale: Scale, *, beta: float = 0.5, n_targets: int = 1) -> None:
        super().__init__(scale, beta=beta, n_targets=n_targets)

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.Normal(*self._mean_and_std(output)))


class StudentT(_MeanAndScale):
    """Heavy-tailed noise. As for `Normal`, `scale` is the standard deviation."""

    def __init__(
        self, scale: Scale, *, df: float = 4.0, beta: float = 0.5, n_targets: int = 1
    ) -> None:
        if not 2 < df < math.inf:
            raise ValueError(f"df must exceed 2, or the variance is infinite; got {df!r}")
        super().__init__(scale, beta=beta, n_targets=n_targets, df=df)
        self.df = df

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.StudentT(*self._mean_and_std(output), self.df))


class NormalMixture(RegressionLikelihood):
    """Skewed, heavy-tailed or many-peaked noise, as a mixture of K Normals.

    The network gives 3K outputs a target: all the logits, then the means, then the raw scales.
    """

    def __init__(self, components: int = 3, *, beta: float = 0.5) -> None:
        super().__init__(components=components, beta=beta)
        self.components, self.beta = components, beta

    def mixture(self, output: Tensor) -> Mixture:
        logits, mean, raw = self._split(output, 3 * self.components).chunk(3, dim=1)
        log_weights, std = logits.log_softmax(1), _positive(raw)
        # Without a floor, one component can win any likelihood by collapsing on a repeated value.
        floor = _NARROWEST_SHARE * (log_weights.exp() * std).sum(1, keepdim=True)
        return Mixture(families.Normal(mean, std + floor), log_weights)


class Poisson(RegressionLikelihood):
    """Counts. The network gives the log of the rate."""

    def mixture(self, output: Tensor) -> Mixture:
        return Mixture.of(families.Poisson(self._split(output, 1)[:, 0].exp()))

    def predictive(self, output: Tensor) -> RegressionPredictive:
        counts = TargetMap.build(lower=0, whole=True)
        return RegressionPredictive(self.mixture(widened(output)), counts, dtype=output.dtype)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        if (bad := (y < 0) | (y != y.long())).any():
            raise ValueError(f"Poisson() needs counts 0, 1, 2, ...; y holds {y[bad][0].item()}")


class Categorical(Likelihood):
    """One of K classes, given as positions 0..K-1. The network gives K logits, or one for two."""

    def logits(self, output: Tensor) -> Tensor:
        # A softmax over one logit would be certain of everything.
        return functional.pad(output, (1, 0)) if output.shape[-1] == 1 else output

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        log_probs = self.logits(output).log_softmax(-1)
        positions = match_targets(y, log_probs.shape[1:-1]).long().expand(log_probs.shape[:-1])
        return _per_row(log_probs.gather(-1, positions[..., None]))

    def predictive(self, output: Tensor) -> ClassPredictive:
        return ClassPredictive(self.logits(output), dtype=output.dtype)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        check_positions(y, max(n_outputs, 2))


class Bernoulli(Categorical):
    """An outcome of 0 or 1. The network gives the logit of 1."""

    def logits(self, output: Tensor) -> Tensor:
        if output.shape[-1] != 1:
            raise ValueError(
                f"Bernoulli() reads one logit, but the network gives {output.shape[-1]}; "
                "use Categorical() for one logit a class"
            )
        return super().logits(output)


def _positive(raw: Tensor) -> Tensor:
    """Exponential for small values and linear for large, so that it cannot overflow."""
    return functional.softplus(raw) + _MIN_STD


def _per_row(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.flatten(2).sum(-1)
