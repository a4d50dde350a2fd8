"""Dropout that stays on at prediction (Gal and Ghahramani 2016)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from dubio._base import batches
from dubio.nn import context
from dubio.nn.context import Draws
from dubio.nn.modes import in_mode
from dubio.nn.roles import RandomLayer, Wrapper
from dubio.storage import storable

_SELU_FLOOR = -1.7580993408473766


class MCDropout(RandomLayer):
    """Drops a share `p` of its inputs, in training and at prediction alike."""

    def __init__(self, p: float = 0.1) -> None:
        if not 0 < p < 1:
            raise ValueError(f"p must lie between 0 and 1; got {p!r}")
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        draws = context.current().draws
        return functional.dropout(x, self.p) if draws is None else _drop(draws, x, self.p)

    def extra_repr(self) -> str:
        return f"p={self.p}"


@storable("wrapper.dropout")
class WithDropout(RandomLayer, Wrapper):
    """A network whose own dropout, of whatever kind, is on at prediction."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: batches.Inputs) -> Tensor:
        draws = context.current().draws
        if draws is None:
            return batches.call(self.network, x)
        with in_mode(self.network, training=True), _SharedMasks(draws):
            for layer in self.network.modules():
                # Layers with buffers, batch normalisation above all, would update them.
                if list(layer.buffers(recurse=False)) and not any(layer.children()):
                    layer.training = False
            output = batches.call(self.network, x)
        recurrent = any(isinstance(m, nn.RNNBase) and m.dropout for m in self.network.modules())
        if not draws.calls and not recurrent:
            raise ValueError(
                "the network ran no dropout, so every draw would agree and claim certainty; "
                "use dubio.laplace, or train it with dropout"
            )
        return output


def _drop(
    draws: Draws, input: Tensor, p: float = 0.5, *_: bool, channels: bool = False, **__: bool
) -> Tensor:
    if p == 0:
        return input
    shape = torch.Size([*input.shape[:2], *[1] * (input.ndim - 2)]) if channels else input.shape
    return input * ((draws.uniform(shape, input) >= p) / max(1 - p, 1e-12)).to(input.dtype)


def _drop_alpha(draws: Draws, input: Tensor, p: float = 0.5, *_: bool, **__: bool) -> Tensor:
    """Dropout that keeps the mean and variance of SELU activations (Klambauer et al. 2017)."""
    if p == 0:
        return input
    dropped = input.where(draws.uniform(input.shape, input) >= p, _SELU_FLOOR)
    return (dropped - p * _SELU_FLOOR) / ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** 0.5


def _attend(
    draws: Draws,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        boolean = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -torch.inf) if boolean else scores + attn_mask
    return _drop(draws, scores.softmax(-1).nan_to_num(), dropout_p) @ value


class _SharedMasks(TorchFunctionMode):
    """Replaces torch's dropout functions by ones whose masks all rows share."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        by_channel = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
        self.replacements: dict[object, Callable[..., Tensor]] = {
            **dict.fromkeys([functional.dropout, torch.dropout], partial(_drop, draws)),
            **dict.fromkeys(by_channel, partial(_drop, draws, channels=True)),
            functional.alpha_dropout: partial(_drop_alpha, draws),
            functional.scaled_dot_product_attention: partial(_attend, draws),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.multi_head_attention_forward:
            with self:  # A mode is off inside the function that it handles, unless entered again.
                return redispatch_function(func, types, args, kwargs or {})
        return self.replacements.get(func, func)(*args, **kwargs or {})
