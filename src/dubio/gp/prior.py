"""A GP's prior: its mean function, its kernel and, for regression, its noise."""

import copy
import math

import torch
from torch import Tensor, nn

from dubio._base.checks import check_choice
from dubio.kernels import Kernel, Matern

Mean = str | nn.Module
_CELLS_PER_BLOCK = 1 << 17  # More hide Python's overhead, and fewer stay in cache.


class Trend(nn.Module):
    """A constant or a line. Its parameters are of order one whatever the data's units."""

    centre: Tensor
    spread: Tensor
    level: Tensor
    sized_by_data = True

    def __init__(self, kind: str, x: Tensor, y: Tensor) -> None:
        super().__init__()
        check_choice("mean, unless it is a network,", kind, ("zero", "constant", "linear"))
        std = x.std(0, correction=0)
        self.register_buffer("centre", x.mean(0))
        self.register_buffer("spread", std.where(std > 0, 1.0))
        level = torch.stack([y.mean(), y.std(correction=0)])
        self.register_buffer("level", torch.zeros_like(level) if kind == "zero" else level)
        self.offset = nn.Parameter(x.new_zeros(()), requires_grad=kind != "zero")
        self.slopes = nn.Parameter(x.new_zeros(x.shape[1]), requires_grad=kind == "linear")

    def forward(self, x: Tensor) -> Tensor:
        line = self.offset + ((x - self.centre) / self.spread) @ self.slopes
        return self.level[0] + self.level[1] * line


class Prior(nn.Module):
    """Holds copies of the kernel and the mean. `noise` is a fixed standard deviation, or None."""

    scale: Tensor
    # Of the targets' variance. It keeps the covariance of noiseless data invertible.
    min_noise_share = 1e-10
    saved_settings = ("min_noise_share",)

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        kernel: Kernel | None,
        mean: Mean,
        noise: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(kernel, Kernel | None):
            raise TypeError(f"kernel must come from dubio.kernels; got {kernel!r}")
        self.kernel = Matern() if kernel is None else kernel.trainable_copy()
        self.trend = copy.deepcopy(mean) if isinstance(mean, nn.Module) else Trend(mean, x, y)
        self.to(x).eval()
        with torch.no_grad():
            left = (y - self.mean(x)).square().mean()
        self.register_buffer("scale", left.where(left > 0, 1))
        start = (self.scale / 10).log() if noise is None else x.new_tensor(2 * math.log(noise))
        self.log_noise = nn.Parameter(start, requires_grad=noise is None)

    def mean(self, x: Tensor) -> Tensor:
        return self.trend(x).reshape(len(x))

    @property
    def noise_variance(self) -> Tensor:
        return self.floored(self.log_noise.exp())

    def floored(self, noise_variance: Tensor) -> Tensor:
        return noise_variance + self.min_noise_share * self.scale

    def covariance(self, x: Tensor) -> Tensor:
        """The kernel matrix, without gradients. Built a block at a time, which stays in cache."""
        matrix = x.new_empty(len(x), len(x))
        with torch.no_grad():
            for start, stop in _blocks(x):
                matrix[start:stop, :stop] = block = self.kernel(x[start:stop], x[:stop])
                matrix[:start, start:stop] = block[:, :start].T
            matrix.diagonal().copy_(self.kernel.diagonal(x))
        return matrix

    def backward(self, x: Tensor, gradient: Tensor) -> None:
        """Pass a symmetric gradient of the kernel matrix on to the kernel's parameters."""
        for start, stop in _blocks(x):
            weights = gradient[start:stop, :stop].clone()
            weights[:, :start] *= 2
            block = self.kernel(x[start:stop], x[:stop])
            if block.requires_grad:
                block.backward(weights)


def _blocks(x: Tensor) -> list[tuple[int, int]]:
    size = len(x) if x.is_cuda else max(_CELLS_PER_BLOCK // len(x), 64)
    return [(start, min(start + size, len(x))) for start in range(0, len(x), size)]
