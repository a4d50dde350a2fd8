"""What every likelihood provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.checks import match_targets
from dubio._base.grid import Grid
from dubio.nn.roles import OutputUnits
from dubio.predictive import Predictive, RegressionPredictive
from dubio.predictive.base import widened, without_lone_axis
from dubio.predictive.latent import Latent, even_noise
from dubio.predictive.mixture import Mixture
from dubio.predictive.target_map import TargetMap

# The floor under every scale. It keeps a perfect fit from having an infinite density.
MIN_STD = 1e-5
_TRAINING_DRAWS = 8  # More make the gradient less noisy, and each step slower.


@dataclass(frozen=True, eq=False)
class Information:
    """Each row's Fisher information about its outputs: diag(`diagonal`) - `rank_one` squared."""

    diagonal: Tensor
    rank_one: Tensor | None = None

    def root(self) -> Tensor:
        """`[N, P, P]`, whose product with its transpose is the information."""
        roots = self.diagonal.sqrt()
        whole = torch.diag_embed(roots)
        return (
            whole if self.rank_one is None else whole - self.rank_one[:, :, None] * roots[:, None]
        )


class Likelihood(nn.Module, ABC):
    """Subclass `RegressionLikelihood` for a new distribution of numbers.

    `axis` says where each position's outputs lie, if the network gives a map. The default is 1
    for images `[N, P, H, W]` and volumes, and the last for tokens `[N, T, P]`.
    """

    min_std = MIN_STD
    has_fixed_noise = False  # Whether the user has stated it, so that no repair may change it.
    # How many draws stand in for a Gaussian belief. Each costs a pass over all of a row's outputs,
    # so rows with more than `max_narrow_outputs` get fewer.
    latent_draws = 256
    wide_latent_draws = 64
    max_narrow_outputs = 32
    saved_settings: tuple[str, ...]
    saved_settings = ("min_std", "latent_draws", "wide_latent_draws", "max_narrow_outputs")

    def __init__(self, *, axis: object = None, **options: object) -> None:
        super().__init__()
        self.options = options
        self.axis: int | None = None
        if axis is not None:
            self.declare_axis(axis)

    def declare_axis(self, axis: object) -> None:
        if not isinstance(axis, int) or axis == 0:
            raise ValueError(f"axis must be one after the rows, such as 1 or -1; got {axis!r}")
        self.axis = self.options["axis"] = axis

    def grid(self, output: Tensor) -> Grid:
        """The rows and positions of outputs `[S, N, ...]`."""
        return Grid.of(output.shape[1:], self.axis)

    def counted(self, grid: Grid, y: Tensor) -> tuple[Tensor, Tensor]:
        """The outcomes with a row for each position, and which of those rows have one."""
        rows = grid.flattened_targets(y)
        return rows, ~self.is_ignored(rows, grid)[..., None].flatten(1).any(1)

    def is_ignored(self, y: Tensor, grid: Grid) -> Tensor:
        """For each value of `y`. In a map of numbers, NaN marks a position without an outcome."""
        return y.isnan() & grid.is_map

    @abstractmethod
    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """Each opinion's log-likelihood of each row, `[S, N]`."""

    @abstractmethod
    def predictive(self, output: Tensor) -> Predictive: ...

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """What training minimises for point weights, `[S, N]`."""
        return -self.log_prob(output, y)

    def expected_log_prob(self, latent: Latent, y: Tensor) -> Tensor:
        """The mean of `log_prob` over a Gaussian belief, `[S, N]`. It is exact for a quadratic."""
        even = even_noise(_TRAINING_DRAWS, 1).to(latent.mean)
        # Each row and output turns the even points by a random amount, so that errors average out.
        turns = torch.randint(_TRAINING_DRAWS, latent.mean.shape, device=even.device)
        steps = torch.arange(_TRAINING_DRAWS, device=even.device).view(-1, 1, 1, 1)
        outputs = latent.at(even[(turns + steps) % _TRAINING_DRAWS, 0])
        return self.log_prob(outputs.flatten(0, 1), y).unflatten(0, outputs.shape[:2]).mean(0)

    def latent_predictive(self, latent: Latent) -> Predictive:
        return self.predictive(self.draws_from(latent))

    def draws_from(self, latent: Latent) -> Tensor:
        """Outputs `[S, N, P]` that stand in for a Gaussian belief about them."""
        narrow = latent.grid is None and latent.mean.shape[-1] <= self.max_narrow_outputs
        return latent.draws(self.latent_draws if narrow else self.wide_latent_draws)

    def information(self, output: Tensor) -> Information:
        """For outputs `[N, P]`. Laplace's method and the expected Fisher need it."""
        raise ValueError(f"{self!r} has no closed-form Fisher information; use another likelihood")

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        """Refuse outcomes that cannot occur. `fit` calls this outside the training step."""

    def check_support(self, output: Tensor, y: Tensor) -> None:
        """As `check_targets`, for a likelihood that needs an output to tell what can occur."""

    def mean_targets(self, y: Tensor) -> Tensor | None:
        """`y` as `[N, D]`, if the first D outputs are the targets' means."""

    def adopt_units(self, y: Tensor, n_outputs: int) -> OutputUnits | None:
        """Start from the targets' units, and say what they make of outputs of about unit size."""

    def start_noise(self, std: Tensor) -> Tensor | None:
        """Start from this noise in each target. Returns the outputs for it, if it is predicted."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def _rounding_step(values: Tensor) -> Tensor:
    """The step between values that mostly repeat, or else zero.

    No noise is smaller than that of rounding. Without this floor, a likelihood can grow without
    limit by predicting the commonest value with no noise at all.
    """
    distinct = values.unique()
    repeats = 1 < len(distinct) <= len(values) / 2
    return distinct.diff().min() if repeats else values.new_zeros(())


class RegressionLikelihood(Likelihood):
    """A distribution of numbers, defined by `mixture`, which finds the outputs on the last axis.

    With `beta` > 0, training weights each row's gradient by its predicted variance to that power
    (beta-NLL, Seitzer et al. 2022). Plain NLL lets a network excuse a poor mean as noise and then
    stop learning there. The loss keeps the value of the true NLL.
    """

    beta = 0.0

    @abstractmethod
    def mixture(self, output: Tensor) -> Mixture: ...

    def target_map(self) -> TargetMap:
        return TargetMap.build()

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        grid = self.grid(output)
        return per_row(self._log_prob(self.mixture(grid.outputs_last(output)), y, grid))

    def _log_prob(self, mixture: Mixture, y: Tensor, grid: Grid) -> Tensor:
        like = mixture.log_weights
        y = match_targets(grid.targets_last(y).to(like.dtype), like.shape[2:])
        if not grid.is_map:
            return mixture.log_prob(y)
        ignored = self.is_ignored(y, grid)
        return mixture.log_prob(y.masked_fill(ignored, 1)).masked_fill(ignored, 0)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        grid = self.grid(output)
        mixture = self.mixture(grid.outputs_last(output))
        nll = -self._log_prob(mixture, y, grid)
        if self.beta:
            with torch.no_grad():
                weight = mixture.moments()[1] ** self.beta
                weight /= weight.mean(list(range(1, len(grid.shape) + 1)), keepdim=True)
            nll = torch.lerp(nll.detach(), nll, weight)
        return per_row(nll)

    def predictive(self, output: Tensor) -> RegressionPredictive:
        grid = self.grid(output)
        mixture = self.mixture(widened(grid.outputs_last(output)))
        predictive = RegressionPredictive(mixture, self.target_map(), dtype=output.dtype)
        return predictive.arranged(grid) if grid.is_map else predictive

    def _standard_units(self, y: Tensor, n_targets: int) -> tuple[Tensor, Tensor]:
        """Each target's mean and spread. The floor under the scales is set in these units too."""
        by_target = y.ndim <= 2 and y[0].numel() == n_targets
        columns = widened(y).reshape(-1, n_targets if by_target else 1)
        mean = columns.mean(0).expand(n_targets)
        std = columns.std(0, correction=0).expand(n_targets)
        std = std.where(std > 0, mean.abs().where(mean != 0, 1))
        steps = torch.stack([_rounding_step(column) for column in columns.T])
        self.min_std = float((MIN_STD * std).maximum(steps / 12**0.5).min())
        return mean, std

    def _split(self, output: Tensor, per_target: int) -> Tensor:
        """`[S, N, per_target * D]` as `[S, per_target, N, D]`, without the last axis if D = 1."""
        n_outputs = output.shape[-1]
        if n_outputs % per_target:
            raise ValueError(
                f"{self!r} reads {per_target} outputs for each target, "
                f"but the network gives {n_outputs}"
            )
        parts = output.unflatten(-1, (per_target, n_outputs // per_target))
        return without_lone_axis(parts.movedim(-2, 1)).contiguous()


def positive(raw: Tensor, min_std: float) -> Tensor:
    """Exponential for small values and linear for large, so that it cannot overflow."""
    return functional.softplus(raw) + min_std


def raw_scale(std: Tensor, min_std: float) -> Tensor:
    """The inverse of `positive`."""
    above = (std - min_std).clamp(min=1e-12)
    return above + (-(-above).expm1()).log()


def per_row(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.flatten(2).sum(-1)
