"""MCMC over a network's weights."""

import copy
import timeit
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from dubio._base import batches
from dubio._base.checks import as_tensor, check_choice
from dubio._base.randomness import private_randomness
from dubio.inference import curvature, samplers
from dubio.inference.features import can_vectorise
from dubio.likelihoods.base import MIN_STD, raw_scale
from dubio.likelihoods.numbers import MeanAndScale
from dubio.model import Model
from dubio.nn import Stacked
from dubio.nn.roles import Wrapper
from dubio.storage import storable

_HMC_WORK = 20_000_000
_BATCH, _THIN, _MAX_LEAPS = 256, 10, 32
_POOR_R_HAT, _POOR_SIZE = 1.1, 100
_DRAWS_PER_PASS = 64
_NOISE_PRIOR_STD = 5.0


@dataclass(frozen=True)
class Diagnostics:
    """The worst R-hat and effective sample size among predictions for some training rows."""

    r_hat: float
    effective_size: float

    @classmethod
    def of(cls, predictions: Tensor) -> "Diagnostics":
        r_hat, size = samplers.diagnose(predictions)
        return cls(float(r_hat.max()), float(size.min()))

    @property
    def complaint(self) -> str | None:
        if self.r_hat <= _POOR_R_HAT and self.effective_size >= _POOR_SIZE:
            return None
        return (
            f"the chains have not mixed (R-hat {self.r_hat:.2f}, effective sample size "
            f"{self.effective_size:.0f}), so the draws only approximate the posterior"
        )


class Flat:
    """A module's trainable weights as one vector. `lead` axes of each stay in front."""

    def __init__(self, module: nn.Module, lead: int = 0) -> None:
        self.weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.shapes = [weight.shape[lead:] for weight in self.weights.values()]
        self.lead = lead

    def vector(self) -> Tensor:
        parts = (w.detach().reshape(*w.shape[: self.lead], -1) for w in self.weights.values())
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

    def __init__(self, network: nn.Module, samples: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("samples", samples)
        self.register_buffer("convergence", torch.zeros(2, dtype=torch.float64))

    @classmethod
    def around(cls, network: nn.Module) -> "Sampled":
        return cls(network, torch.empty(0))

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(*self.convergence.tolist())

    def forward(self, x: batches.Inputs) -> Tensor:
        flat = Flat(self.network)
        size = sum(shape.numel() for shape in flat.shapes)

        def one(weights: dict[str, Tensor]) -> Tensor:
            return batches.call_with(self.network, weights, x)

        if can_vectorise(self.network):
            parts = self.samples.split(_DRAWS_PER_PASS)
            output = torch.cat([vmap(one)(flat.named(part[:, :size])) for part in parts])
        else:
            output = torch.stack([one(flat.named(draw[:size])) for draw in self.samples])
        if self.samples.shape[1] == size:
            return output
        output = output[..., None] if output.ndim == 2 else output
        return torch.cat(
            [output, raw_scale(self.samples[:, None, size:].exp(), self.min_std).expand_as(output)],
            -1,
        )


def sample_posterior(
    model: Model,
    x: batches.Inputs,
    y: Any,
    *,
    sampler: str = "auto",
    prior_std: float = 1.0,
    chains: int = 8,
    draws: int = 100,
    warmup: int = 150,
    seed: int | None = 0,
) -> Model:
    """A new model whose opinions are draws from the posterior over `model`'s weights.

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
    x, y = batches.moved(x, model.anchor()), as_tensor(y).to(model.anchor().device)
    if batches.count(x) != len(y):
        raise ValueError(f"x has {batches.count(x)} rows and y has {len(y)}")
    model.check_targets(x, y)
    likelihood.predictive(model.opinions().whole(batches.take(x, slice(2))))  # type: ignore[arg-type]
    start = Flat(network).vector()
    stds = torch.full_like(start, prior_std)
    if isinstance(likelihood, MeanAndScale) and likelihood.scale == "learned":
        start = torch.cat([start, likelihood.log_std.detach().to(start)])
        stds = torch.cat([stds, torch.full_like(start[len(stds) :], _NOISE_PRIOR_STD)])
        options: dict[str, Any] = likelihood.options | {"scale": "predicted"}
        likelihood = type(likelihood)(**options)
    wrapper = Sampled(network.eval(), start[None])
    result = Model(wrapper, likelihood).eval()

    def log_likelihood(position: Tensor, rows: Any) -> Tensor:
        wrapper.samples = position
        return result.likelihood.log_prob(result(batches.take(x, rows)), y[rows])

    with private_randomness(seed, start.device), torch.no_grad():
        spread = 0.1 * start.square().mean().sqrt().clamp(min=0.01)
        scattered = start + spread * torch.randn(chains, len(start)).to(start)
        wrapper.samples = sample(
            log_likelihood, scattered, stds, len(y), sampler, draws, warmup
        ).flatten(0, 1)
        members = result.predict(batches.take(x, torch.randperm(len(y))[:32])).members
    diagnostics = Diagnostics.of(members.unflatten(0, (draws, chains)))
    wrapper.convergence = wrapper.convergence.new_tensor(
        [diagnostics.r_hat, diagnostics.effective_size]
    )
    if diagnostics.complaint:
        warnings.warn(f"{diagnostics.complaint}; raise draws and warmup", stacklevel=2)
    return result


def sample(
    log_likelihood: Callable[[Tensor, Any], Tensor],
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
        sampler = "hmc" if n_rows * (start.shape[1] + 100) <= _HMC_WORK else "sghmc"
    whole = sampler == "hmc" or n_rows <= _BATCH

    def gradient(position: Tensor) -> tuple[Tensor, Tensor]:
        rows = slice(None) if whole else torch.randint(n_rows, (_BATCH,), device=position.device)
        with torch.enable_grad():
            free = position.detach().requires_grad_()
            energy = -log_likelihood(free, rows).double().mean(1) * n_rows
            (force,) = torch.autograd.grad(energy.sum(), free)
        scaled = position / prior_stds
        return energy.detach() + scaled.double().square().sum(1) / 2, force + scaled / prior_stds

    start = samplers.descend(gradient, start, descent)
    stride = max_leaps if sampler == "hmc" else _THIN
    if time_limit is not None:  # Draws move less, and so mix worse, but there are as many.
        seconds = min(timeit.repeat(lambda: gradient(start), number=1, repeat=2))
        stride = min(max(int(time_limit / seconds / (draws + warmup)), 1), stride)
    advance = samplers.hamiltonian if sampler == "hmc" else samplers.stochastic
    return advance(gradient, start, draws, warmup, stride)
