"""A copy of a network's structure that shares its weights.

Modes, hooks and swapped weights go on the copy, so the user's network never changes and threads
can share it. A copy serves one call, and so it always has the network's latest weights.
"""

import copy
from collections import OrderedDict, defaultdict
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

Network = TypeVar("Network", bound=nn.Module)

# torch has no public way to copy a module without its tensors, so its tables are named here.
_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_STANDARD = frozenset(vars(nn.Module()))
_PLAIN = frozenset({bool, int, float, str, type(None)})
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_MAX_ITEMS = 1000  # A larger container is a vocabulary or the like, which a pass only reads.
_MAX_BUFFER = 4096  # Likewise a larger buffer is a mask or a table, and not a running statistic.


def replica(network: Network) -> Network:
    """The copy, in evaluation mode. Compiled and parallel parts run as the plain layers inside."""
    copier = _Copier()
    twin = copier.module(network)
    copier.redirect_attributes()
    return cast(Network, twin)


def unwrapped(network: nn.Module) -> nn.Module:
    """The network inside any compiled or parallel wrappers."""
    while name := _wrapped_name(network):
        network = network.get_submodule(name)
    return network


def _wrapped_name(layer: nn.Module) -> str | None:
    if isinstance(layer, _Passage):
        return layer.inner_name
    if isinstance(layer, _PARALLEL):
        return "module"
    return "_orig_mod" if "_orig_mod" in layer._modules else None


class _Passage(nn.Module):
    """Takes a wrapper's place, so that the layers inside keep their names."""

    def __init__(self, name: str, inner: nn.Module) -> None:
        super().__init__()
        self.training = False
        self.inner_name = name
        self._modules[name] = inner

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.get_submodule(self.inner_name)(*args, **kwargs)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        (inner,) = vars(self)["_modules"].values()
        return inner if name == self.inner_name else getattr(inner, name)


