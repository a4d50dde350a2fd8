"""A "learned" noise scale for a network that may have been trained without one."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dubio._base import batches, distributed
from dubio._base.checks import match_targets
from dubio._base.linalg import in_float64
from dubio._base.randomness import new_generator
from dubio.inference.curvature import Loader, check_plain
from dubio.inference.probing import run
from dubio.likelihoods.foreign import FromLayer
from dubio.likelihoods.numbers import MeanAndScale
from dubio.model import Model

_MAX_ROWS = 20_000  # These fix a scale to about half a percent; more only take longer.
_POSITIONS_PER_MAP = 200  # So that many maps have a say.


@torch.inference_mode(False)
def with_fitted_scale(model: Model, loader: Loader, purpose: str) -> Model:
    """With a copy of the likelihood, whose learned scale is the best for the first rows."""
    check_plain(model, purpose)
    if isinstance(model.likelihood, FromLayer):
        raise ValueError(
            "a DistributionLambda has no closed-form Fisher information; "
            "pass the layers before it, with a likelihood from dubio.likelihoods"
        )
    distributed.check_same_model(model.network, weights=True)
    likelihood = copy.deepcopy(model.likelihood)
    if not isinstance(likelihood, MeanAndScale) or likelihood.scale != "learned":
        return Model(model.network, likelihood)
    if isinstance(loader, Iterator):
        raise TypeError("a learned scale needs two passes: pass a DataLoader or a list")
    outputs, targets = [], []
    n_rows = 0
    for x, y in batches.pairs(loader):
        output, y = _some_positions(likelihood, model.network, x, y)
        outputs.append(output)
        targets.append(y)
        n_rows += len(y)
        if n_rows >= _MAX_ROWS:
            break
    output, y = torch.cat(outputs), torch.cat(targets)
    errors = (y if likelihood.location_is_mean else y.log()) - output
    log_std = nn.Parameter(errors.square().mean(0).clamp(min=1e-24).log() / 2)
    likelihood.log_std = log_std
    likelihood.options["n_targets"] = len(log_std)
    for _ in range(50):  # Newton's steps, with the curvature of a Normal.
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(likelihood.log_prob(output[None], y).mean(), log_std)
        log_std.data += gradient.clamp(-2, 2) / 2
    log_std.data = distributed.averaged(log_std.data)
    if model.anchor().is_mps:
        likelihood.float()
    return Model(model.network, likelihood)


@torch.no_grad()
def _some_positions(
    likelihood: MeanAndScale, network: nn.Module, x: batches.Inputs, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Outputs and outcomes, both `[N, D]`: every plain row's, or a sample from each map."""
    output = in_float64(run(network, x))
    output = output[:, None] if output.ndim == 1 else output
    grid = likelihood.grid(output[None])
    y, counted = likelihood.counted(grid, y.to(output))
    output = grid.flattened(output)
    draws = torch.rand(len(y), generator=new_generator(0)).to(counted.device)
    kept = counted & (draws * grid.n_positions < _POSITIONS_PER_MAP)
    return output[kept], match_targets(y, output.shape)[kept]
