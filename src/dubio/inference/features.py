"""Looking inside a trained network without changing it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dubio import batches
from dubio.nn.modes import in_mode


def anchor_of(network: nn.Module) -> Tensor:
    return next((p for p in network.parameters() if p.is_floating_point()), torch.empty(0))


@contextmanager
def watching(layers: Sequence[nn.Module]) -> Iterator[list[tuple[nn.Module, Tensor, Any]]]:
    """Collect each call of these layers, in order, as (layer, first input, output)."""
    calls: list[tuple[nn.Module, Tensor, Any]] = []

    def record(layer: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((layer, inputs[0] if inputs else None, output))  # type: ignore[arg-type]

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record))
        yield calls


def run(network: nn.Module, x: batches.Inputs) -> Any:
    """The output in evaluation mode."""
    with in_mode(network, training=False):
        return batches.call(network, batches.moved(x, anchor_of(network)))


def last_linear(network: nn.Module, x: batches.Inputs) -> str:
    """The name of the last `nn.Linear` to run."""
    names: dict[nn.Module, str] = {
        layer: name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)
    }
    with torch.no_grad(), watching(list(names)) as calls:
        run(network, batches.take(x, slice(2)))
    if not calls:
        raise ValueError("the network runs no nn.Linear layer, so its last layer cannot be found")
    return names[calls[-1][0]]


def features_and_output(network: nn.Module, name: str, x: batches.Inputs) -> tuple[Tensor, Tensor]:
    """The last layer's input, with a one for its bias, and the network's output `[N, P]`."""
    layer = network.get_submodule(name)
    with watching([layer]) as calls:
        output = run(network, x)
    features = calls[-1][1]
    features = nn.functional.pad(features, (0, int(layer.bias is not None)), value=1)
    return features, output.reshape(len(features), -1) if output.ndim == 1 else output
