"""Looking inside a trained network without changing it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio.nn.modes import hooked, in_mode


@contextmanager
def watching(
    layers: Sequence[nn.Module], keep: Callable[[Any, Any], Any] = lambda first, _: first
) -> Iterator[list[tuple[nn.Module, Tensor, Any]]]:
    """Collect each call of these layers, in order: (layer, `keep(input, output)`, output)."""
    calls: list[tuple[nn.Module, Tensor, Any]] = []

    def record(layer: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((layer, keep(inputs[0] if inputs else None, output), output))

    with hooked(layers, record):
        yield calls


def run(network: nn.Module, x: batches.Inputs) -> Any:
    """The output in evaluation mode."""
    with in_mode(network, training=False):
        return batches.call(network, batches.moved(x, batches.anchor_of(network)))


def last_linear(network: nn.Module, x: batches.Inputs) -> str:
    """The name of the last `nn.Linear` to run."""
    if not (names := _in_order(network, x, nn.Linear)):
        raise ValueError("the network runs no nn.Linear layer, so its last layer cannot be found")
    return names[-1]


def second_convolution(network: nn.Module, x: batches.Inputs) -> list[str]:
    """The name of the second `nn.Conv2d` to run, whose input the first block made; if any."""
    return _in_order(network, x, nn.Conv2d)[1:2]


def _in_order(network: nn.Module, x: batches.Inputs, kind: type) -> list[str]:
    names: dict[Any, str] = {m: name for name, m in network.named_modules() if isinstance(m, kind)}
    with torch.no_grad(), watching(list(names)) as calls:
        run(network, batches.take(x, slice(2)))
    return [names[layer] for layer, _, _ in calls]


def features_and_output(network: nn.Module, name: str, x: batches.Inputs) -> tuple[Tensor, Tensor]:
    """The last layer's input, with a one for its bias, and the network's output `[N, P]`."""
    layer = network.get_submodule(name)
    with watching([layer]) as calls:
        output = run(network, x)
    features = calls[-1][1]
    features = nn.functional.pad(features, (0, int(layer.bias is not None)), value=1)
    return features, output.reshape(len(features), -1) if output.ndim == 1 else output


def can_vectorise(network: nn.Module) -> bool:
    """torch's fused recurrent and attention layers do not work under `vmap`."""
    return not any(isinstance(m, nn.RNNBase | nn.MultiheadAttention) for m in network.modules())
