"""MCMC over a network's weights."""

import copy
import timeit
import warnings
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import vmap

from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor, check_choice
from dubio._base.randomness import private_randomness
from dubio.inference import curvature, samplers
from dubio.inference.probing import can_vectorise
from dubio.likelihoods.base import MIN_STD, raw_scale
from dubio.likelihoods.numbers import MeanAndScale
from dubio.model import Model
from dubio.model.opinions import mean_of
from dubio.nn.roles import Stacked, Wrapper
from dubio.storage import storable

_HMC_WORK, _ROW_OVERHEAD = 20_000_000, 100  # Rows times weights. HMC is exact, but reads every row.
_BATCH = 256  # Rows. More give a quieter gradient, and a slower step.
_THIN, _MAX_LEAPS = 10, 32  # Gradients for each draw. More make draws less alike, and slower.
_POOR_R_HAT, _POOR_SIZE = 1.1, 100  # Stricter limits would warn of chains that predict well.
_DIAGNOSED_ROWS = 32  # More would find a worse one by chance alone.
_DRAWS_PER_PASS = 64  # More are quicker, and take more memory.
_NOISE_PRIOR_STD = 5.0  # Of the log scale: wide enough for targets in any usual units.
_SCATTER = 0.1  # Of the weights' size. Chains start apart for R-hat's sake, yet near the fit.


@dataclass(frozen=True)
class Diagnostics:
    """The worst R-hat and effective sample size among predictions for some training rows."""

    r_hat: float
    effective_size: float

    @classmethod
    def of(cls, predictions: Tensor) -> Self:
        r_hat, size = samplers.diagnose(predictions)
        return cls(float(r_hat.max()), float(size.min()))

    @property
    def warning(self) -> str | None:
        if self.r_hat <= _POOR_R_HAT and self.effective_size >= _POOR_SIZE:
            return None
        return (
            f"the chains have not mixed (R-hat {self.r_hat:.2f}, effective sample size "
            f"{self.effective_size:.0f}), so the draws only approximate the posterior"
        )


class Flat:
    """A module's trainable weights as one vector. `batch_axes` axes of each stay in front."""

    def __init__(self, module: nn.Module, batch_axes: int = 0) -> None:
        self.weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.shapes = [weight.shape[batch_axes:] for weight in self.weights.values()]
        self.batch_axes = batch_axes

    def vector(self) -> Tensor:
        parts = (w.detach().reshape(*w.shape[: self.batch_axes], -1) for w in self.weights.values())
        return torch.cat(list(parts), -1)

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([shape.numel() for shape in self.shapes], -1)
        shaped = (p.reshape(p.shape[:-1] + s) for p, s in zip(parts, self.shapes, strict=True))
        return dict(zip(self.weights, shaped, strict=True))


@storable("wrapper.mcmc")
class Sampled(Stacked, Wrapper):
    """A network under each of many draws of its weights.

    Columns of `samples` past the weights are log noise scales, which are appended to the output.
    """

    samples: Tensor
    convergence: Tensor
    sized_by_data = True
    min_std = MIN_STD
    saved_settings = ("min_std",)

    def __init__(self, network: nn.Module, samples: Tensor | None = None) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("samples", torch.empty(0) if samples is None else samples)
        self.register_buffer("convergence", torch.zeros(2, dtype=torch.float64))

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(*self.convergence.tolist())

    def forward(self, x: batches.Inputs) -> Tensor:
        flat = Flat(self.network)
        size = sum(shape.numel() for shape in flat.shapes)
        weights, log_stds = self.samples.tensor_split([size], 1)
        one = partial(batches.call_with, self.network, x=x)
        if can_vectorise(self.network):
            parts = weights.split(_DRAWS_PER_PASS)
            output = torch.cat([vmap(one)(flat.named(part)) for part in parts])
        else:
            output = torch.stack([one(flat.named(draw)) for draw in weights])
        if not log_stds.numel():
            return output
        output = output[..., None] if output.ndim == 2 else output
        scales = raw_scale(log_stds[:, None].exp(), self.min_std)
        return torch.cat([output, scales.expand_as(output)], -1)