class _Copier:
    """`copies` maps the id of each of the network's layers and containers to its copy."""

    def __init__(self) -> None:
        self.copies: dict[int, object] = {}
        self.for_gradients = torch.is_grad_enabled()
        self.pending: list[tuple[dict[str, object], str]] = []

    def module(self, layer: nn.Module) -> nn.Module:
        if id(layer) not in self.copies:
            self.copies[id(layer)] = self._new_module(layer)
        return cast(nn.Module, self.copies[id(layer)])

    def _new_module(self, layer: nn.Module) -> nn.Module:
        if isinstance(layer, torch.jit.ScriptModule):  # Its state is out of Python's reach.
            training = any(getattr(part, "training", False) for part in layer.modules())
            return copy.deepcopy(layer).eval() if training else layer
        if LazyModuleMixin in type(layer).__mro__ and layer.has_uninitialized_params():  # type: ignore[operator]
            return layer  # Its first pass must build the real layer.
        if name := _wrapped_name(layer):
            return _Passage(name, self.module(layer.get_submodule(name)))
        twin = object.__new__(type(layer))
        self.copies[id(layer)] = twin
        state = vars(twin)
        state.update(vars(layer), training=False)
        state.pop("_compiled_call_impl", None)
        for name in _TABLES:
            state[name] = state[name].copy()
        for name in _HOOKS:
            if state[name]:
                self.pending.append((state, name))
            else:
                state[name] = OrderedDict()
        for name in state.keys() - _STANDARD:
            if type(state[name]) not in _PLAIN:
                self.pending.append((state, name))
        children = layer._modules.items()
        state["_modules"] = {k: None if m is None else self.module(m) for k, m in children}
        if layer._buffers and not type(layer).__module__.startswith(("torch.nn.", "dubio.")):
            _copy_small_buffers(twin)
        if self.for_gradients:
            self._allow_backward(twin)
        return twin

    def _allow_backward(self, layer: nn.Module) -> None:
        for table in (layer._parameters, layer._buffers):
            for name, values in table.items():
                if values is not None and values.is_inference():  # Autograd takes only a copy.
                    clone = self.copies.setdefault(id(values), values.detach().clone())
                    cast(dict[str, object], table)[name] = clone
        # cuDNN gives gradients only in training mode, which without dropout is the same function.
        if isinstance(layer, nn.RNNBase) and any(weight.is_cuda for weight in layer.parameters()):
            vars(layer).update(training=True, dropout=0.0)

    def redirect_attributes(self) -> None:
        """Hooks and attributes may refer to any layer, so they wait until all are copied."""
        # Containers come first, because a function may refer to one.
        for state, name in sorted(self.pending, key=lambda pair: pair[1] in (*_HOOKS, "forward")):
            state[name] = self._owned(state[name])

    def _owned(self, value: object) -> object:
        """A layer's attribute. A pass may write to a container, so that is copied."""
        if type(value) in _PLAIN:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if type(value) is tuple and len(value) <= _MAX_ITEMS:
            return tuple(map(self._owned, value))
        if type(value) is list and len(value) <= _MAX_ITEMS:
            items: list[object] = []
            self.copies[id(value)] = items
            items.extend(map(self._owned, value))
            return items
        if type(value) in (dict, OrderedDict, defaultdict):
            return self._table(cast(dict[object, object], value))
        return self._redirected(value)

    def _table(self, table: dict[object, object]) -> object:
        if len(table) > _MAX_ITEMS:
            return table
        twin = table.copy()
        self.copies[id(table)] = twin
        entries = list(twin.items())
        twin.clear()
        twin.update({self.copies.get(id(key), key): self._owned(item) for key, item in entries})
        return twin

    def _redirected(self, value: object) -> object:
        """The same value, but referring to the copy wherever it referred to the network."""
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, MethodType):
            owner = self.copies.get(id(value.__self__))
            return value if owner is None else MethodType(self._callable(value.__func__), owner)
        if isinstance(value, FunctionType):
            return self._function(value)
        if type(value) is partial:
            keywords = {name: self._redirected(item) for name, item in value.keywords.items()}
            twin = partial(
                self._callable(value.func), *map(self._redirected, value.args), **keywords
            )
            vars(twin).update(vars(value))
            return twin
        if type(value) is dict and value and id(next(iter(value))) in self.copies:
            return self._table(value)  # A hook looks its layer up in it.
        return value

    def _callable(self, function: object) -> FunctionType:
        return cast(FunctionType, self._redirected(function))

    def _function(self, function: FunctionType) -> object:
        if compiled := getattr(function, "_torchdynamo_orig_callable", None):
            return self._redirected(compiled)
        self.copies[id(function)] = function  # It may refer to itself.
        closure = function.__closure__ or ()
        cells = tuple(map(self._cell, closure))
        defaults = function.__defaults__ or ()
        new_defaults = tuple(map(self._redirected, defaults))
        names = self._globals(function)
        pairs = zip((*closure, *defaults), (*cells, *new_defaults), strict=True)
        if not names and all(old is new for old, new in pairs):
            return function
        scope = function.__globals__ | names if names else function.__globals__
        twin = FunctionType(function.__code__, scope, function.__name__, new_defaults, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        self.copies[id(function)] = twin
        return twin

    def _cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # The cell is empty.
            contents = self._redirected(cell.cell_contents)
            if contents is not cell.cell_contents:
                return CellType(contents)
        return cell

    def _globals(self, function: FunctionType) -> dict[str, object]:
        """A script's own functions reach its network through global names."""
        found = {}
        for name in function.__code__.co_names:
            old = function.__globals__.get(name)
            if isinstance(old, nn.Module | MethodType | dict):
                new = self._redirected(old)
                if new is not old:
                    found[name] = new
        return found


def _copy_small_buffers(layer: nn.Module) -> None:
    """A user's own layer may count or average in its buffers, whatever its mode."""
    for name, buffer in layer._buffers.items():
        if buffer is not None and buffer.numel() <= _MAX_BUFFER:
            layer._buffers[name] = buffer.clone()
