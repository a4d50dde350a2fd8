"""A training penalty that tightens each class's features (Wen et al. 2016)."""

import torch
from torch import Tensor, nn

from dubio.nn import context


class CentreLoss(nn.Module):
    """Hands `[N, n_features]` on unchanged, and pulls each row toward its class's learned centre.

    Inside a `Model` the penalty joins the loss by itself. Elsewhere, add `penalty(features, y)`.
    """

    def __init__(self, n_features: int, n_classes: int, *, strength: float = 0.1) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(n_classes, n_features))
        self.strength = strength

    def penalty(self, features: Tensor, y: Tensor) -> Tensor:
        return self.strength * (features - self.centres[y.flatten().long()]).square().mean()

    def forward(self, features: Tensor) -> Tensor:
        state = context.current()
        if state.y is not None:
            state.penalties.append(self.penalty(features, state.y))
        return features
