"""One vector of features for each input, from the layers of a network."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.linalg import for_statistics
from dubio.inference.probing import run


def read_features(
    network: nn.Module, names: Sequence[str], x: batches.Inputs, *, outputs: bool
) -> list[Tensor]:
    """`[N, features]` for each named layer: its pooled input, or its output."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, inputs: tuple[Tensor, ...], output: object) -> None:
        # Pooled at once, before a later layer can overwrite them in place.
        values = batches.output_of(output) if outputs else inputs[0]
        seen[name] = _pooled(for_statistics(values), x)

    run(network, x, {name: partial(keep, name) for name in names})
    return [seen[name] for name in names]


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
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    if not isinstance(mask, Tensor) or mask.shape != features.shape[:2]:
        return features.mean(1)
    weights = mask.to(features)[..., None]
    return (features * weights).sum(1) / weights.sum(1)
