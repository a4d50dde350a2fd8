"""The one pass over the training data: each batch's features and classes, and a sample of rows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.checks import as_tensor
from dubio._base.linalg import in_float64
from dubio._base.randomness import new_generator
from dubio.detectors.base import BATCH_ROWS, Data
from dubio.detectors.logits import for_each_class
from dubio.detectors.reading.features import Reader, Reading
from dubio.detectors.reading.padding import attended, padding_token

# Batches' features are joined up to this many rows. More hide the cost of each small operation,
# and take more memory.
_JOINED_ROWS = 2048
_POSITIONS_PER_MAP = 256


@dataclass(frozen=True, eq=False)
class Batch:
    reader: Reader
    features: list[Tensor]
    logits: Tensor | None
    targets: Tensor | None  # [N, columns]

    def layout(self) -> list[int | None]:
        """Batches can be joined if this is equal."""
        return [None if part is None else part.shape[1] for part in (self.logits, self.targets)]

    def classes(self) -> Tensor | None:
        """`[N]` positions, or None if the targets are missing or are not one class for each row."""
        if self.targets is None:
            return None
        targets = self.targets
        if targets.shape[1] != 1:
            one_hot = (targets >= 0).all() and ((targets.sum(1) - 1).abs() < 0.01).all()
            return targets.argmax(1) if one_hot else None
        labels = targets[:, 0]
        if (labels != labels.round()).any():
            return None
        few_outputs = self.logits is not None and self.logits.shape[1] <= 2
        if few_outputs and (labels.min() < 0 or labels.max() > 1):
            return None  # A regression of whole numbers.
        if labels.min() < 0:
            raise ValueError(f"labels must be class positions from 0; got {int(labels.min())}")
        return labels.long()


def read_batches(
    network: nn.Module | None,
    layers: list[str] | None,
    data: Data,
    y: TensorLike | None,
    *,
    early: bool,
    positions: "Reservoir",
) -> Iterator[Batch]:
    """At least one batch, in float64, and none that is empty. See `Reader.of` for `early`.

    If the network gives maps, `positions` gets some of their features and predicted classes.
    """
    reader = None
    waiting: list[Batch] = []
    n_waiting = 0
    for x, given in _pairs(network, data, y):
        n_rows = batches.count(x)
        if not n_rows:
            continue
        if reader is None:
            reader = Reader.of(network, layers, x, early=early)
            labels = given if isinstance(given, Tensor) else None
            reader = replace(reader, padding=padding_token(network, x, labels))
            read = reader.attach(network, x)
        if reader.head is None:
            features, logits, _ = read(x)
            batch = Batch(reader, features, logits, _targets(given, n_rows))
        else:  # Labels of pixels or tokens give no class to a row.
            pieces = batches.image_pieces(x)
            batch = _joined([_of_maps(reader, read(own), own, positions) for own in pieces])
        if waiting and (n_waiting >= _JOINED_ROWS or batch.layout() != waiting[0].layout()):
            yield _joined(waiting)
            waiting = []
            n_waiting = 0
        waiting.append(batch)
        n_waiting += n_rows
    if not waiting:
        raise ValueError("there are no rows to fit on")
    yield _joined(waiting)


def _of_maps(reader: Reader, reading: Reading, x: Inputs, sample: "Reservoir") -> Batch:
    if (positions := reading.positions) is not None:
        shape = positions.output.shape[:-1]
        draws = torch.rand(shape, generator=sample.generator)
        is_kept = draws * shape[1:].numel() < _POSITIONS_PER_MAP
        if (mask := attended(x, shape, reader.padding)) is not None:
            is_kept &= mask.bool().cpu()
        kept = is_kept.flatten().nonzero()[:, 0].to(positions.output.device)
        features = positions.features.flatten(0, -2)[positions.nearest()[kept]]
        classes = for_each_class(positions.output.flatten(0, -2)[kept]).argmax(1)
        sample.add([in_float64(features), classes])
    return Batch(reader, reading.features, None, None)


def _joined(parts: list[Batch]) -> Batch:
    layers = zip(*(part.features for part in parts), strict=True)
    features = [in_float64(torch.cat(layer)) for layer in layers]

    def rows_of(tensors: Iterable[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return in_float64(torch.cat(present)).to(features[0].device) if present else None

    logits = rows_of(part.logits for part in parts)
    targets = rows_of(part.targets for part in parts)
    return Batch(parts[0].reader, features, logits, targets)


def _targets(given: TensorLike | None, n_rows: int) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(given, Tensor) and np.asarray(given).dtype.kind not in "biuf":
        raise TypeError("a loader's labels must be numbers; for text labels, pass x and y to fit")
    targets = torch.atleast_1d(as_tensor(given))
    if len(targets) != n_rows:
        raise ValueError(f"a batch has {n_rows} inputs and {len(targets)} targets")
    # Labels of pixels or tokens give no class to a row, and might be large.
    return targets.reshape(n_rows, -1)[:, : None if targets.ndim <= 2 else 0]


def _pairs(
    network: nn.Module | None, data: Data, y: TensorLike | None
) -> Iterable[tuple[Inputs, TensorLike | None]]:
    if y is None and not hasattr(data, "shape") and not isinstance(data, Mapping):
        loader = batches.nonempty(cast(Iterable[object], data))
        return (batches.split(batch, network) for batch in loader)
    x = cast(Inputs, data)
    if y is None:
        x, y = batches.split(x)
    if y is None:
        return ((part, None) for part in batches.chunks(x, BATCH_ROWS))
    targets = _numbered(y)
    if len(targets) != batches.count(x):
        raise ValueError(f"x has {batches.count(x)} rows, and y has {len(targets)}")
    return zip(batches.chunks(x, BATCH_ROWS), targets.split(BATCH_ROWS), strict=True)


def _numbered(y: TensorLike) -> Tensor:
    """Labels of any kind, such as text, as positions. Real numbers stay as they are."""
    if isinstance(y, Tensor) or np.asarray(y).dtype.kind == "f":
        return as_tensor(y)
    labels = np.asarray(y)
    return as_tensor(np.unique(labels, return_inverse=True)[1].reshape(labels.shape))


class Reservoir:
    """A uniform sample of rows in one pass (Vitter 1985). A row may have several parts."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.generator = new_generator(0)
        self._first: list[list[Tensor]] = []
        self._full: list[Tensor] = []
        self.n_seen = 0

    def add(self, parts: list[Tensor]) -> None:
        room = max(self.max_rows - self.n_seen, 0)
        if room:
            self._first.append([part[:room] for part in parts])
            self.n_seen += len(self._first[-1][0])
        if len(parts[0]) > room:
            self._replace([part[room:] for part in parts])

    def sample(self) -> list[Tensor]:
        """Each part of at most `max_rows` rows."""
        return self._full or [torch.cat(own) for own in zip(*self._first, strict=True)]

    def _replace(self, parts: list[Tensor]) -> None:
        """The n-th row draws one of n slots, and is kept if the sample has that slot."""
        self._full = self.sample()
        self._first = []
        n_rows = len(parts[0])
        draws = torch.rand(n_rows, generator=self.generator, dtype=torch.float64)
        slots = (draws * (self.n_seen + 1 + torch.arange(n_rows))).long()
        self.n_seen += n_rows
        # Of the rows that drew one slot, the last keeps it.
        kept = (slots < self.max_rows).nonzero()[:, 0]
        taken, which = slots[kept].unique(return_inverse=True)
        winners = torch.zeros_like(taken).scatter_reduce(0, which, kept, "amax")
        for stored, part in zip(self._full, parts, strict=True):
            stored[taken] = part[winners]
