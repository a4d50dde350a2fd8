"""Several predictions as one: of successive rows, or of the same rows by several members."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from dubio._base.chunks import needed_for_any, rows_where
from dubio._base.grid import padded_together
from dubio.predictive.base import Predictive
from dubio.predictive.classification import ClassPredictive
from dubio.predictive.mixture import Mixture
from dubio.predictive.regression import RegressionPredictive

_Same = TypeVar("_Same")
_MAX_KEPT_BYTES = 1 << 27


def joined(parts: Sequence[Predictive]) -> Predictive:
    """Predictions of successive rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    marks = [part.is_forecast for part in parts if part.is_forecast is not None]
    parts = _with_same_opinions(parts)
    first = replace(parts[0], is_forecast=torch.cat(marks) if marks else None)
    if isinstance(first, ClassPredictive):
        return _joined_classes([first, *_like(first, parts[1:])])
    assert isinstance(first, RegressionPredictive)
    own = _like(first, parts)
    n_components = max(part.mixture.log_weights.shape[1] for part in own)
    mixture = _concatenated([_with_components(part.mixture, n_components) for part in own], axis=2)
    epistemic = torch.cat([_or_zeros(part.epistemic_share, part) for part in own])
    guessed = torch.cat([_or_zeros(part.guessed_share, part) for part in own])
    return replace(first, mixture=mixture, epistemic_share=epistemic, guessed_share=guessed)


def joined_maps(parts: Iterable[Predictive]) -> Predictive:
    """Maps of successive rows, whose opinions are merged once they would take too much memory."""
    kept: list[Predictive] = []
    n_bytes = 0
    for part in parts:
        kept.append(part)
        n_bytes += _size_of(part)
        if n_bytes > _MAX_KEPT_BYTES:
            kept = [own.merged() for own in kept]
    first = kept[0]
    if isinstance(first, ClassPredictive):
        classes = _like(first, kept)
        unexplained = [own.unexplained for own in classes if own.unexplained is not None]
        return replace(
            first,
            logits=padded_together([own.logits for own in classes], 1),
            unexplained=padded_together(unexplained) if unexplained else None,
        )
    assert isinstance(first, RegressionPredictive)
    numbers = _like(first, kept)
    shares = [own.epistemic_share for own in numbers if own.epistemic_share is not None]
    return replace(
        first,
        mixture=_concatenated([own.mixture for own in numbers], 2, padded_together),
        epistemic_share=padded_together(shares) if shares else None,
    )


def _size_of(part: Predictive) -> int:
    if isinstance(part, ClassPredictive):
        return part.logits.nbytes
    assert isinstance(part, RegressionPredictive)
    return 3 * part.mixture.log_weights.nbytes  # Each component has a mean and a scale too.


def pooled(parts: Sequence[Predictive], weights: Sequence[float]) -> Predictive:
    """Each member's opinions, which divide its weight evenly. Disagreement counts as epistemic."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, ClassPredictive):
        logits = [part.logits.double() for part in _like(first, parts)]
        return ClassPredictive(torch.cat(logits), opinion_weights=_divided(weights, logits))
    assert isinstance(first, RegressionPredictive)
    own = _like(first, parts)
    n_components = max(part.mixture.log_weights.shape[1] for part in own)
    mixtures = [_with_components(part.mixture, n_components) for part in own]
    opinion_weights = _divided(weights, [mixture.log_weights for mixture in mixtures])
    mixture = replace(_concatenated(mixtures, axis=0), opinion_weights=opinion_weights)
    if all(part.epistemic_share is None for part in own):
        return RegressionPredictive(mixture)
    within = torch.stack(
        [w * m.moments()[1].mean(0) for w, m in zip(weights, mixtures, strict=True)]
    )
    share = (within * torch.stack([_or_zeros(part.epistemic_share, part) for part in own])).sum(
        0
    ) / within.sum(0)
    return RegressionPredictive(mixture, epistemic_share=share)


def _with_same_opinions(parts: Sequence[Predictive]) -> Sequence[Predictive]:
    """The same distributions. Opinions are split until every part's have the same weights."""
    weights = [part.exact_weights() for part in parts]
    first = weights[0]
    if not any(len(own) != len(first) or needed_for_any(own != first) for own in weights[1:]):
        return parts
    edges = [own.cumsum(0) for own in weights]
    cuts = torch.cat([first[:1] * 0, *edges]).sort().values
    widths, middles = cuts[1:] - cuts[:-1], (cuts[1:] + cuts[:-1]) / 2
    kept = rows_where(widths > 1e-12)
    shared, middles = widths[kept], middles[kept]
    split: list[Predictive] = []
    for part, own in zip(parts, edges, strict=True):
        opinions = (middles[:, None] > own).sum(1).clamp(max=len(own) - 1)
        if isinstance(part, ClassPredictive):
            split.append(replace(part, logits=part.logits[opinions], opinion_weights=shared))
        else:
            assert isinstance(part, RegressionPredictive)
            mixture = part.mixture.apply(itemgetter(opinions))
            split.append(replace(part, mixture=replace(mixture, opinion_weights=shared)))
    return split


def _joined_classes(parts: Sequence[ClassPredictive]) -> ClassPredictive:
    def or_zeros(values: Tensor | None, part: ClassPredictive) -> Tensor:
        return (
            torch.zeros_like(part.logits[0, ..., 0], dtype=torch.float64)
            if values is None
            else values
        )

    return replace(
        parts[0],
        logits=torch.cat([part.logits.double() for part in parts], 1),
        unexplained=torch.cat([or_zeros(part.unexplained, part) for part in parts]),
        guessed=torch.cat([or_zeros(part.guessed, part) for part in parts]),
        is_guess=torch.cat([or_zeros(part.is_guess, part).bool() for part in parts]),
    )


def _like(first: _Same, parts: Sequence[object]) -> list[_Same]:
    return [part for part in parts if isinstance(part, type(first))]


def _or_zeros(share: Tensor | None, part: RegressionPredictive) -> Tensor:
    return torch.zeros_like(part.mixture.log_weights[0, 0]) if share is None else share


def _divided(weights: Sequence[float], opinions: Sequence[Tensor]) -> Tensor:
    pairs = zip(weights, map(len, opinions), strict=True)
    shares = [weight / count for weight, count in pairs for _ in range(count)]
    return torch.tensor(shares, dtype=torch.float64)


def _with_components(mixture: Mixture, count: int) -> Mixture:
    """The same distribution. A single component is repeated."""
    if mixture.log_weights.shape[1] == count:
        return mixture
    repeated = mixture.apply(lambda values: values.repeat_interleave(count, 1))
    return replace(repeated, log_weights=repeated.log_weights.log_softmax(1))


def _concatenated(
    mixtures: Sequence[Mixture], axis: int, join: Callable[[list[Tensor], int], Tensor] = torch.cat
) -> Mixture:
    first = mixtures[0]
    names = [name for name, value in vars(first.components).items() if isinstance(value, Tensor)]
    tensors = {n: join([getattr(m.components, n) for m in mixtures], axis) for n in names}
    log_weights = join([mixture.log_weights for mixture in mixtures], axis)
    return replace(first, components=replace(first.components, **tensors), log_weights=log_weights)
