"""Looking inside a trained network without changing it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.batches import Inputs
from dubio._base.replicas import replica

Calls = list[tuple[nn.Module, tuple[Tensor, ...]]]
# From a layer's arguments and output. A tensor that it returns takes the output's place.
Hook = Callable[[tuple[Tensor, ...], Tensor], Tensor | None]


def run(network: nn.Module, x: Inputs, hooks: Mapping[str, Hook] | None = None) -> Tensor:
    """The output in evaluation mode. Each of the `hooks` follows the layer of that name."""
    twin = replica(network)
    for name, hook in (hooks or {}).items():
        twin.get_submodule(name).register_forward_hook(partial(_without_layer, hook))
    return batches.call(twin, batches.moved(x, batches.anchor_of(network)))


def _without_layer(
    hook: Hook, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor
) -> Tensor | None:
    return hook(arguments, output)


def watch(
    network: nn.Module, layers: Iterable[nn.Module], x: Inputs, hook: Hook | None = None
) -> tuple[Tensor, Calls]:
    """The output, and each call of these layers with its arguments, in order."""
    calls: Calls = []

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        calls.append((layer, arguments))
        return None if hook is None else hook(arguments, output)

    wanted = set(layers)
    named = network.named_modules()
    hooks = {name: partial(note, layer) for name, layer in named if layer in wanted}
    return run(network, x, hooks), calls


def names_in_order(network: nn.Module, x: Inputs, kind: type[nn.Module]) -> list[str]:
    """The layers of this kind, as they run."""
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, kind)}
    with torch.no_grad():
        _, calls = watch(network, names, batches.take(x, slice(2)))
    return [names[layer] for layer, _ in calls]


def last_linear(network: nn.Module, x: Inputs) -> str:
    """The name of the last `nn.Linear` to run."""
    names = names_in_order(network, x, nn.Linear)
    if not names:
        raise ValueError("the network runs no nn.Linear layer, so its last layer cannot be found")
    return names[-1]


def can_vectorise(network: nn.Module) -> bool:
    """torch's fused recurrent and attention layers do not work under `vmap`."""
    return not any(isinstance(m, nn.RNNBase | nn.MultiheadAttention) for m in network.modules())
