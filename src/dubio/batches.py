"""Inputs as networks take them: a tensor, or a dict or tuple of tensors with the same rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from dubio.checks import as_tensor

Inputs = Any
Batch = tuple[Inputs, Tensor]


def each(x: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    if isinstance(x, Mapping):
        return {name: each(part, change) for name, part in x.items()}
    if isinstance(x, tuple):
        return tuple(each(part, change) for part in x)
    return change(as_tensor(x))


def first(x: Inputs) -> Tensor:
    while isinstance(x, Mapping | tuple):
        x = next(iter(x.values() if isinstance(x, Mapping) else x))
    return x if isinstance(x, Tensor) else as_tensor(x)


def count(x: Inputs) -> int:
    return len(first(x))


def take(x: Inputs, rows: slice | Tensor) -> Inputs:
    return each(x, lambda part: part[rows])


def moved(x: Inputs, like: Tensor) -> Inputs:
    """On the device of `like` and, unless they are whole numbers such as tokens, in its dtype."""
    return each(x, lambda part: part.to(like if part.is_floating_point() else like.device))


def chunks(x: Inputs, size: int) -> Iterator[Inputs]:
    """Consecutive rows of `x`, or the inputs of a DataLoader's batches."""
    if isinstance(x, DataLoader):
        return (batch[0] if isinstance(batch, list | tuple) else _split(batch)[0] for batch in x)
    x = each(x, lambda part: part)
    return (take(x, slice(start, start + size)) for start in range(0, max(count(x), 1), size))


def pairs(loader: Iterable[Any]) -> Iterator[Batch]:
    """A loader's batches as (x, y). A dict batch holds y under "labels" or "label"."""
    for batch in loader:
        x, y = batch if isinstance(batch, list | tuple) and len(batch) == 2 else _split(batch)
        if y is None:
            raise ValueError(
                "each batch must be a pair (x, y) or a dict with 'labels'; "
                f"got a {type(batch).__name__} without them. For tensors, pass both x and y"
            )
        yield x, as_tensor(y)


def _split(batch: Any) -> tuple[Inputs, Any]:
    if not isinstance(batch, Mapping):
        return batch, None
    x = dict(batch)
    return x, x.pop("labels" if "labels" in x else "label", None)
