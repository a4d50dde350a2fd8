"""Where each kind of input stands in an encoded row: numbers, then flags, then codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.storage import storable


@storable("layout")
@dataclass(frozen=True, eq=False)
class Layout:
    """`code_sizes` counts the levels of each code, and the first `n_categories` are categories.

    `imputations` (`[count, width]`) are typical values. Each opinion takes its own for a NaN, so
    that what was not measured, or never seen, shows as disagreement (Rubin 1987).
    """

    n_numbers: int
    n_flags: int
    code_sizes: list[int]
    n_categories: int
    imputations: Tensor
    # More bits tell more categories apart in a distance, and make every search slower.
    code_bits: int = 8
    # An odd number scatters neighbouring codes, and keeps them distinct.
    code_multiplier: int = 157

    @property
    def n_plain(self) -> int:
        return self.n_numbers + self.n_flags

    def coordinates(self, x: Tensor) -> Tensor:
        """Rows as points, for distances. A code becomes a corner of a cube; NaN stays NaN."""
        if not self.n_categories:
            return x[:, : self.n_plain]
        codes = x[:, self.n_plain : self.n_plain + self.n_categories, None]
        powers = 2.0 ** torch.arange(self.code_bits, device=x.device)
        bits = (codes * self.code_multiplier / powers).floor() % 2
        corners = (bits - 0.5) * (4 / self.code_bits) ** 0.5
        return torch.cat([x[:, : self.n_plain], corners.flatten(1)], 1)
