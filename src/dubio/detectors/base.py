"""What every score shares: fitting, a threshold, and saving. Higher scores are stranger."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from dubio import storage
from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.checks import check_finite, check_level
from dubio._base.grid import padded_together
from dubio._base.output import PathLike
from dubio.calibration.conformal import conformal_quantile
from dubio.detectors.reading.features import as_rows
from dubio.detectors.reading.fingerprint import check_fingerprint, fingerprint
from dubio.storage import storable

Data = Inputs | Iterable[object]
Fitted = TypeVar("Fitted")

BATCH_ROWS = 256  # More in a pass are quicker, and take more memory.


class BaseDetector(ABC, Generic[Fitted]):
    """`network` may be None, and the inputs are then features, or logits, already.

    All that `fit` learns is one frozen value, which scoring only reads, so threads can share it.
    """

    saved_options: ClassVar[tuple[str, ...]] = ()  # The constructor's keywords.

    def __init__(self, network: nn.Module | None = None) -> None:
        if network is not None and not isinstance(network, nn.Module):
            raise TypeError(
                f"network must be an nn.Module, or None; got a {type(network).__name__}. "
                "Features go to fit"
            )
        self.network = network
        self._fitted: Fitted | None = None
        self._threshold: float | None = None
        self._of_positions: BaseDetector[Fitted] | None = None

    @abstractmethod
    def _fit(self, data: Data, y: TensorLike | None) -> Fitted: ...

    @abstractmethod
    def _score(self, x: Inputs) -> Tensor: ...

    @abstractmethod
    def _score_map(self, x: Inputs) -> Tensor: ...

    def fit(self, data: Data, y: TensorLike | None = None) -> Self:
        """Learn what is usual from a loader of `(x, y)` or `x`, or from arrays, in one pass.

        Any threshold is dropped, because it belonged to the earlier scores.
        """
        # Tensors that are made in inference mode could never enter a gradient.
        with torch.inference_mode(False), torch.no_grad():
            self._fitted = self._fit(data, y)
        self._threshold = None
        return self

    def score(self, x: Inputs) -> Tensor:
        """`[N]`, higher for stranger inputs. `x` may be a DataLoader."""
        return torch.cat(self._in_batches(self._score, x, in_pieces=self._reads_maps()))

    def score_map(self, x: Inputs) -> Tensor:
        """A score for each pixel or token, such as `[N, H, W]`, if the network answers for each.

        Maps of unequal size are filled out with NaN.
        """
        return padded_together(self._in_batches(self._score_map, x, in_pieces=True))

    def _reads_maps(self) -> bool:
        """Whether the network may give maps, of which few fit in memory at once."""
        return False

    @torch.no_grad()
    def _in_batches(
        self, score: Callable[[Inputs], Tensor], x: Inputs, *, in_pieces: bool
    ) -> list[Tensor]:
        parts = batches.chunks(x, BATCH_ROWS, self.network)
        if in_pieces:
            parts = (piece for part in parts for piece in batches.image_pieces(part))
        scores = [score(part) for part in parts]
        worst = torch.cat([as_rows(own).sum(1) for own in scores])
        check_finite("the score (look for NaN in x)", worst)
        return scores

    def calibrate(self, x: Inputs, false_alarm_rate: float = 0.05) -> Self:
        """Set `threshold` from usual inputs that `fit` never saw."""
        rate = check_level(false_alarm_rate, "false_alarm_rate")
        scores = self.score(x).double()
        threshold = float(conformal_quantile(scores, torch.ones_like(scores), 1 - rate))
        if threshold == math.inf:
            needed = math.ceil(1 / rate - 1)
            raise ValueError(
                f"a false-alarm rate of {rate} needs {needed} inputs; got {len(scores)}"
            )
        self._threshold = threshold
        return self

    @property
    def threshold(self) -> float:
        """The score above which `flag` marks an input. `calibrate` sets it."""
        if self._threshold is None:
            raise RuntimeError(f"call calibrate on this {type(self).__name__} first")
        return self._threshold

    def flag(self, x: Inputs) -> Tensor:
        """Whether each input scores above the threshold, as `[N]` booleans."""
        return self.score(x) > self.threshold

    def save(self, path: PathLike) -> None:
        """The network is not saved: pass the trained one to `dubio.load`, which checks it."""
        storage.write(path, self._saved())

    def _saved(self) -> "SavedDetector[Fitted]":
        kind = storage.nearest_storable(type(self))
        return SavedDetector(
            kind=kind,
            options={name: getattr(self, name) for name in kind.saved_options},
            fitted=self._fitted,
            threshold=self._threshold,
            needs_network=self.network is not None,
            fingerprint=None if self.network is None else fingerprint(self.network),
            of_positions=None if self._of_positions is None else self._of_positions._saved(),
        )

    def _learned(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError(f"call fit on this {type(self).__name__} first")
        return self._fitted


@storable("saved_detector")
@dataclass(frozen=True, eq=False)
class SavedDetector(Generic[Fitted]):
    kind: type[BaseDetector[Fitted]]
    options: dict[str, object]
    fitted: Fitted | None
    threshold: float | None
    needs_network: bool
    fingerprint: Tensor | None
    of_positions: "SavedDetector[Fitted] | None"

    def restore(self, network: nn.Module | None) -> BaseDetector[Fitted]:
        if self.needs_network and network is None:
            raise ValueError("it scores a network's features: pass that network as network=")
        if network is not None and self.fingerprint is not None:
            check_fingerprint(network, self.fingerprint)
        detector = self.kind(network, **self.options)
        detector._fitted = self.fitted
        detector._threshold = self.threshold
        if self.of_positions is not None:
            detector._of_positions = self.of_positions.restore(None)
        return detector


def check_count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)
