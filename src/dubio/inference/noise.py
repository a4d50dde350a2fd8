"""A "learned" noise scale for a network that may have been trained without one."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from dubio._base import batches, distributed
from dubio._base.checks import match_targets
from dubio.inference.features import run
from dubio.likelihoods import Likelihood
from dubio.likelihoods.foreign import FromLayer
from dubio.likelihoods.numbers import MeanAndScale

_MAX_ROWS = 20_000


def with_fitted_scale(
    network: nn.Module, likelihood: Likelihood, loader: Iterable[Any]
) -> Likelihood:
    """A copy of `likelihood`. A learned scale is set to its maximum on the loader's first rows."""
    if isinstance(likelihood, FromLayer):
        raise ValueError(
            "a DistributionLambda has no closed-form Fisher information; "
            "pass the layers before it, with a likelihood from dubio.likelihoods"
        )
    likelihood = copy.deepcopy(likelihood)
    if not isinstance(likelihood, MeanAndScale) or likelihood.scale != "learned":
        return likelihood
    if isinstance(loader, Iterator):
        raise TypeError("a learned scale needs two passes: pass a DataLoader or a list")
    outputs, targets, rows = [], [], 0
    for x, y in batches.pairs(loader):
        outputs.append(run(network, x).detach().reshape(len(y), -1).double())
        targets.append(match_targets(y.to(outputs[-1]), outputs[-1].shape))
        if (rows := rows + len(y)) >= _MAX_ROWS:
            break
    output, y = torch.cat(outputs), torch.cat(targets)
    errors = (y if likelihood.locates else y.log()) - output
    log_std = nn.Parameter(errors.square().mean(0).clamp(min=1e-24).log() / 2)
    likelihood.log_std, likelihood.options["n_targets"] = log_std, len(log_std)
    for _ in range(50):  # Newton's steps, with the curvature of a Normal.
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(likelihood.log_prob(output[None], y).mean(), log_std)
        log_std.data += slope.clamp(-2, 2) / 2
    log_std.data = distributed.averaged(log_std.data)
    return likelihood
