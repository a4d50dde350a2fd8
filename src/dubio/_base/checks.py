"""Checks on what users pass in. Each error names the thing, what arrived and the way out."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from dubio._base.arrays import Floats, TensorLike


def as_tensor(values: TensorLike, like: Tensor | None = None) -> Tensor:
    """A tensor from a tensor, array, series or list, with the dtype and device of `like`."""
    if not isinstance(values, Tensor):
        # The copy is writable and has positive strides, which torch insists on.
        values = torch.from_numpy(np.array(values))
    return values if like is None else values.to(like)


def as_array(values: TensorLike) -> Floats:
    return as_tensor(values).detach().cpu().double().numpy()


def as_matrix(x: TensorLike) -> Tensor:
    """`[N, d]`, from that or from `[N]`."""
    rows = as_tensor(x)
    if rows.ndim not in (1, 2):
        raise ValueError(f"x must have shape [N] or [N, inputs]; got {list(rows.shape)}")
    return rows[:, None] if rows.ndim == 1 else rows


def check_level(level: object, name: str = "level") -> float:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.9; got {level!r}")
    return float(level)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"cannot use the device {device!r}: {cause}") from None


def check_finite(name: str, values: Tensor) -> None:
    if values.sum().isfinite():  # Far quicker than looking at each value.
        return
    bad = ~torch.atleast_1d(values).isfinite()
    if bad.any():
        row = int(bad.nonzero()[0, 0])
        raise ValueError(f"{name} has NaN or infinite values, the first in row {row}")


def check_columns(
    wanted: Iterable[object], present: Collection[object], source: str, advice: str = ""
) -> None:
    for name in wanted:
        if name not in present:
            names = [str(column) for column in present]
            close = get_close_matches(str(name), names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {listed(names)}"
            hint = f"{hint}; {advice}" if advice else hint
            raise ValueError(f"column {name!r} is not in {source}; {hint}")


def listed(items: Sequence[object], limit: int = 8) -> str:
    shown = ", ".join(repr(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def readable(value: object) -> str:
    """For people: a number gets four digits, or all its whole ones."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return str(value)


def match_targets(y: Tensor, shape: Sequence[int]) -> Tensor:
    """`y` in exactly this shape. Only axes of length one may differ: nothing broadcasts."""
    if not differ_in_lone_axes(y.shape, shape):
        raise ValueError(f"y has shape {list(y.shape)}, but the predictions have {list(shape)}")
    return y.reshape(tuple(shape))


def differ_in_lone_axes(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether the shapes are the same, but for any axes of length one after the rows."""

    def essential(shape: Sequence[int]) -> list[int]:
        return [*(shape[:1] or [1]), *(size for size in shape[1:] if size != 1)]

    return one == other or essential(one) == essential(other)
