"""Inputs as networks take them: a tensor, or a dict or tuple of tensors with the same rows."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.data import DataLoader

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor
from dubio._base.replicas import replica, unwrapped

# A DataLoader stands only for the whole of the inputs, and `chunks` takes it apart.
Inputs: TypeAlias = TensorLike | Mapping[str, "Inputs"] | tuple["Inputs", ...] | DataLoader[object]
Batch = tuple[Inputs, Tensor]

POSITIONS_PER_PIECE = 1 << 17  # Of maps, in one pass. More take memory, and are no quicker.
_WRONG_DTYPE = re.compile(r"dtype|scalar type|Input type|result type|not implemented for '")


def each(x: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    if isinstance(x, Mapping):
        return {name: each(part, change) for name, part in x.items()}
    if isinstance(x, tuple):
        return tuple(each(part, change) for part in x)
    return change(first(x))


def first(x: Inputs) -> Tensor:
    while isinstance(x, Mapping | tuple):
        x = next(iter(x.values() if isinstance(x, Mapping) else x))
    if isinstance(x, DataLoader):
        raise TypeError("x must be a tensor, or a dict or tuple of them; got a DataLoader")
    return as_tensor(x)


def parts_of(x: Inputs) -> list[Tensor]:
    if isinstance(x, Mapping | tuple):
        members = x.values() if isinstance(x, Mapping) else x
        return [part for member in members for part in parts_of(member)]
    return [first(x)]


def count(x: Inputs) -> int:
    return len(first(x))


def positions_in(x: Tensor) -> int:
    """About how many pixels or tokens one row has."""
    return max(x.shape[2:].numel() if x.ndim >= 4 else max(x.shape[1:], default=1), 1)


def take(x: Inputs, rows: slice | Tensor) -> Inputs:
    return each(x, lambda part: part[rows])


def pieces(x: Inputs, y: Tensor) -> Iterator[Batch]:
    """A batch of maps, in runs of rows whose features at every position fit in memory."""
    if count(x) != len(y):
        raise ValueError(f"x has {count(x)} rows and y has {len(y)}")
    size = _rows_per_piece(first(x))
    return ((take(x, slice(at, at + size)), y[at : at + size]) for at in range(0, len(y), size))


def image_pieces(x: Inputs) -> Iterator[Inputs]:
    """As `pieces`, for inputs alone. Only images are split, whose rows surely come first."""
    return chunks(x, _rows_per_piece(first(x))) if first(x).ndim >= 4 else iter([x])


def _rows_per_piece(x: Tensor) -> int:
    return max(POSITIONS_PER_PIECE // positions_in(x), 1)


def can_join(one: Batch, other: Batch) -> bool:
    """Not if they were padded to other lengths, or if their rows are not on the first axis."""
    tensors = [(*parts_of(x), y) for x, y in (one, other)]
    shapes = [[part.shape[1:] for part in own] for own in tensors]
    return shapes[0] == shapes[1] and all(len(part) == len(one[1]) for part in tensors[0])


def joined(parts: Sequence[Any]) -> Inputs:
    """Batches of inputs, which all have the same structure, as one."""
    if isinstance(parts[0], Mapping):
        return {name: joined([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(map(joined, zip(*parts, strict=True)))
    return torch.cat([as_tensor(part) for part in parts])


def anchor_of(network: nn.Module) -> Tensor:
    """A tensor with the device and dtype that the network's inputs need."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def moved(x: Inputs, like: Tensor) -> Inputs:
    """On the device of `like` and, unless they are whole numbers such as tokens, in its dtype."""
    return each(x, lambda part: usable(part.to(like if part.is_floating_point() else like.device)))


def usable(values: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made under `inference_mode`, but takes its copy."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return values
    return values.clone() if values.is_inference() else values


def call(network: nn.Module, x: Inputs) -> Any:
    return _called(network, network, x)


def call_with(network: nn.Module, weights: dict[str, Tensor], x: Inputs) -> Any:
    """`call`, in evaluation mode and with these weights in place of the network's own."""
    twin = replica(network)
    return _called(lambda *args, **kwargs: functional_call(twin, weights, args, kwargs), twin, x)


def _called(function: Callable[..., object], network: nn.Module, x: Inputs) -> object:
    """Only the network can tell tokens from counts, so integers stay so unless it refuses them."""

    def attempt(inputs: Inputs) -> object:
        args, kwargs = _arguments(network, inputs)
        return output_of(function(*args, **kwargs))

    try:
        return attempt(x)
    except (RuntimeError, ValueError) as error:
        if _WRONG_DTYPE.search(str(error)):
            for inputs in _with_floats(x, anchor_of(network).dtype):
                with suppress(RuntimeError, ValueError, IndexError):
                    return attempt(inputs)
        raise


def _with_floats(x: Inputs, dtype: torch.dtype) -> Iterator[Inputs]:
    """`x` with some of its integer parts as floats: each one, all but each one, and then all."""
    whole = [id(part) for part in parts_of(x) if not part.is_floating_point()]
    choices = [[key] for key in whole]
    if len(whole) > 2:
        choices += [[other for other in whole if other != key] for key in whole]
    if len(whole) > 1:
        choices.append(whole)

    def cast(chosen: list[int], part: Tensor) -> Tensor:
        return part.to(dtype) if id(part) in chosen else part

    return (each(x, partial(cast, chosen)) for chosen in choices)


def output_of(result: object) -> Any:
    """The logits, if they come among other things, as from Hugging Face and torchvision models."""
    if isinstance(result, Mapping):
        return next((result[key] for key in ("logits", "out") if key in result), None)
    return result[0] if isinstance(result, tuple | list) else result


def _arguments(network: nn.Module, x: Inputs) -> tuple[tuple[Inputs, ...], Mapping[str, Inputs]]:
    """A dict or a tuple is spread over the arguments, unless the network wants it whole."""
    if isinstance(x, Mapping):
        with suppress(TypeError):
            _signature(network).bind(**x)
            return (), x
    if isinstance(x, tuple) and _takes_apart(network, x):
        return x, {}
    return (x,), {}


def _signature(network: nn.Module) -> inspect.Signature:
    forward = unwrapped(network).forward
    if isinstance(forward, MethodType) and isinstance(forward.__func__, FunctionType):
        return _method_signature(forward.__func__)
    try:
        return inspect.signature(forward)
    except ValueError:  # A traced network has none.
        return inspect.Signature()


@lru_cache  # Reading it can take as long as a small network takes on a batch.
def _method_signature(function: FunctionType) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))


