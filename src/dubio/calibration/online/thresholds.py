"""Conformal thresholds that follow the misses, at every level at once.

A threshold rises after a miss and falls after a hit, by amounts that cancel only at the right
rate of misses (Angelopoulos, Candès and Tibshirani 2023). While scores stay bounded it cannot run
away, so the long-run rate is right whatever the outcomes do. Thresholds are put in order before
use, which keeps that guarantee (Ding, Gibbs and Tibshirani 2025) and extends it between levels.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.calibration.online.drift import independent_rows
from dubio.storage import storable

# The share of a gap in coverage that one outcome closes. More corrects it sooner, and makes widths
# jump about, so the gain halves over the first outcomes and goes on falling to its last value.
_FIRST_GAIN, _HALVING_ROWS, _LAST_GAIN, _MAX_BATCH_GAIN = 0.06, 300, 0.015, 0.4
_MIN_DENSITY = 0.1


def tracked_levels() -> Tensor:
    """Every hundredth, with finer steps toward one."""
    thousandths = [*range(10, 900, 10), *range(900, 990, 5), *range(990, 1000), 999.5, 999.9]
    return torch.tensor(thousandths, dtype=torch.float64) / 1000


@storable("tracked_thresholds")
@dataclass(frozen=True, eq=False)
class TrackedThresholds:
    """`[levels, kinds]`: the thresholds `in_use`, and the `hidden` ones that take the steps.

    A kind is a target's side, or a class. Its threshold is of no use below its floor.
    `n_seen` counts its outcomes by what they were worth.
    """

    levels: Tensor
    hidden: Tensor
    in_use: Tensor
    floors: Tensor
    n_seen: Tensor

    def at(self, level: float) -> Tensor:
        """Those of the next tracked level up. Past the last, they grow as a Normal's tail does."""
        place = min(int((self.levels < level - 1e-9).sum()), len(self.levels) - 1)
        probits = torch.special.ndtri(torch.stack([self.levels.new_tensor(level), self.levels[-1]]))
        return self.in_use[place] + (probits[0] - probits[1]).clamp(min=0)

    def learned(self, missed: Tensor, counts: Tensor) -> Self:
        """Of `counts` (`[kinds]`) rows, `missed` (`[levels, kinds]`) were outside their regions."""
        from scipy.optimize import isotonic_regression

        worth = torch.tensor([independent_rows(max(count, 1)) for count in counts.tolist()])
        gains = (_FIRST_GAIN / (1 + self.n_seen / _HALVING_ROWS)).clamp(min=_LAST_GAIN)
        # How fast coverage rises with the threshold, if errors are Normal.
        probits = torch.special.ndtri((1 + self.levels) / 2)
        densities = 2 * (probits.square() / -2).exp() / math.sqrt(math.tau)
        steps = (gains * worth).clamp(max=_MAX_BATCH_GAIN) / counts.clamp(min=1)
        steps = steps / densities[:, None].clamp(min=_MIN_DENSITY)
        hidden = self.hidden + steps * (missed - (1 - self.levels[:, None]) * counts)
        # Regions that cannot shrink any further would otherwise save up misses for later.
        hidden = hidden.maximum(self.floors)
        in_use = self.in_use.clone()
        for kind in counts.nonzero()[:, 0].tolist():
            in_use[:, kind] = torch.from_numpy(isotonic_regression(hidden[:, kind].numpy()).x)
        return replace(
            self, hidden=hidden, in_use=in_use, n_seen=self.n_seen + worth * (counts > 0)
        )
