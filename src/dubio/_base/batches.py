"""Inputs as networks take them: a tensor, or a dict or tuple of tensors with the same rows."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.data import DataLoader

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor
from dubio._base.replicas import replica

# A DataLoader stands only for the whole of the inputs, and `chunks` takes it apart.
Inputs: TypeAlias = TensorLike | Mapping[str, "Inputs"] | tuple["Inputs", ...] | DataLoader[object]
Batch = tuple[Inputs, Tensor]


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


def count(x: Inputs) -> int:
    return len(first(x))


def take(x: Inputs, rows: slice | Tensor) -> Inputs:
    return each(x, lambda part: part[rows])


def anchor_of(network: nn.Module) -> Tensor:
    """A tensor with the device and dtype that the network's inputs need."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def moved(x: Inputs, like: Tensor) -> Inputs:
    """On the device of `like` and, unless they are whole numbers such as tokens, in its dtype."""
    return each(x, lambda part: part.to(like if part.is_floating_point() else like.device))


def call(network: Callable[..., object], x: Inputs) -> Any:
    keywords = _keywords(network, x)
    return output_of(network(**keywords) if keywords else network(x))


def call_with(network: nn.Module, weights: dict[str, Tensor], x: Inputs) -> Any:
    """`call`, in evaluation mode and with these weights in place of the network's own."""
    keywords = _keywords(network, x)
    return output_of(functional_call(replica(network), weights, () if keywords else (x,), keywords))


def output_of(result: object) -> Any:
    """The logits, if they come among other things, as from Hugging Face and torchvision models."""
    if isinstance(result, Mapping):
        return next((result[key] for key in ("logits", "out") if key in result), None)
    return result[0] if isinstance(result, tuple | list) else result


def _keywords(network: Callable[..., object], x: Inputs) -> dict[str, Inputs]:
    """A dict is spread over the arguments, unless the network wants it whole."""
    if isinstance(x, Mapping):
        signature = inspect.signature(getattr(network, "forward", network))
        with suppress(TypeError):
            signature.bind(**x)
            return dict(x)
    return {}


def chunks(x: Inputs, size: int) -> Iterator[Inputs]:
    """Consecutive rows of `x`, or the inputs of a DataLoader's batches."""
    if isinstance(x, DataLoader):
        return (split(batch)[0] for batch in x)
    x = each(x, lambda part: part)
    return (take(x, slice(start, start + size)) for start in range(0, max(count(x), 1), size))


def pairs(loader: Iterable[object]) -> Iterator[Batch]:
    """A loader's batches as (x, y). A dict batch holds y under "labels" or "label"."""
    for batch in loader:
        x, y = split(batch)
        if y is None:
            raise ValueError(
                "each batch must be a pair (x, y) or a dict with 'labels'; "
                f"got a {type(batch).__name__} without them. For tensors, pass both x and y"
            )
        yield x, as_tensor(y)


def split(batch: Any) -> tuple[Inputs, Any]:
    """The inputs, and the targets or None."""
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if not isinstance(batch, Mapping):
        return batch, None
    x = dict(batch)
    return x, x.pop("labels" if "labels" in x else "label", None)
