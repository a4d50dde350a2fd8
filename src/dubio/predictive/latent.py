"""A Gaussian belief about a network's output, as GPs and Laplace's method give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from dubio._base.grid import Grid
from dubio.predictive.base import widened


@dataclass(frozen=True, eq=False)
class Latent:
    """output = mean + mixing @ (std * noise), with standard normal noise.

    `mean` and `std` are `[N, P]`, or `[S, N, P]` for several beliefs. `mixing` is None, `[P, P]`,
    or has the shape of `mean` and one more P. `sample_joint(n)` draws `[n, N, P]` whole functions.
    With a `grid`, each of these rows is one position of a map.
    """

    mean: Tensor
    std: Tensor
    mixing: Tensor | None = None
    sample_joint: Callable[[int], Tensor] | None = None
    grid: Grid | None = None

    @property
    def variance(self) -> Tensor:
        return self._mixed(self.std.square(), 2)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        per_row = self.mixing is not None and self.mixing.ndim > 2 and self.mixing.shape[-3] > 1
        mixing = (
            self.mixing[..., rows, :, :] if self.mixing is not None and per_row else self.mixing
        )
        return type(self)(self.mean[..., rows, :], self.std[..., rows, :], mixing)

    def each_output(self) -> Self:
        """With a row for each output of each row, `[S, N * P, 1]`."""
        return type(self)(
            self.mean.flatten(1)[..., None], self.variance.sqrt().flatten(1)[..., None]
        )

    def double(self) -> Self:
        mixing = None if self.mixing is None else widened(self.mixing)
        return type(self)(widened(self.mean), widened(self.std), mixing)

    def with_opinion_axis(self) -> Self:
        """With the leading axis."""
        if self.mean.ndim == 3:
            return self
        return replace(self, mean=self.mean[None], std=self.std[None])

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Along the rows."""
        mixing = parts[0].mixing
        if mixing is not None and mixing.ndim > 2 and mixing.shape[-3] == parts[0].mean.shape[-2]:
            mixing = torch.cat([part.mixing for part in parts if part.mixing is not None], -3)
        mean = torch.cat([part.mean for part in parts], -2)
        grid = parts[0].grid
        if grid is not None:
            grid = replace(grid, shape=(mean.shape[-2] // grid.n_positions, *grid.shape[1:]))
        return cls(mean, torch.cat([part.std for part in parts], -2), mixing, grid=grid)

    def at(self, noise: Tensor) -> Tensor:
        """`[draws, S, N, P]`, from noise that broadcasts to that shape."""
        return self.mean + self._mixed(self.std * noise, 1)

    def draws(self, count: int) -> Tensor:
        """About `count` outputs, `[draws * S, N, P]`. Rows get the same evenly spread noise."""
        opinions, _, size = self.mean.shape
        each = max(count // opinions // 2, 1) * 2
        noise = even_noise(each * opinions, size).view(opinions, each, 1, size).transpose(0, 1)
        return self.at(noise.to(self.mean)).flatten(0, 1)

    def _mixed(self, values: Tensor, power: int) -> Tensor:
        if self.mixing is None:
            return values
        return torch.einsum("...ij,...j->...i", self.mixing**power, values)


@cache
def even_noise(n: int, size: int) -> Tensor:
    """`[n, size]` standard normal points in mirrored pairs, with exactly unit variance."""
    if size == 1:
        uniform = (torch.arange(n // 2, dtype=torch.float64)[:, None] + 0.5) / n
    else:
        sobol = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
        uniform = sobol.draw(n // 2, dtype=torch.float64).clamp(1e-6, 1 - 1e-6)
    half = torch.special.ndtri(uniform)
    half = half / half.square().mean(0).sqrt()
    return torch.stack([half, -half], 1).flatten(0, 1)
