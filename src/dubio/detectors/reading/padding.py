"""Telling a sentence's tokens from its padding, which would make a score follow its length."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.batches import Inputs
from dubio.predictive.classification import IGNORED


def padding_token(network: nn.Module | None, x: Inputs, labels: Tensor | None = None) -> int | None:
    """The token that ends rows and has no label, or else the first embedding's `padding_idx`."""
    tokens = batches.first(x)
    if network is None or tokens.is_floating_point() or tokens.ndim != 2:
        return None
    if labels is not None and labels.shape == tokens.shape:
        is_ignored = labels.to(tokens.device) == IGNORED
        at_ends = tokens[:, [0, -1]][is_ignored[:, [0, -1]]]
        for token in at_ends.unique().tolist():
            # A token that marks the start or the end comes once in a row.
            if is_ignored[tokens == token].all() and (tokens == token).sum(1).max() > 1:
                return int(token)
    embeddings = (layer for layer in network.modules() if isinstance(layer, nn.Embedding))
    return next((layer.padding_idx for layer in embeddings), None)


def attended(x: Inputs, shape: torch.Size, padding: int | None) -> Tensor | None:
    """Which positions are real, by the inputs' attention mask or else by their tokens."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    if mask is None and padding is not None:
        mask = batches.first(x) != padding
    return mask if isinstance(mask, Tensor) and mask.shape == shape else None


def mean_over_positions(values: Tensor, x: Inputs, padding: int | None) -> Tensor:
    """From `[N, ..., width]` to `[N, width]`."""
    mask = attended(x, values.shape[:-1], padding)
    if mask is None:
        return values.flatten(1, -2).mean(1)
    weights = mask.to(values).flatten(1)[..., None]
    return (values.flatten(1, -2) * weights).sum(1) / weights.sum(1).clamp(min=1)
