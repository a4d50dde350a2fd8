"""Layers whose output is a distribution, and the free tensor that such a layer can read."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partialmethod
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution, Transform
from torch.fx.node import map_aggregate

from dubio.nn import context
from dubio.nn.roles import DistributionLayer
from dubio.predictive.foreign import GAUSSIANS, unwrapped

_Part = TypeVar("_Part")

_KL_DRAWS = 8  # Where the KL has no closed form: more give a steadier gradient, and a slower step.


class VariableLayer(nn.Module):
    """A tensor that ignores its input. `value` is its start, or its size if it starts at zero."""

    def __init__(self, value: int | Sequence[int] | Tensor, *, trainable: bool = True) -> None:
        super().__init__()
        start = value.detach().clone() if isinstance(value, Tensor) else torch.zeros(value)
        self.value = nn.Parameter(start, requires_grad=trainable)

    def forward(self, x: object = None) -> Tensor:
        return self.value


class DistributionLambda(DistributionLayer):
    """Turns its input into a `torch.distributions` object.

    At the end of a network it is the likelihood. Anywhere else, later layers receive a
    reparameterised draw, and each row's KL divergence from `prior`, if given, joins the loss.
    """

    def __init__(
        self, make: Callable[[Tensor], Distribution], *, prior: Distribution | None = None
    ) -> None:
        super().__init__()
        self.make = make
        self.prior = prior

    def forward(self, x: Tensor) -> Tensor | Distribution:
        state = context.current()
        if self in state.terminal:
            return x
        distribution = self.distribution(x)
        if self.prior is not None and state.y is not None:
            state.penalties.append(divergence(distribution, _on(x.device, self.prior)) / len(x))
        kind: type = type(distribution)
        usable = object.__new__(_usable_as_tensor(kind))
        vars(usable).update(vars(distribution), _plain=distribution)
        return usable

    def distribution(self, x: Tensor) -> Distribution:
        with _UNVALIDATED:
            distribution = self.make(x)
        if not isinstance(distribution, Distribution):
            raise TypeError(
                "the function in DistributionLambda must return a torch.distributions object; "
                f"got {type(distribution).__name__}"
            )
        return distribution


def _on(device: torch.device, part: _Part) -> _Part:
    """A distribution is no module, so it stays behind when its network moves."""
    if isinstance(part, Tensor):
        return cast(_Part, part.to(device))
    if isinstance(part, list):
        return cast(_Part, [_on(device, item) for item in part])
    if not isinstance(part, Distribution | Transform):
        return part
    moved = copy.copy(part)
    # A transform and its inverse refer to each other, so that link is left as it is.
    own = {name: _on(device, item) for name, item in vars(part).items() if name != "_inv"}
    vars(moved).update(vars(part) | own)
    return moved


def divergence(posterior: Distribution, prior: Distribution) -> Tensor:
    """The summed KL divergence: closed where torch has it, and otherwise from a few draws."""
    posterior, prior = (unwrapped(getattr(d, "_plain", d)) for d in (posterior, prior))
    if isinstance(prior, distributions.Normal) and isinstance(posterior, GAUSSIANS):
        squares = (posterior.mean - prior.loc).square() + posterior.variance
        cross = squares / (2 * prior.variance) + (torch.pi * 2 * prior.variance).log() / 2
        return cross.sum() - posterior.entropy().sum()  # type: ignore[no-untyped-call]
    if posterior.event_shape == prior.event_shape:
        with suppress(NotImplementedError):
            return distributions.kl_divergence(posterior, prior).sum()
    draws = posterior.rsample((_KL_DRAWS,))
    return (posterior.log_prob(draws).sum() - prior.log_prob(draws).sum()) / len(draws)


class _Unvalidated:
    """torch's checks would stall a GPU, and turn a recoverable NaN into an exception.

    The setting is global, so the last thread to leave restores it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.inside = 0
        self.before = True

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                self.before = (
                    Distribution._validate_args
                )  # There is a public setter, but no getter.
                Distribution.set_default_validate_args(False)
            self.inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                Distribution.set_default_validate_args(self.before)


_UNVALIDATED = _Unvalidated()


def _draw(distribution: Distribution) -> Tensor:
    if not distribution.has_rsample:
        raise TypeError(
            f"{type(distribution).__name__} has no reparameterised draws, so gradients cannot pass "
            "through it; it can only end a network"
        )
    draws = context.current().draws
    if draws is not None:
        inner = unwrapped(distribution)
        like = next(value for value in vars(inner).values() if isinstance(value, Tensor))
        uniform = draws.uniform(inner.batch_shape + inner.event_shape, like)
        if isinstance(inner, GAUSSIANS[1:]):
            return inner.loc + (inner.scale_tril @ torch.special.ndtri(uniform)[..., None])[..., 0]
        with suppress(NotImplementedError):
            return inner.icdf(uniform)
    return distribution.rsample()


class _AsTensor:
    """Where a tensor is needed, a distribution stands for one draw of itself."""

    _plain: Distribution

    @cached_property
    def value(self) -> Tensor:
        return _draw(self._plain)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        args, kwargs = map_aggregate(given, lambda v: v.value if isinstance(v, _AsTensor) else v)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.value, name)

    def expand(self, *args: Any, **kwargs: Any) -> Distribution:
        return self._plain.expand(*args, **kwargs)

    def _on_value(self, name: str, *args: object) -> object:
        return getattr(self.value, name)(*args)


_OPERATORS = "add radd sub rsub mul rmul truediv matmul rmatmul neg pow getitem len"


@cache
def _usable_as_tensor(kind: type) -> type[Distribution]:
    names = (f"__{name}__" for name in _OPERATORS.split())
    operators = {name: partialmethod(_AsTensor._on_value, name) for name in names}
    return type(kind.__name__, (_AsTensor, kind), operators)
