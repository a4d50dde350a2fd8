"""Finding the few numbers that matter in a wide table. A network cannot ignore hundreds."""

from dataclasses import replace

import torch
from torch import Tensor

from dubio.tabular.problem import Problem

# A network can ignore fewer useless numbers than this by itself.
_MIN_NUMBERS = 40
_MAX_ROWS = 20_000
# More bins see finer effects, and each costs the test some power.
_BINS = 6
# Strict, so that chance rarely lets a column in. Each that does flatters the held-out scores.
_FALSE_ENTRIES = 0.2


def screened(problem: Problem) -> tuple[Problem, Tensor] | None:
    """The problem without the numbers that say nothing alone, and the inputs kept.

    None unless that leaves out at least half of many numbers.
    """
    layout = problem.layout
    if layout.n_numbers < _MIN_NUMBERS:
        return None
    some = slice(None, None, len(problem) // _MAX_ROWS + 1)
    values = problem.values()[some]
    p_values = torch.tensor(
        [_p_value(own, values) for own in problem.x[some, : layout.n_numbers].T]
    )
    numbers = (p_values < _FALSE_ENTRIES / layout.n_numbers).nonzero()[:, 0]
    if not 0 < len(numbers) <= layout.n_numbers / 2:
        return None
    kept = torch.cat([numbers, torch.arange(layout.n_numbers, problem.x.shape[1])])
    narrow = replace(layout, n_numbers=len(numbers), imputations=layout.imputations[:, kept])
    return replace(problem, x=problem.x[:, kept], layout=narrow), kept


def _p_value(column: Tensor, values: Tensor) -> float:
    """The p-value of the outcomes' means differing this much between the column's bins."""
    from scipy.stats import chi2

    column = column.nan_to_num().contiguous()
    edges = column.quantile(torch.arange(1, _BINS) / _BINS).unique()
    bins = torch.bucketize(column, edges).unique(return_inverse=True)[1]
    standard = ((values - values.mean(0)) / values.std(0)).nan_to_num(0, 0, 0)
    sums = standard.new_zeros(int(bins.max()) + 1, values.shape[1]).index_add_(0, bins, standard)
    between = float((sums.square().sum(1) / bins.bincount()).sum())
    return float(chi2.sf(between, max(len(sums) - 1, 1) * values.shape[1]))
