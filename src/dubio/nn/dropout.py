"""Dropout that stays on at prediction (Gal and Ghahramani 2016)."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from dubio._base import batches
from dubio.nn import context, switches
from dubio.nn.context import Draws
from dubio.nn.roles import RandomLayer, Wrapper
from dubio.storage import storable

_SELU_FLOOR = -1.7580993408473766
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# A recurrent kernel's start, weights, bias, layers, p, mode, directions and `batch_first`.
_Recurrence = tuple[Tensor | list[Tensor], list[Tensor], bool, int, float, bool, bool, bool]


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
        self._forced = False

    def switch_on(self, x: batches.Inputs, draws: Draws) -> None:
        """Called on a replica before its first pass, because it sets modes for good."""
        self._forced = switches.switch_on(self.network, x)
        if any(isinstance(layer, nn.RNNBase) and layer.dropout for layer in self.modules()):
            draws.vectorised = False  # torch's recurrent kernels do not work under vmap.

    def forward(self, x: batches.Inputs) -> Tensor:
        draws = context.current().draws
        if draws is None:
            return batches.call(self.network, x)
        with _SharedMasks(draws, self._forced) as masks:
            output = batches.call(self.network, x)
        if not draws.calls and not masks.random and draws.n_rows:
            cause = "calls dropout only with training=False" if masks.off else "ran no dropout"
            raise ValueError(
                f"the network {cause}, so every draw would agree and claim certainty; use "
                "dubio.laplace, or train it with dropout that follows the network's mode"
            )
        return output


def _drop(
    draws: Draws, values: Tensor, p: float, channels: bool = False, alpha: bool = False
) -> Tensor:
    """`alpha` keeps the mean and variance of SELU activations (Klambauer et al. 2017)."""
    if p == 0:
        return values
    values = values if values.is_floating_point() else values.float()
    shape = torch.Size([*values.shape[:2], *[1] * (values.ndim - 2)]) if channels else values.shape
    kept = draws.uniform(shape, values) >= p
    if not alpha:
        return values * (kept / max(1 - p, 1e-12)).to(values.dtype)
    dropped = values.where(kept, _SELU_FLOOR)
    return (dropped - p * _SELU_FLOOR) / ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** 0.5


def _recur(
    draws: Draws, kernel: Callable[..., tuple[Tensor, ...]], *args: object
) -> tuple[Tensor, ...]:
    """A recurrent kernel, run one layer at a time with shared masks between the layers."""
    packed = not isinstance(args[3], bool)
    # A packed sequence has its batch sizes second, and has no `batch_first` at the end.
    values, *batch_sizes = cast(Sequence[Tensor], args[: 1 + packed])
    start, weights, bias, n_layers, p, _, both_ways, *batch_first = cast(
        _Recurrence, args[1 + packed :]
    )
    if not p or n_layers == 1:
        return kernel(*args)
    size = len(weights) // n_layers
    ends = []
    for layer in range(n_layers):
        if layer:
            values = values * _sequence_mask(draws, values, p, batch_sizes, any(batch_first))
        if isinstance(start, Tensor):
            state: Tensor | list[Tensor] = start.chunk(n_layers)[layer]
        else:
            state = [part.chunk(n_layers)[layer] for part in start]
        own = weights[layer * size : (layer + 1) * size]
        options = (bias, 1, 0.0, False, both_ways, *batch_first)
        values, *end = kernel(values, *batch_sizes, state, own, *options)
        ends.append(end)
    return values, *(torch.cat(parts) for parts in zip(*ends, strict=True))


def _sequence_mask(
    draws: Draws, values: Tensor, p: float, batch_sizes: Sequence[Tensor], batch_first: bool
) -> Tensor:
    """One mask for each time step, in the layout of `values`."""
    steps = len(batch_sizes[0]) if batch_sizes else values.shape[int(batch_first)]
    ones = values.new_ones(()).expand(max(draws.n_rows, 1), steps, values.shape[-1])
    mask = _drop(draws, ones, p)[0]
    if batch_sizes:
        return mask.repeat_interleave(batch_sizes[0].to(mask.device), 0)
    return mask if batch_first else mask[:, None]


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

    def __init__(self, draws: Draws, forced: bool) -> None:
        super().__init__()
        self.draws = draws
        self.forced = forced
        self.off = self.random = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        keywords = dict(kwargs or {})
        if func is functional.multi_head_attention_forward:
            with self:  # A mode is off inside the function that it handles, unless entered again.
                return redispatch_function(func, types, args, keywords)
        replacement: Callable[..., object] = func
        if func in switches.DROPOUTS:
            replacement = partial(self._dropout, func)
        elif func is functional.scaled_dot_product_attention:
            replacement = partial(_attend, self.draws)
        elif func in _RECURRENT:
            replacement = partial(_recur, self.draws, cast(Callable[..., tuple[Tensor]], func))
        self.random |= switches.is_random(func)  # A dropout layer may draw its own mask.
        return replacement(*args, **keywords)

    def _dropout(self, func: object, *args: object, **kwargs: object) -> Tensor:
        values, p, training = switches.dropout_arguments(args, kwargs)
        if not training and not self.forced:
            self.off |= p > 0
            return values
        dropped = _drop(self.draws, values, p, *switches.DROPOUTS[func])
        # Its caller ignores the result. Under vmap this fails, and the draws then run in a loop.
        return values.copy_(dropped) if func is torch.dropout_ else dropped
