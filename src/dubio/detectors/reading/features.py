"""One vector of features for each input, from the layers of a network."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.batches import Inputs
from dubio._base.checks import listed
from dubio._base.grid import Grid
from dubio._base.linalg import at_least_float32, in_float64
from dubio._base.replicas import replica, unwrapped
from dubio.detectors.reading.padding import mean_over_positions
from dubio.inference.heads import Convolution, Head, find_head
from dubio.inference.probing import last_linear, names_in_order, run
from dubio.storage import storable

Layers = str | Sequence[str] | None
NO_MAP = "score_map needs a network with an output for each pixel or token; use score"


@dataclass(frozen=True, eq=False)
class Positions:
    """A map's head's inputs, `[N, ..., features]`, and its output, `[N, ..., P]`."""

    features: Tensor
    output: Tensor

    def nearest(self) -> Tensor:
        """For each of the output's positions, where its features lie, once both are flattened."""
        grid = Grid(self.output.shape[:-1])
        if self.features.shape[:-1].numel() == self.output.shape[:-1].numel():
            return torch.arange(self.output.shape[:-1].numel(), device=self.output.device)
        return grid.nearest_in(Grid(self.features.shape[:-1])).to(self.output.device)


class Reading(NamedTuple):
    """Each layer's features, `[N, features]`, and the logits if an input has one row of them."""

    features: list[Tensor]
    logits: Tensor | None
    positions: Positions | None = None


@storable("feature_reader")
@dataclass(frozen=True)
class Reader:
    """Which layers give the features: their outputs if the user named them, else their inputs.

    Only a network that gives maps has a `head`. `padding` is the token that fills out short rows.
    """

    names: list[str]
    outputs: bool
    head: Head | None = None
    padding: int | None = None

    @classmethod
    def of(
        cls, network: nn.Module | None, layers: list[str] | None, x: Inputs, *, early: bool
    ) -> Self:
        """By default the last linear layer, after the first convolutional block if `early`."""
        if network is None:
            return cls([], outputs=False)
        network = unwrapped(network)  # So that the names hold with or without a wrapper.
        head = _head_of_maps(network, x)
        if layers:
            return cls(layers, outputs=True, head=head)
        last = last_linear(network, x) if head is None else head.name
        # The second convolution's input is what the first block made.
        second = names_in_order(network, x, nn.Conv2d)[1:2] if early else []
        return cls([*(name for name in second if name != last), last], outputs=False, head=head)

    def read(self, network: nn.Module | None, x: Inputs) -> tuple[list[Tensor], Tensor | None]:
        """One batch's features and logits, in float64."""
        features, logits, _ = self.attach(network, x)(x)
        features = [in_float64(part) for part in features]
        return features, None if logits is None else in_float64(logits)

    def attach(self, network: nn.Module | None, x: Inputs) -> Callable[[Inputs], Reading]:
        """A function that reads batches like `x`, for one thread."""
        if network is None:
            return lambda rows: Reading([as_rows(only_tensor(rows))], None)
        # A detector that was fitted on arrays may be loaded with the network that made them.
        return _Tap(network, replace(self, names=self.names or [last_linear(network, x)]))


def _head_of_maps(network: nn.Module, x: Inputs) -> Head | None:
    """If something such as a softmax follows the head, it is taken to be the last layer to run."""
    with torch.no_grad():
        output = run(network, batches.take(x, slice(2)))
    has_layers = any(isinstance(own, nn.Linear | Convolution) for own in network.modules())
    if not isinstance(output, Tensor) or output.ndim <= 2 or not has_layers:
        return None
    head, last = find_head(network, x, up_to_shift=True)
    return head or Head(last, Grid.of(output.shape).axis)


class _Tap:
    """Reads the layers of a replica. It serves many batches, since making one takes time."""

    def __init__(self, network: nn.Module, reader: Reader) -> None:
        self.twin = replica(network)
        self.anchor = batches.anchor_of(network)
        self.names = reader.names
        self.outputs = reader.outputs
        self.head = reader.head
        self.padding = reader.padding
        self.layers = {name: _layer(self.twin, name) for name in reader.names}

    def __call__(self, x: Inputs) -> Reading:
        seen: dict[str, Tensor] = {}
        heads: list[Tensor] = []

        at_head: list[Tensor] = []

        def keep_positions(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            at_head.append(
                inputs[0].movedim(1, -1) if isinstance(layer, Convolution) else inputs[0]
            )

        def keep(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            # Pooled or copied at once, before a later layer can overwrite them in place.
            values = batches.output_of(output) if self.outputs else inputs[0]
            if not self.outputs and self.head is not None and name == self.head.name:
                values = at_head[-1] if at_head[-1].ndim <= 3 else at_head[-1].movedim(-1, 1)
            seen[name] = _pooled(at_least_float32(values), x, self.padding)
            # The last linear layer's output precedes any softmax.
            if not self.outputs and name == self.names[-1] and output.ndim == 2:
                heads.append(output.clone())

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
            if self.head is not None:
                head = _layer(self.twin, self.head.name)
                hooks.enter_context(head.register_forward_pre_hook(keep_positions))
            result = batches.call(self.twin, batches.moved(x, self.anchor))
        for name in self.names:
            if name not in seen:
                raise ValueError(f"the layer {name!r} did not run; name one that does in layers=")
        features = [seen[name] for name in self.names]
        if self.head is not None:
            output = Grid.of(result.shape, self.head.axis).outputs_last(result)
            own = at_head[-1]
            is_map = own.ndim == output.ndim or own.shape[:-1].numel() == output.shape[:-1].numel()
            return Reading(features, None, Positions(own, output) if is_map else None)
        if heads:
            return Reading(features, heads[-1])
        has_rows = isinstance(result, Tensor) and result.ndim in (1, 2)
        return Reading(features, as_rows(result) if has_rows else None)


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


def _pooled(features: Tensor, x: Inputs, padding: int | None) -> Tensor:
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
    return mean_over_positions(features, x, padding)
