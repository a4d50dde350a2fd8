"""The single scores that `Detector` combines, before they are put on one scale."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio.detectors.gaussians import Gaussians, Lengths, Shrinkage
from dubio.detectors.logits import for_each_class
from dubio.detectors.nearest_neighbours import StoredRows
from dubio.detectors.reading.moments import Moments
from dubio.storage import storable

# A later neighbour is less noisy, but in a small class it belongs to another class.
_NEIGHBOUR = 5
_ROWS_PER_NEIGHBOUR = 4


@storable("detector_panel")
@dataclass(frozen=True, eq=False)
class Panel:
    """Scores of the last layer's features, which vote, and each layer's plain distance."""

    classes: list[Gaussians]  # For each layer.
    background: Gaussians | None
    lengths: Lengths | None
    centre: Tensor
    scales: Tensor
    neighbours: StoredRows
    k: int
    reads_logits: bool

    @classmethod
    def of(
        cls,
        moments: list[Moments],
        shrinkages: list[Shrinkage],
        rows: Tensor,
        *,
        lengths: Lengths | None,
        has_classes: bool,
        reads_logits: bool,
    ) -> Self:
        """`rows` is a sample of the last layer's features."""
        last = moments[-1]
        scales = shrinkages[-1].scales if lengths is None else lengths.scales
        rows_per_class = len(rows) // last.n_classes
        return cls(
            classes=[own.classes(layer) for own, layer in zip(shrinkages, moments, strict=True)],
            background=shrinkages[-1].background(last) if has_classes else None,
            lengths=lengths,
            centre=last.mean(),
            scales=scales,
            neighbours=StoredRows.of(_evened(rows, scales, lengths)),
            k=min(max(rows_per_class // _ROWS_PER_NEIGHBOUR, 1), _NEIGHBOUR),
            reads_logits=reads_logits,
        )

    def __call__(self, features: list[Tensor], logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """The votes, `[N, scores]`, and the plain distances, `[N, layers]`."""
        squares = [own.distance(part) for own, part in zip(self.classes, features, strict=True)]
        distances = torch.stack(squares, 1).sqrt()
        last = features[-1]
        length = 1.0 if self.lengths is None else self.lengths(last)
        votes = [
            distances[:, -1] / length,  # Mueller and Hein 2025
            self.neighbours.distance(_evened(last, self.scales, self.lengths), self.k),  # Sun 2022
        ]
        if self.background is not None:
            votes.append(squares[-1] - self.background.distance(last))  # Ren et al. 2021
        if self.reads_logits and logits is not None:
            votes.append(-self._boundary_distance(last, for_each_class(logits)))
        return torch.stack(votes, 1), distances

    def _boundary_distance(self, features: Tensor, logits: Tensor) -> Tensor:
        """The top logit's mean lead, over the distance from the centre (after Liu and Qin 2024).

        A network is surer of its training rows than of new ones. That drives their probabilities
        to one and their spread to nothing, but it moves this ratio little.
        """
        lead = logits.amax(1) - logits.mean(1)
        offsets = (features - self.centre.to(features)) / self.scales.to(features)
        return lead / offsets.norm(dim=1).clamp(min=1e-12)


def _evened(features: Tensor, scales: Tensor, lengths: Lengths | None) -> Tensor:
    scaled = features / scales.to(features)
    return scaled if lengths is None else scaled / lengths(features)[:, None]
