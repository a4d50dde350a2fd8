"""Predictions for runs of rows, as one."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from dubio.predictive.base import Predictive
from dubio.predictive.classification import ClassPredictive
from dubio.predictive.mixture import Mixture
from dubio.predictive.regression import RegressionPredictive

_Same = TypeVar("_Same")


def joined(parts: Sequence[Predictive]) -> Predictive:
    """They must come from one model."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, ClassPredictive):
        return replace(first, logits=torch.cat([p.logits for p in _like(first, parts)], 1))
    assert isinstance(first, RegressionPredictive)
    own = _like(first, parts)
    shares = [
        torch.zeros(p.shape).double() if p.epistemic_share is None else p.epistemic_share
        for p in own
    ]
    mixture: Mixture = _side_by_side([part.mixture for part in own])
    return replace(first, mixture=mixture, epistemic_share=torch.cat(shares))


def _like(first: _Same, parts: Sequence[object]) -> list[_Same]:
    return [part for part in parts if isinstance(part, type(first))]


def _side_by_side(parts: Sequence[Any]) -> Any:
    """Mixtures, or anything inside them. Their tensors have the rows on axis 2."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts), 2)
    if not is_dataclass(first) or isinstance(first, type):
        return first
    names = [field.name for field in fields(first)]
    return replace(first, **{n: _side_by_side([getattr(p, n) for p in parts]) for n in names})
