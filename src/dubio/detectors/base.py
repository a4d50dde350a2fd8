"""Scores of how strange an input is to a trained network. Higher is stranger."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio import storage
from dubio._base import batches
from dubio._base.checks import as_tensor, check_finite, check_level
from dubio._base.neighbours import nearest
from dubio._base.output import PathLike
from dubio._base.randomness import new_generator
from dubio.calibration.conformal import conformal_quantile
from dubio.inference.features import last_linear, run, second_convolution, watching
from dubio.storage import storable

_BATCH = 256


class Detector(ABC):
    """`network` may be None, and the inputs are then features, or logits, already.

    Features are the outputs of the named `layers`, averaged over tokens, or as each channel's mean,
    spread and mean sign over space. The default is the input of the last linear layer.
    """

    looks_early = False

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self.network = network
        self.layers = [layers] if isinstance(layers, str) else layers and list(layers)
        self.options = options
        self.state: dict[str, Any] = {}

    def fit(self, data: Any, y: Any = None) -> Self:
        """Learn what is usual from a loader of `(x, y)` or `x`, or from arrays, in one pass."""
        return self

    @abstractmethod
    def _score(self, x: batches.Inputs) -> Tensor: ...

    def score(self, x: batches.Inputs) -> Tensor:
        """`[N]`. `x` may be a DataLoader."""
        with torch.no_grad():
            scores = torch.cat([self._score(part) for part in batches.chunks(x, _BATCH)])
        check_finite("the score (look for NaN in x)", scores)
        return scores

    def calibrate(self, x: batches.Inputs, false_alarm_rate: float = 0.05) -> Self:
        """Set `threshold` from usual inputs that `fit` never saw."""
        rate, scores = check_level(false_alarm_rate, "false_alarm_rate"), self.score(x).double()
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
        saved = SavedDetector(
            storage.nearest_storable(type(self)), options, self.state, self.network is not None
        )
        storage.write(path, saved)

    def _learned(self, name: str, step: str = "fit") -> Any:
        if name not in self.state:
            raise RuntimeError(f"call {step} on this {type(self).__name__} first")
        return self.state[name]

    def _logits(self, x: batches.Inputs) -> Tensor:
        logits = (as_tensor(x) if self.network is None else run(self.network, x)).double()
        logits = logits.reshape(len(logits), -1)
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def _features(self, x: batches.Inputs) -> list[Tensor]:
        if self.network is None:
            return [as_tensor(x).flatten(1)]
        if not self.layers and "inputs_of" not in self.state:
            early = second_convolution(self.network, x) if self.looks_early else []
            self.state["inputs_of"] = [*early, last_linear(self.network, x)]
        layers = [
            self.network.get_submodule(name) for name in self.layers or self.state["inputs_of"]
        ]

        def keep(first: Tensor, output: Any) -> Tensor:
            return _pooled(batches.output_of(output) if self.layers else first, x)

        # Pooled at once, before a later layer can overwrite them in place.
        with watching(layers, keep) as calls:
            run(self.network, x)
        seen = {layer: features for layer, features, _ in calls}
        return [seen[layer] for layer in layers]

    def _batches(self, data: Any, y: Any) -> Iterator[tuple[list[Tensor], Tensor]]:
        if hasattr(data, "shape") or y is not None:
            labels = torch.zeros(batches.count(data)) if y is None else _positions(y)
            data = zip(batches.chunks(data, _BATCH), labels.split(_BATCH), strict=True)
        for batch in data:
            x, labels = batches.split(batch)
            with torch.no_grad():
                features = self._features(x)
            labels = (
                features[0].new_zeros(len(features[0])) if labels is None else as_tensor(labels)
            )
            if labels.is_floating_point() and (labels != labels.round()).any():
                labels = torch.zeros_like(features[0][:, 0])  # A regression has no classes.
            yield features, labels.reshape(len(features[0])).to(features[0].device, torch.long)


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


@storable("detector.max_softmax")
class MaxSoftmax(Detector):
    """One minus the largest class probability (Hendrycks and Gimpel 2017)."""

    def _score(self, x: batches.Inputs) -> Tensor:
        return -self._logits(x).log_softmax(1).amax(1).expm1()


@storable("detector.energy")
class Energy(Detector):
    """Minus the log-sum-exp of the logits (Liu et al. 2020)."""

    def _score(self, x: batches.Inputs) -> Tensor:
        return -self._logits(x).logsumexp(1)


@storable("detector.nearest_neighbours")
class NearestNeighbours(Detector):
    """The distance to the `k`-th nearest of `max_rows` training features (Sun et al. 2022)."""

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        layers: Any = None,
        k: int = 10,
        normalise: bool = True,
        max_rows: int = 50_000,
    ) -> None:
        super().__init__(network, layers=layers, k=k, normalise=normalise, max_rows=max_rows)

    def _joined(self, features: list[Tensor]) -> Tensor:
        unit = self.options["normalise"]
        return torch.cat(
            [functional.normalize(f.double()) if unit else f.double() for f in features], 1
        )

    def fit(self, data: Any, y: Any = None) -> Self:
        generator, limit = new_generator(0), self.options["max_rows"]
        rows: list[Tensor] = []
        lots: list[Tensor] = []

        def thin() -> None:
            best = torch.cat(lots).topk(min(limit, sum(map(len, lots))))
            rows[:], lots[:] = [torch.cat(rows)[best.indices]], [best.values]

        for features, _ in self._batches(data, y):
            rows.append(self._joined(features))
            lots.append(torch.rand(len(rows[-1]), generator=generator))
            if sum(map(len, lots)) > 2 * limit:
                thin()
        thin()
        centre = rows[0].mean(0)
        self.state |= {"centre": centre, "points": (rows[0] - centre).float()}
        return self

    def _score(self, x: batches.Inputs) -> Tensor:
        points, queries = self._learned("points"), self._joined(self._features(x))
        queries, k = queries - self.state["centre"].to(queries), min(self.options["k"], len(points))
        return nearest(queries, points.to(queries.device), k)[0][:, -1].sqrt()


def _positions(y: Any) -> Tensor:
    if isinstance(y, Tensor):
        return y
    labels = np.asarray(y)
    return as_tensor(
        labels if labels.dtype.kind == "f" else np.unique(labels, return_inverse=True)[1]
    )


def _pooled(features: Tensor, x: batches.Inputs) -> Tensor:
    if features.ndim == 2:
        return features.clone()
    if features.ndim > 3:
        space = list(range(2, features.ndim))
        mean = features.mean(space)
        if features.shape[2:].numel() == 1:
            return mean
        # Small noise barely moves the other two, but switches on units that were off.
        signs = features.sign().mean(space)
        variance = features.square().mean(space) - mean.square()
        return torch.cat([mean, variance.clamp(min=1e-12).sqrt(), signs], 1)
    mask = x.get("attention_mask") if hasattr(x, "get") else None
    if mask is None or mask.shape != features.shape[:2]:
        return features.mean(1)
    weights = mask.to(features)[..., None]
    return (features * weights).sum(1) / weights.sum(1)
