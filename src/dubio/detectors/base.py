"""What every score shares: fitting, a threshold, and saving. Higher scores are stranger."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio import storage
from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor, check_finite, check_level
from dubio._base.linalg import in_float64, off_mps
from dubio._base.output import PathLike
from dubio.calibration.conformal import conformal_quantile
from dubio.detectors.features import read_features
from dubio.inference.probing import last_linear, names_in_order, run
from dubio.storage import storable

Data = batches.Inputs | Iterable[object]
Layers = str | Sequence[str] | None

_BATCH = 256  # Rows in a pass: more are quicker, and take more memory.


class Detector(ABC):
    """`network` may be None, and the inputs are then features, or logits, already.

    Features are the outputs of the named `layers`, averaged over tokens, or as each channel's mean,
    spread and mean sign over space. The default is the input of the last linear layer.
    """

    looks_early = False

    def __init__(
        self, network: nn.Module | None = None, *, layers: Layers = None, **options: Any
    ) -> None:
        self.network = network
        names = [layers] if isinstance(layers, str) else layers
        self.layers = list(names) if names else None
        self.options = options
        self.state: dict[str, Any] = {}

    def fit(self, data: Data, y: TensorLike | None = None) -> Self:
        """Learn what is usual from a loader of `(x, y)` or `x`, or from arrays, in one pass."""
        return self

    @abstractmethod
    def _score(self, x: batches.Inputs) -> Tensor: ...

    def score(self, x: batches.Inputs) -> Tensor:
        """`[N]`. `x` may be a DataLoader."""
        with torch.no_grad():
            parts = batches.chunks(x, _BATCH, self.network)
            scores = torch.cat([self._score(part) for part in parts])
        check_finite("the score (look for NaN in x)", scores)
        return scores

    def calibrate(self, x: batches.Inputs, false_alarm_rate: float = 0.05) -> Self:
        """Set `threshold` from usual inputs that `fit` never saw."""
        rate = check_level(false_alarm_rate, "false_alarm_rate")
        scores = self.score(x).double()
        threshold = float(conformal_quantile(scores, torch.ones_like(scores), 1 - rate))
        if threshold == math.inf:
            needed = math.ceil(1 / rate - 1)
            raise ValueError(
                f"a false-alarm rate of {rate} needs {needed} inputs; got {len(scores)}"
            )
        self.state["threshold"] = threshold
        return self

    @property
    def threshold(self) -> float:
        return self._learned("threshold", "calibrate")

    def flag(self, x: batches.Inputs) -> Tensor:
        """Whether each input scores above the threshold."""
        return self.score(x) > self.threshold

    def save(self, path: PathLike) -> None:
        """The network is not saved: pass the trained one to `dubio.load`."""
        options = self.options | {"layers": self.layers}
        kind = storage.nearest_storable(type(self))
        storage.write(path, SavedDetector(kind, options, self.state, self.network is not None))

    def _learned(self, name: str, step: str = "fit") -> Any:
        if name not in self.state:
            raise RuntimeError(f"call {step} on this {type(self).__name__} first")
        return self.state[name]

    def _logits(self, x: batches.Inputs) -> Tensor:
        logits = in_float64(_tensor(x) if self.network is None else run(self.network, x))
        logits = logits.reshape(len(logits), -1)
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def _features(self, x: batches.Inputs) -> list[Tensor]:
        if self.network is None:
            return [off_mps(_tensor(x)).flatten(1)]
        if not self.layers and "inputs_of" not in self.state:
            # The second convolution's input is what the first block made.
            early = names_in_order(self.network, x, nn.Conv2d)[1:2] if self.looks_early else []
            self.state["inputs_of"] = [*early, last_linear(self.network, x)]
        names = self.layers or self.state["inputs_of"]
        return read_features(self.network, names, x, outputs=bool(self.layers))

    def _batches(self, data: Any, y: TensorLike | None) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Each batch's features, and its class positions."""
        if hasattr(data, "shape") or y is not None:
            classes = torch.zeros(batches.count(data)) if y is None else _positions(y)
            data = zip(batches.chunks(data, _BATCH), classes.split(_BATCH), strict=True)
        for batch in batches.nonempty(data):
            x, given = batches.split(batch, self.network)
            with torch.no_grad():
                features = self._features(x)
            one_class = features[0].new_zeros(len(features[0]), dtype=torch.long)
            labels = one_class if given is None else as_tensor(given)
            if labels.is_floating_point() and (labels != labels.round()).any():
                labels = one_class  # A regression has no classes.
            yield features, labels.reshape_as(one_class).to(one_class)


@storable("saved_detector")
@dataclass(frozen=True)
class SavedDetector:
    kind: type[Detector]
    options: dict[str, Any]
    state: dict[str, Any]
    needs_network: bool

    def restore(self, network: nn.Module | None) -> Detector:
        if self.needs_network and network is None:
            raise ValueError("it scores a network's features: pass that network as network=")
        detector = self.kind(network, **self.options)
        detector.state = self.state
        return detector


def _tensor(x: batches.Inputs) -> Tensor:
    if isinstance(x, Mapping | tuple):
        raise TypeError("without a network, x must be one tensor of features or logits")
    return batches.first(x)


def _positions(y: TensorLike) -> Tensor:
    if isinstance(y, Tensor) or np.asarray(y).dtype.kind == "f":
        return as_tensor(y)
    return as_tensor(np.unique(np.asarray(y), return_inverse=True)[1])