def _takes_apart(network: nn.Module, x: Sequence[object]) -> bool:
    """Whether each part has an argument. One with a default other than None is an option."""
    signature = _signature(network)
    try:
        filled = [signature.parameters[name] for name in signature.bind(*x).arguments]
    except TypeError:
        return False
    if len(x) < 2 or re.match(r"(typing\.)?(tuple|list|seq)", str(filled[0].annotation), re.I):
        return False
    return all(p.default is None or p.default is p.empty for p in filled)


def _n_required(network: nn.Module) -> int:
    """How many inputs it needs. dubio's wrappers hand theirs on to the network inside."""
    for layer in network.modules():
        if not type(layer).__module__.startswith("dubio.") and type(layer) is not nn.ModuleList:
            parameters = _signature(layer).parameters.values()
            positional = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
            return sum(p.default is p.empty for p in positional)
    return 1


def chunks(x: Inputs, size: int, network: nn.Module | None = None) -> Iterator[Inputs]:
    """Consecutive rows of `x`, or the inputs of a DataLoader's batches. See `split`."""
    if isinstance(x, list) and network is not None and _n_required(network) == len(x) > 1:
        x = x if all(isinstance(own, tuple | list) for own in x) else tuple(x)
    if isinstance(x, DataLoader) or (isinstance(x, list) and x and _is_batch(x[0])):
        return (split(batch, network)[0] for batch in nonempty(x))
    if isinstance(x, list) and len({getattr(row, "shape", None) for row in x}) > 1:
        raise ValueError("the rows in x differ in shape; pass a DataLoader with batch_size=1")
    x = each(x, lambda part: part)
    if network is not None:
        _check_has_rows(network, x)
    return (take(x, slice(start, start + size)) for start in range(0, max(count(x), 1), size))


def _is_batch(item: object) -> bool:
    members = list(item.values()) if isinstance(item, Mapping) else item
    if not isinstance(members, tuple | list):
        return False
    return any(isinstance(own, Mapping) or getattr(own, "ndim", 0) > 1 for own in members)


class _Reached(Exception):
    """Ends a pass at a layer, with the number of dimensions of its input."""


def _check_has_rows(network: nn.Module, x: Inputs) -> None:
    """A convolution takes a lone image too, whose channels would then be taken for rows."""
    shape = first(x).shape
    if len(shape) not in (3, 4):
        return
    kind = nn.Conv2d if len(shape) == 3 else nn.Conv3d
    layers = (own for own in unwrapped(network).modules() if isinstance(own, kind))
    if getattr(next(layers, None), "in_channels", None) != shape[0]:
        return

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Reached(inputs[0].ndim)

    twin = replica(network)
    next(own for own in twin.modules() if isinstance(own, kind)).register_forward_pre_hook(stop)
    try:
        with torch.no_grad():
            call(twin, moved(x, anchor_of(network)))
    except _Reached as reached:
        if reached.args[0] == len(shape):
            raise ValueError(
                f"x has shape {list(shape)}, with no axis of rows; for one image, pass x[None]"
            ) from None


def nonempty(loader: Iterable[object]) -> Iterator[object]:
    """The loader's batches, or an error if it has none."""
    empty = True
    for batch in loader:
        empty = False
        yield batch
    if empty:
        raise ValueError("the loader gives no batches")


def pairs(loader: Iterable[object]) -> Iterator[Batch]:
    """A loader's batches as (x, y). A dict batch holds y under "labels" or "label"."""
    for batch in nonempty(loader):
        x, y = split(batch)
        if y is None:
            raise ValueError(
                "each batch must be a pair (x, y) or a dict with 'labels'; "
                f"got a {type(batch).__name__} without them. For tensors, pass both x and y"
            )
        yield x, usable(as_tensor(y))


def split(batch: Any, network: nn.Module | None = None) -> tuple[Inputs, Any]:
    """The inputs, and the targets or None. The last of several items is the target.

    Where targets are optional, pass the `network`: if it needs every item, none is a target.
    """
    if isinstance(batch, list | tuple):
        items = tuple(map(_uncollated, batch))
        if len(items) == 1:
            return items[0], None
        if (
            isinstance(items[0], Tensor)
            and network is not None
            and _n_required(network) == len(items)
        ):
            return items, None
        return items[0] if len(items) == 2 else items[:-1], batch[-1]
    if not isinstance(batch, Mapping):
        return batch, None
    x = {name: _uncollated(part) for name, part in batch.items()}
    return x, x.pop("labels" if "labels" in x else "label", None)


def _uncollated(part: Inputs) -> Inputs:
    """A DataLoader turns each tuple of tensors into a list."""
    if isinstance(part, Mapping):
        return {name: _uncollated(member) for name, member in part.items()}
    if isinstance(part, list | tuple):
        members = tuple(map(_uncollated, part))
        if all(isinstance(member, Tensor | Mapping | tuple) for member in members):
            return members
    return part
