"""Finding the layer that gives a network's output, and reading what it saw at each position."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from dubio._base import batches
from dubio._base.batches import Inputs
from dubio._base.grid import Grid
from dubio._base.linalg import for_statistics
from dubio._base.randomness import new_generator
from dubio._base.replicas import replica
from dubio.inference.probing import run, watch
from dubio.storage import storable

_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d | _TRANSPOSED

_CANDIDATES = 8  # An auxiliary head, of a few layers, may run after the real one.
_SMOOTH = {1: ("linear",), 2: ("bilinear", "bicubic"), 3: ("trilinear",)}


@storable("map_head")
@dataclass(frozen=True)
class Head:
    """The layer's `name`, and the `axis` of the network's output on which its outputs end up.

    The output moves `gain` times as far as the layer's does.
    """

    name: str
    axis: int
    gain: float = 1.0


def find_head(network: nn.Module, x: Inputs, *, up_to_shift: bool) -> tuple[Head | None, str]:
    """The layer whose output, even transposed or enlarged, is the network's; and the last run.

    With `up_to_shift`, a log-softmax may follow it.
    """
    layers = network.named_modules()
    names: dict[nn.Module, str] = {
        layer: name for name, layer in layers if isinstance(layer, nn.Linear | Convolution)
    }
    is_large = batches.first(x).ndim >= 4 and batches.positions_in(batches.first(x)) > 4096
    with torch.no_grad():
        x = batches.take(x, slice(2 if is_large else 8))
        output, calls = watch(network, names, x)
        if not calls:
            raise ValueError(
                "the network runs no nn.Linear or convolution, so its last layer cannot be found"
            )
        for layer, arguments in calls[: -_CANDIDATES - 1 : -1]:
            own = layer(*arguments)
            own = own.movedim(1, -1) if isinstance(layer, Convolution) else own
            axis = _axis_of(for_statistics(own), for_statistics(output), up_to_shift)
            if axis is not None and getattr(layer, "groups", 1) == 1:
                return Head(names[layer], axis), names[calls[-1][0]]
        layer = calls[-1][0]
        return _affine_head(network, names[layer], x, output), names[layer]


def _affine_head(network: nn.Module, name: str, x: Inputs, output: Tensor) -> Head | None:
    """A network may rescale its head's output or add to it, as a residual denoiser does."""
    nudges: list[Tensor] = []

    def nudged(_: object, own: Tensor) -> Tensor:
        nudges.append(torch.randn(own.shape, generator=new_generator(0)).to(own))
        return own + nudges[-1]

    layer, moves = network.get_submodule(name), run(network, x, {name: nudged}) - output
    if len(nudges) > 1 or nudges[0].numel() != moves.numel() or getattr(layer, "groups", 1) > 1:
        return None
    nudge = for_statistics(
        nudges[0].movedim(1, -1) if isinstance(layer, Convolution) else nudges[0]
    )
    size = float(moves.norm() / nudge.norm())
    for gain in (size, -size) if size else ():
        if (axis := _axis_of(nudge, for_statistics(moves) / gain, up_to_shift=False)) is not None:
            return Head(name, axis, gain)
    return None


def _axis_of(own: Tensor, output: Tensor, up_to_shift: bool) -> int | None:
    """`own` has its outputs last. The network may have dropped their axis, if there is one."""
    width = own.shape[-1]
    for axis in (Grid.of(output.shape).axis, -1, 1):
        theirs = output.movedim(axis, -1) if output.ndim > 1 else output[:, None]
        if theirs.shape[-1] != width:
            continue
        for ours in _resized(own, theirs.shape):
            pair = [
                part.log_softmax(-1) if up_to_shift and width > 1 else part
                for part in (ours, theirs)
            ]
            if pair[0].allclose(pair[1], rtol=1e-3, atol=1e-4, equal_nan=True):
                return axis
    return None


def _resized(own: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """Each way in which a network may have brought its head's output to this shape."""
    if own.numel() == shape.numel():
        yield own.reshape(shape)
    elif own.ndim == len(shape) > 2 and len(own) == shape[0]:
        image, size = own.movedim(-1, 1), shape[1:-1]
        yield functional.interpolate(image, size, mode="nearest").movedim(1, -1)
        for mode in _SMOOTH.get(len(size), ()):
            for corners in (False, True):
                smooth = functional.interpolate(image, size, mode=mode, align_corners=corners)
                yield smooth.movedim(1, -1)


@dataclass(frozen=True, eq=False)
class Reading:
    """The network's `output`, `[rows, P]`, with a row for each position of the `grid`.

    `features` are the head's, with a one for its bias. If the network enlarged the head's output,
    `nearest` says which of them each position is nearest to.
    """

    output: Tensor
    grid: Grid
    features: Tensor
    nearest: Tensor | None

    def features_at(self, rows: Tensor | slice) -> Tensor:
        return self.features[rows if self.nearest is None else self.nearest[rows]]


class HeadReader:
    """One replica serves every batch, since making one takes time."""

    def __init__(self, network: nn.Module, name: str, axis: int | None, gain: float = 1.0) -> None:
        self.twin = replica(network)
        self.anchor = batches.anchor_of(network)
        self.axis = axis
        self.gain = gain
        self.layer = replica(network.get_submodule(name))
        self.seen: list[tuple[Tensor, ...]] = []
        watched = self.twin.get_submodule(name)
        watched.register_forward_hook(lambda _, arguments, __: self.seen.append(arguments))

    def __call__(self, x: Inputs) -> Reading:
        output = for_statistics(batches.call(self.twin, batches.moved(x, self.anchor)))
        features = for_statistics(self._patches(*self.seen[-1]))
        self.seen.clear()
        output = output[:, None] if output.ndim == 1 else output
        grid = Grid.of(output.shape, self.axis)
        rows = grid.flattened(output)
        own = Grid(features.shape[:-1])
        features = functional.pad(features, (0, int(self.layer.bias is not None)), value=1)
        features = (
            features.flatten(0, -2) if self.gain == 1 else self.gain * features.flatten(0, -2)
        )
        nearest = None if len(features) == len(rows) else grid.nearest_in(own).to(rows.device)
        return Reading(rows, grid, features, nearest)

    def _patches(self, inputs: Tensor, *options: object) -> Tensor:
        """With the features last. A convolution by the identity lays out what the kernel covers."""
        layer = self.layer
        if not isinstance(layer, Convolution):
            return inputs
        outputs_axis = int(isinstance(layer, _TRANSPOSED))
        kernel = layer.weight.movedim(outputs_axis, 0).shape[1:]
        is_pointwise = {*layer.kernel_size, *layer.stride} == {1} and not any(layer.padding)
        if not is_pointwise:
            identity = torch.eye(kernel.numel()).to(layer.weight).view(-1, *kernel)
            weights = {"weight": identity.movedim(0, outputs_axis)}
            if layer.bias is not None:
                weights["bias"] = identity.new_zeros(len(identity))
            inputs = functional_call(layer, weights, (inputs, *options))
        return inputs.movedim(1, -1)
