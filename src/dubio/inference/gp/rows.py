"""Checks on the rows that a GP is given."""

from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_matrix, as_tensor, check_finite, match_targets


def training_rows(x: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor]:
    x, y = checked_rows(x, y)
    if len(x) < 2:
        raise ValueError(f"a GP needs at least 2 rows; got {len(x)}")
    return x, y


def checked_rows(x: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor]:
    x = as_matrix(x).detach().double().clone()
    y = as_tensor(y, like=x).detach()
    if y.shape[1:].numel() > 1:
        raise ValueError(
            f"a GP takes one target, and y has shape {list(y.shape)}; fit one for each"
        )
    y = match_targets(y, [len(x)])
    check_finite("x", x)
    check_finite("y", y)
    return x, y


def noise_variances(noise: TensorLike, y: Tensor) -> Tensor:
    """Each row's, from one standard deviation for all rows or one for each."""
    try:
        stds = as_tensor(noise, like=y).detach()
    except TypeError:
        raise ValueError(f"noise must hold standard deviations; got {noise!r}") from None
    if stds.ndim and stds.shape not in (y.shape, (*y.shape, 1)):
        raise ValueError(
            f"noise has shape {list(stds.shape)}; pass one standard deviation, "
            f"or one for each of the {len(y)} rows"
        )
    invalid = ~(stds.isfinite() & (stds > 0))
    if invalid.any():
        raise ValueError(
            "a fixed noise must be a positive standard deviation, however small, and finite; "
            f"got {stds[invalid][0]:g}"
        )
    return stds.flatten().square().expand_as(y)