@torch.inference_mode(False)
def sample_posterior(
    model: Model,
    x: batches.Inputs,
    y: TensorLike,
    *,
    sampler: str = "auto",
    prior_std: float = 1.0,
    chains: int = 8,
    draws: int = 100,
    warmup: int = 150,
    seed: int | None = 0,
) -> Model:
    """A new model whose opinions are draws from the posterior over `model`'s weights.

    `x` is `[N, ...]`, and `y` is `[N]` or `[N, D]`.

    `result.network.diagnostics` has R-hat and the effective sample size; poor ones raise a warning.

    Args:
        sampler: "hmc", "sghmc" (minibatches), or "auto" to choose by rows times weights.
        prior_std: Of each weight's zero-mean Normal prior.
        draws: Kept from each chain, after `warmup` more that tune the sampler.
    """
    check_choice("sampler", sampler, ("auto", "hmc", "sghmc"))
    if chains < 1 or draws < 4 or warmup < 10 or not prior_std > 0:
        raise ValueError("sampling needs chains >= 1, draws >= 4, warmup >= 10 and prior_std > 0")
    curvature.check_plain(model, "sample_posterior")
    network, likelihood = copy.deepcopy((model.network, model.likelihood))
    if model.anchor().is_mps:  # The samplers' energies are float64.
        network, likelihood = network.cpu(), likelihood.cpu()
    anchor = batches.anchor_of(network)
    x = batches.moved(x, anchor)
    y = batches.usable(as_tensor(y).to(anchor.device))
    if batches.count(x) != len(y):
        raise ValueError(f"x has {batches.count(x)} rows and y has {len(y)}")
    model.check_targets(x, y)
    likelihood.predictive(mean_of(model.outputs(batches.take(x, slice(2)))))  # Checks its width.
    start = Flat(network).vector()
    stds = torch.full_like(start, prior_std)
    if isinstance(likelihood, MeanAndScale) and likelihood.scale == "learned":
        start = torch.cat([start, likelihood.log_std.detach().to(start)])
        stds = torch.cat([stds, torch.full_like(start[len(stds) :], _NOISE_PRIOR_STD)])
        likelihood = type(model.likelihood)(**likelihood.options | {"scale": "predicted"})
    wrapper = Sampled(network.eval(), start[None])
    result = Model(wrapper, likelihood).eval()

    def log_likelihood(position: Tensor, rows: slice | Tensor) -> Tensor:
        wrapper.samples = position
        return result.likelihood.log_prob(result(batches.take(x, rows)), y[rows])

    with private_randomness(seed, start.device), torch.no_grad():
        spread = _SCATTER * start.square().mean().sqrt().clamp(min=0.01)
        scattered = start + spread * torch.randn(chains, len(start)).to(start)
        samples = sample(log_likelihood, scattered, stds, len(y), sampler, draws, warmup)
        wrapper.samples = samples.flatten(0, 1)
        members = result.predict(batches.take(x, torch.randperm(len(y))[:_DIAGNOSED_ROWS])).members
    diagnostics = Diagnostics.of(members.unflatten(0, (draws, chains)))
    wrapper.convergence = wrapper.convergence.new_tensor(astuple(diagnostics))
    if diagnostics.warning:
        warnings.warn(f"{diagnostics.warning}; raise draws and warmup", stacklevel=2)
    return result


def sample(
    log_likelihood: Callable[[Tensor, slice | Tensor], Tensor],
    start: Tensor,
    prior_stds: Tensor,
    n_rows: int,
    sampler: str,
    draws: int,
    warmup: int,
    *,
    descent: int = 300,
    max_leaps: int = _MAX_LEAPS,
    time_limit: float | None = None,
) -> Tensor:
    """`[draws, chains, weights]`. `log_likelihood(position, rows)` is `[chains, rows]`."""
    if sampler == "auto":
        sampler = "hmc" if n_rows * (start.shape[1] + _ROW_OVERHEAD) <= _HMC_WORK else "sghmc"
    whole = sampler == "hmc" or n_rows <= _BATCH

    def evaluate(position: Tensor) -> samplers.Point:
        rows = slice(None) if whole else torch.randint(n_rows, (_BATCH,), device=position.device)
        with torch.enable_grad():
            free = position.detach().requires_grad_()
            nll = -log_likelihood(free, rows).double().mean(1) * n_rows
            (gradient,) = torch.autograd.grad(nll.sum(), free)
        scaled = position / prior_stds
        energy = nll.detach() + scaled.double().square().sum(1) / 2
        return samplers.Point(position, energy, gradient + scaled / prior_stds)

    start = samplers.descend(evaluate, start, descent)
    stride = max_leaps if sampler == "hmc" else _THIN
    if time_limit is not None:  # Draws move less, and so mix worse, but there are as many.
        seconds = min(timeit.repeat(lambda: evaluate(start), number=1, repeat=2))
        stride = min(max(int(time_limit / seconds / (draws + warmup)), 1), stride)
    advance = samplers.hamiltonian if sampler == "hmc" else samplers.stochastic
    return advance(evaluate, start, draws, warmup, stride)
