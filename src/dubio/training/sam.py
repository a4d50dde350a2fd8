"""Sharpness-aware minimisation (Foret et al. 2020)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, StateDict


class SAM(Optimizer):
    """Steps `base_optimizer` by the gradient found a distance `rho` uphill.

    `step(closure)` calls the closure twice; it must compute the loss and call `backward`.
    Batch normalisation's running statistics update only the first time.
    """

    def __init__(self, base_optimizer: Optimizer, rho: float = 0.05) -> None:
        if not isinstance(base_optimizer, Optimizer) or not rho >= 0:
            raise ValueError("SAM takes a built optimizer, and a rho of at least zero")
        super().__init__(base_optimizer.param_groups, base_optimizer.defaults)
        self.base = base_optimizer
        self.rho = rho
        self.param_groups, self.state = base_optimizer.param_groups, base_optimizer.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            raise ValueError("SAM needs two gradients, so call step(closure)")
        self.zero_grad()
        with torch.enable_grad():
            loss = closure()
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        with torch.no_grad():
            before = [weight.clone() for weight in weights]
            step = self.rho / (nn.utils.get_total_norm([w.grad for w in weights]) + 1e-12)
            for weight in weights:
                weight.addcmul_(weight.grad, step)
        self.zero_grad()
        try:
            with torch.enable_grad(), _statistics_kept():
                closure()
        finally:
            for weight, value in zip(weights, before, strict=True):
                weight.detach().copy_(value)
        self.base.step()
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.base.load_state_dict(state_dict)
        self.param_groups, self.state = self.base.param_groups, self.base.state


@contextmanager
def _statistics_kept() -> Iterator[None]:
    """An optimizer is not told the network, so its layers are met as they run."""
    saved: dict[Tensor, Tensor] = {}

    def remember(layer: nn.Module, _: object) -> None:
        if getattr(layer, "track_running_stats", False):
            for buffer in layer.buffers(recurse=False):
                saved.setdefault(buffer, buffer.clone())

    try:
        with nn.modules.module.register_module_forward_pre_hook(remember):
            yield
    finally:
        for buffer, value in saved.items():
            buffer.copy_(value)
