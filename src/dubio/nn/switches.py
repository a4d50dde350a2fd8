"""Finding which layers must be in training mode for a network's dropout, and nothing else, to run.

A layer's mode may also govern statistics, noise, stochastic depth or what it returns. So where a
layer's own code reads its mode, a trial on two rows shows what that mode changes.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dubio._base import batches
from dubio._base.randomness import private_randomness
from dubio._base.replicas import replica

_ELEMENTS = (functional.dropout, torch.dropout, torch.dropout_)
_CHANNELS = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
_ALPHA = (functional.alpha_dropout, torch.alpha_dropout)
_ALPHA_CHANNELS = (functional.feature_alpha_dropout, torch.feature_alpha_dropout)
# For each dropout function: whether it drops whole channels, and whether it is for SELU.
DROPOUTS: dict[object, tuple[bool, bool]] = {
    **dict.fromkeys(_ELEMENTS, (False, False)),
    **dict.fromkeys((*_CHANNELS, torch.feature_dropout), (True, False)),
    **dict.fromkeys(_ALPHA, (False, True)),
    **dict.fromkeys(_ALPHA_CHANNELS, (True, True)),
}


def dropout_arguments(
    args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Tensor, float, bool]:
    """The input, `p` and mode in a call of one of the `DROPOUTS`."""
    given = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
    training = given.get("training", given.get("train"))
    return cast(Tensor, given["input"]), cast(float, given["p"]), bool(training)


def is_random(function: object) -> bool:
    return getattr(function, "__name__", "").startswith(
        ("rand", "bernoulli", "normal_", "uniform_")
    )


def switch_on(network: nn.Module, x: batches.Inputs) -> bool:
    """Set the modes of a replica. Returns whether calls with `training=False` must drop as well.

    They must if they come from a layer that has to stay in evaluation mode for another reason.
    """
    kinds = {type(layer) for layer in network.modules() if _is_dropout(layer)}
    names = {type(layer): _names_in(layer) for layer in network.modules()}
    readers = [kind for kind in names if "training" in names[kind] and kind not in kinds]
    held_back: dict[str, int] = {}
    if readers and batches.count(x):
        rows = batches.take(x, torch.zeros(2, dtype=torch.long))
        plain = _Trial(network, rows, kinds)
        for kind in readers:
            if not plain.off and not any("drop" in name.lower() for name in names[kind]):
                continue
            trial = _Trial(network, rows, {*plain.kinds, kind})
            if trial.on > plain.on and trial.agrees_with(plain):
                kinds.add(kind)
            elif trial.on > plain.on:
                held_back[kind.__name__] = trial.on - plain.on
        if held_back and _Trial(network, rows, kinds).off != sum(held_back.values()):
            raise ValueError(
                f"training mode switches on more than dropout in {', '.join(held_back)}, and the "
                "two cannot be told apart; move its dropout into an nn.Dropout layer"
            )
    for layer in network.modules():
        if type(layer) in kinds and not isinstance(layer, torch.jit.ScriptModule):
            layer.training = True
    return bool(held_back)


def _is_dropout(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return True
    named = any("Dropout" in kind.__name__ for kind in type(layer).__mro__)
    return named and not list(layer.children())


def _names_in(layer: nn.Module) -> set[str]:
    """The names that the layer's own code uses."""
    kind: type = type(layer)
    return _names_in_class(kind) | _names_in_function(vars(layer).get("forward"))


@cache
def _names_in_class(kind: type) -> set[str]:
    own = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.nn.", "dubio.")))
    methods = (method for base in own for name, method in vars(base).items() if name != "__init__")
    return set().union(*map(_names_in_function, methods))


def _names_in_function(function: object) -> set[str]:
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return set()
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else _names_in_code(code)


def _names_in_code(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in_code(constant)
        elif isinstance(constant, tuple):  # The keywords of a call.
            names.update(item for item in constant if isinstance(item, str))
    if "scaled_dot_product_attention" in names:
        names.add("dropout_p")
    return names


class _Trial(TorchFunctionMode):
    """A pass with these kinds of layer in training mode. Dropout is counted, and drops nothing."""

    def __init__(self, network: nn.Module, x: batches.Inputs, kinds: Collection[type]) -> None:
        super().__init__()
        self.kinds = set(kinds)
        self.on = self.off = self.random = 0
        self.output: object = None
        twin = replica(network)
        for layer in twin.modules():
            if type(layer) in kinds and not isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
                layer.training = True
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    setattr(layer, name, buffer.clone())
        # In training mode a network may demand targets, and fail in any way without them.
        with private_randomness(0, batches.first(x).device), self, suppress(Exception):
            self.output = batches.call(twin, x)

    def agrees_with(self, other: "_Trial") -> bool:
        ours, theirs = self.output, other.output
        if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
            return False
        if self.random != other.random or ours.shape != theirs.shape:
            return False
        return ours.allclose(theirs, rtol=1e-4, atol=1e-5, equal_nan=True)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        keywords = dict(kwargs or {})
        if func in DROPOUTS:
            values, p, training = dropout_arguments(args, keywords)
            self.on += p > 0 and training
            self.off += p > 0 and not training
            return values
        if func is functional.scaled_dot_product_attention:
            self.on += bool(args[4] if len(args) > 4 else keywords.pop("dropout_p", 0))
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        self.random += is_random(func)
        return func(*args, **keywords)
