"""Showing a network's layers their first rows, and their places in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.grid import Grid
from dubio.likelihoods import Categorical, Likelihood
from dubio.model.layers import separate_networks
from dubio.nn import roles
from dubio.nn.modes import hooked

Placed = Sequence[roles.AdaptsToPlace]

_NUDGE = 0.01  # Enough to change whatever depends on a weight, even in half precision.


def start_from_data(
    network: nn.Module, likelihood: Likelihood, x: batches.Inputs, y: Tensor
) -> None:
    """The network must be in evaluation mode."""
    for member in separate_networks(network):
        placed = [m for m in member.modules() if isinstance(m, roles.AdaptsToPlace) and m.adapts]
        if any(layer.needs_units for layer in placed):
            _show_raw_inputs(member, placed, x)
        if placed:
            _show_outputs(member, placed, likelihood, x, y)

    def begin(layer: roles.StartsFromData, inputs: tuple[Tensor]) -> None:
        noise = layer.start(inputs[0], likelihood.mean_targets(y))
        raw = None if noise is None else likelihood.start_noise(noise)
        if noise is not None and raw is not None:
            layer.start_scales(raw, noise)

    starting = [layer for layer in network.modules() if isinstance(layer, roles.StartsFromData)]
    if starting:
        with torch.no_grad(), hooked(starting, begin, before=True):
            batches.call(network, x)


@torch.no_grad()
def _show_raw_inputs(network: nn.Module, layers: Placed, x: batches.Inputs) -> None:
    """A feature that does not change with the weights is still in the user's units."""
    nudged: dict[roles.AdaptsToPlace, Tensor] = {}

    def record(layer: roles.AdaptsToPlace, inputs: tuple[Tensor]) -> None:
        nudged.setdefault(layer, _by_feature(layer, inputs[0]).clone())

    def compare(layer: roles.AdaptsToPlace, inputs: tuple[Tensor]) -> None:
        rows, other = _by_feature(layer, inputs[0]), nudged.pop(layer, None)
        if other is not None and other.shape == rows.shape:
            layer.take_inputs(rows, is_raw=(rows == other).all(0))

    with _other_weights(network), hooked(layers, record, before=True):
        batches.call(network, x)
    with hooked(layers, compare, before=True):
        batches.call(network, x)


@contextmanager
def _other_weights(network: nn.Module) -> Iterator[None]:
    built = (weight for weight in network.parameters() if not nn.parameter.is_lazy(weight))
    originals = {weight: weight.clone() for weight in built if weight.requires_grad}
    try:
        for weight in originals:
            weight.mul_(1 + _NUDGE).add_(_NUDGE)
        yield
    finally:
        for weight, original in originals.items():
            weight.copy_(original)


def _show_outputs(
    network: nn.Module, layers: Placed, likelihood: Likelihood, x: batches.Inputs, y: Tensor
) -> None:
    """Layers that give the output as it is, side by side or added up, take the targets' units."""
    made: dict[roles.AdaptsToPlace, Tensor] = {}

    def record(layer: roles.AdaptsToPlace, inputs: tuple[Tensor], output: Tensor) -> None:
        made[layer] = output

    with torch.enable_grad():
        with hooked(layers, record):
            final = batches.call(network, x)
        places, n_outputs = _places_in(final, made, likelihood.axis)
    for layer in made:
        layer.take_place(layer in places, isinstance(likelihood, Categorical))
    takers = {layer: place for layer, place in places.items() if layer.needs_units}
    units = likelihood.adopt_units(y, n_outputs) if takers else None
    if units is None:
        return
    level, gain, is_scale = (part.cpu().clone() for part in units)
    for layer, place in reversed(takers.items()):
        layer.take_units(roles.OutputUnits(level[place], gain[place], is_scale[place]))
        # In a sum, only one term may bring the level, or rescale a raw scale.
        level[place] = 0
        gain[place] = gain[place].where(~is_scale[place], 1)
        is_scale[place] = False


def _places_in(
    final: object, made: dict[roles.AdaptsToPlace, Tensor], axis: int | None
) -> tuple[dict[roles.AdaptsToPlace, Tensor], int]:
    """For each layer that gives outputs, which ones; and how many outputs there are.

    Output k is given a gradient of k + 1. Only a path that changes nothing hands that back whole.
    """
    made = {layer: output for layer, output in made.items() if output.requires_grad}
    if not (isinstance(final, Tensor) and final.requires_grad and made):
        return {}, 0
    final = final[:, None] if final.ndim == 1 else final
    final = Grid.of(final.shape, axis).outputs_last(final)
    codes = torch.arange(1, final.shape[-1] + 1).to(final).expand_as(final)
    gradients = torch.autograd.grad(final, list(made.values()), codes, materialize_grads=True)
    places = {}
    for layer, gradient in zip(made, gradients, strict=True):
        rows = _by_feature(layer, gradient)
        if (rows == rows[0].round().clamp(1, final.shape[-1])).all():
            places[layer] = rows[0].long().cpu() - 1
    return places, final.shape[-1]


def _by_feature(layer: roles.AdaptsToPlace, values: Tensor) -> Tensor:
    values = values.movedim(layer.feature_axis, -1)
    return values.reshape(-1, values.shape[-1])
