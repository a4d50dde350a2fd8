"""How far the positions of one row repeat each other's evidence.

Neighbouring pixels err together. Their errors' sum over a row then varies more than that of
independent ones would, by a factor called the design effect (Kish 1965). So many positions count
as one independent outcome.
"""

import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.grid import Grid
from dubio.inference.curvature import Sums, output_roots
from dubio.likelihoods import Likelihood

_CHANCE = 1e-4  # Of taking independent positions for dependent ones.


class Dependence:
    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.sums = Sums()

    def add(self, grid: Grid, counted: Tensor, output: Tensor, y: Tensor) -> None:
        """`output` and `y` are for the positions that are `counted`."""
        if not grid.is_map:
            return
        errors = output_roots(self.likelihood, output, y, empirical=True)[..., 0].double()
        owners = counted.to(output.device) // grid.n_positions
        totals = errors.new_zeros(grid.shape[0], errors.shape[1]).index_add(0, owners, errors)
        sizes = owners.bincount(minlength=grid.shape[0]).double()
        self.sums.add(rows=(sizes > 0).sum(), positions=sizes.sum(), sizes=sizes.square().sum())
        self.sums.add(errors=totals.sum(0), squares=errors.square().sum())
        self.sums.add(totals=totals.square().sum(), crossed=sizes @ totals)

    def design_effect(self) -> float:
        if not self.sums:
            return 1.0
        total = {name: self.sums.total(name) for name in self.sums}
        n_rows, n_positions = float(total["rows"]), float(total["positions"])
        if n_rows < 2:  # One row cannot show how rows vary.
            return max(n_positions, 1.0)
        mean = total["errors"] / n_positions
        between = total["totals"] - 2 * mean @ total["crossed"] + total["sizes"] * mean @ mean
        within = (total["squares"] - n_positions * mean @ mean).clamp(min=torch.finfo().tiny)
        effect = float(between / within) * n_rows / (n_rows - 1)
        by_chance = scipy.stats.chi2.isf(_CHANCE, n_rows - 1) / (n_rows - 1)
        return effect if effect > by_chance else 1.0
