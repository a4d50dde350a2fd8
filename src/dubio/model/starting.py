"""Showing a network's layers their first rows, and their places in it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio.likelihoods import Likelihood
from dubio.likelihoods.base import output_axis
from dubio.nn import roles
from dubio.nn.modes import hooked


def start_from_data(
    network: nn.Module, likelihood: Likelihood, x: batches.Inputs, y: Tensor
) -> None:
    """The network must be in evaluation mode."""
    members = network.separate_networks() if isinstance(network, roles.Stacked) else ()
    for member in members or [network]:
        placed = [layer for layer in member.modules() if isinstance(layer, roles.AdaptsToPlace)]
        if placed:
            _tell_places(member, placed, likelihood, x, y)

    def begin(layer: roles.StartsFromData, inputs: tuple[Tensor]) -> None:
        noise = layer.start(inputs[0], likelihood.mean_targets(y))
        raw = None if noise is None else likelihood.start_noise(noise)
        if noise is not None and raw is not None:
            layer.start_scales(raw, noise)

    starting = [layer for layer in network.modules() if isinstance(layer, roles.StartsFromData)]
    if starting:
        with torch.no_grad(), hooked(starting, begin, before=True):
            batches.call(network, x)


def _tell_places(
    network: nn.Module,
    layers: Sequence[roles.AdaptsToPlace],
    likelihood: Likelihood,
    x: batches.Inputs,
    y: Tensor,
) -> None:
    calls: list[tuple[roles.AdaptsToPlace, Tensor, Tensor]] = []

    def record(layer: roles.AdaptsToPlace, inputs: tuple[Tensor], output: Tensor) -> None:
        calls.append((layer, inputs[0], output))

    with torch.enable_grad(), hooked(layers, record):
        final = batches.call(network, batches.each(x, Tensor.detach))
    for layer, inputs, output in calls:
        is_output = isinstance(final, Tensor) and _same_values(final, output)
        with torch.no_grad():
            # What no trainable weight has touched is still in the user's units.
            layer.take_place(None if inputs.requires_grad else inputs, is_output)
            if is_output:
                n_outputs = output.shape[output_axis(output[None]) - 1]
                layer.take_units(partial(likelihood.adopt_units, y, n_outputs))


def _same_values(first: Tensor, second: Tensor) -> bool:
    """Whether one is the other, in any shape."""
    return first.flatten().equal(second.flatten())
