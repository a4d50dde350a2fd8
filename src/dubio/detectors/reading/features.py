"""One vector of features for each input, from the layers of a network."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.batches import Inputs
from dubio._base.checks import listed
from dubio._base.linalg import at_least_float32, in_float64
from dubio._base.replicas import replica, unwrapped
from dubio.inference.probing import last_linear, names_in_order
from dubio.storage import storable

Layers = str | Sequence[str] | None
# Each layer's features, `[N, features]`, and the logits if there is one row of them for an input.
Reading = tuple[list[Tensor], Tensor | None]


@storable("feature_reader")
@dataclass(frozen=True)
class Reader:
    """Which layers give the features: their outputs if the user named them, else their inputs."""

    names: list[str]
    outputs: bool

    @classmethod
    def of(
        cls, network: nn.Module | None, layers: list[str] | None, x: Inputs, *, early: bool
    ) -> Self:
        """By default the last linear layer, after the first convolutional block if `early`."""
        if network is None or layers:
            return cls(layers or [], outputs=bool(layers))
        network = unwrapped(network)  # So that the names hold with or without a wrapper.
        # The second convolution's input is what the first block made.
        second = names_in_order(network, x, nn.Conv2d)[1:2] if early else []
        return cls([*second, last_linear(network, x)], outputs=False)

    def read(self, network: nn.Module | None, x: Inputs) -> Reading:
        """For one batch, in float64."""
        features, logits = self.attach(network, x)(x)
        features = [in_float64(part) for part in features]
        return features, None if logits is None else in_float64(logits)

    def attach(self, network: nn.Module | None, x: Inputs) -> Callable[[Inputs], Reading]:
        """A function that reads batches like `x`, for one thread."""
        if network is None:
            return lambda rows: ([as_rows(only_tensor(rows))], None)
        # A detector that was fitted on arrays may be loaded with the network that made them.
        return _Tap(network, self.names or [last_linear(network, x)], outputs=self.outputs)


class _Tap:
    """Reads the layers of a replica. It serves many batches, since making one takes time."""

    def __init__(self, network: nn.Module, names: list[str], *, outputs: bool) -> None:
        self.twin = replica(network)
        self.anchor = batches.anchor_of(network)
        self.names = names
        self.outputs = outputs
        self.layers = {name: _layer(self.twin, name) for name in names}

    def __call__(self, x: Inputs) -> Reading:
        seen: dict[str, Tensor] = {}
        heads: list[Tensor] = []

        def keep(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            # Pooled or copied at once, before a later layer can overwrite them in place.
            values = batches.output_of(output) if self.outputs else inputs[0]
            seen[name] = _pooled(at_least_float32(values), x)
            # The last linear layer's output precedes any softmax.
            if not self.outputs and name == self.names[-1] and output.ndim == 2:
                heads.append(output.clone())

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
            result = batches.call(self.twin, batches.moved(x, self.anchor))
        for name in self.names:
            if name not in seen:
                raise ValueError(f"the layer {name!r} did not run; name one that does in layers=")
        features = [seen[name] for name in self.names]
        if heads:
            return features, heads[-1]
        has_rows = isinstance(result, Tensor) and result.ndim in (1, 2)
        return features, as_rows(result) if has_rows else None


def layer_names(network: nn.Module | None, layers: Layers) -> list[str] | None:
    if not layers:
        return None
    if network is None:
        raise ValueError("layers= names the layers of a network, and there is no network")
    names = [layers] if isinstance(layers, str) else list(layers)
    for name in names:
        _layer(network, name)
    return names


def _layer(network: nn.Module, name: str) -> nn.Module:
    for owner in (unwrapped(network), network):
        with suppress(AttributeError):
            return owner.get_submodule(name)
    known = [known for known, _ in unwrapped(network).named_modules() if known]
    raise ValueError(f"the network has no layer {name!r}; it has {listed(known) or 'none'}")


def only_tensor(x: Inputs) -> Tensor:
    if isinstance(x, Mapping | tuple):
        raise TypeError("without a network, x must be one tensor of features or logits")
    return batches.first(x)


def as_rows(values: Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]


def _pooled(features: Tensor, x: Inputs) -> Tensor:
    """The mean over tokens, or each channel's mean, spread and mean sign over space."""
    if features.ndim <= 2:
        return as_rows(features).clone()
    if features.ndim > 3:
        space = list(range(2, features.ndim))
        mean = features.mean(space)
        if features.shape[2:].numel() == 1:
            return mean
        # Small noise barely moves the other two, but switches on units that were off.
        signs = features.sign().mean(space)
        variance = features.square().mean(space) - mean.square()
        return torch.cat([mean, variance.clamp(min=1e-12).sqrt(), signs], 1)
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    if not isinstance(mask, Tensor) or mask.shape != features.shape[:2]:
        return features.mean(1)
    weights = mask.to(features)[..., None]
    return (features * weights).sum(1) / weights.sum(1)
