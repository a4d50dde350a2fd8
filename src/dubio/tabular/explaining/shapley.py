"""Shapley values from few coalitions of columns.

They depend only on the odd part of a game: half of a coalition's value less its complement's. A
Gaussian process interpolates that part, under a prior in which columns interact as strongly as
their effects alone and last suggest. The interpolant's own Shapley values have a closed form. With
every coalition it is the game itself, so they are exact.
"""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from dubio._base.randomness import new_generator

_MAX_EXACT = 8  # Columns. Each one more doubles the coalitions.
_MIN_PAIRS, _PAIRS_PER_COLUMN = 44, 0.5  # Of mixed coalitions, beside those of one column.
_INTERACTION, _MAX_INTERACTION = 4.0, 0.9  # The sum of the columns' strengths, and the largest.
_MAIN_EFFECT_SHARE = 0.2  # A column with a large effect is likely to interact, too.
_LINEAR_VARIANCE, _JITTER = 100.0, 1e-8
_NODES, _WEIGHTS = (torch.tensor(own) for own in np.polynomial.legendre.leggauss(8))


def coalitions(n_columns: int) -> Tensor:
    """`[M, columns]` booleans, each of which stands for itself and for its complement.

    The first has every column. Unless there are few, each of the next has one.
    """
    if n_columns <= _MAX_EXACT:
        return torch.tensor([(True, *own) for own in product([True, False], repeat=n_columns - 1)])
    n_pairs = max(_MIN_PAIRS, int(_PAIRS_PER_COLUMN * n_columns))
    sizes = 2 + torch.arange(n_pairs) * (n_columns // 2 - 1) // n_pairs
    ranks = torch.rand(n_pairs, n_columns, generator=new_generator(0)).argsort(1)
    every = torch.ones(1, n_columns, dtype=torch.bool)
    return torch.cat([every, torch.eye(n_columns, dtype=torch.bool), ranks < sizes[:, None]])


def shapley_values(members: Tensor, inside: Tensor, outside: Tensor, matters: Tensor) -> Tensor:
    """`[..., columns]`, from the values of the coalitions `members` and of their complements.

    Those are `[..., M]`. A column that cannot matter, by `matters`, gets exactly zero.
    """
    signs = 2 * members.double() - 1
    strengths = _strengths(inside, outside, members.shape[1]) * matters
    linear = _LINEAR_VARIANCE * matters.double()
    # The odd part of the product over columns of (1 + strength * sign * other sign).
    scale = (1 - strengths.square()).sqrt().prod(-1)[..., None, None]
    kernel = scale * ((signs * strengths.atanh()[..., None, :]) @ signs.T).sinh()
    kernel += (signs * linear[..., None, :]) @ signs.T
    kernel.diagonal(dim1=-2, dim2=-1).add_(_JITTER)
    odd = (inside - outside) / 2
    weights = torch.cholesky_solve(odd[..., None], torch.linalg.cholesky(kernel)).mT

    # A Shapley value is the integral of the slope along the diagonal (Owen 1972).
    along = strengths[..., None, :] * _NODES[:, None]
    rests = 1 - along.square()
    products = weights * rests.sqrt().prod(-1, keepdim=True) * (along.atanh() @ signs.T).exp()
    slopes = (products @ signs - along * products.sum(-1, keepdim=True)) / rests
    values = strengths * (_WEIGHTS @ slopes) + 2 * linear * (weights @ signs)[..., 0, :]
    sizes = values.abs()
    shares = sizes / sizes.sum(-1, keepdim=True).clamp(min=1e-300)
    return values + shares * (2 * odd[..., :1] - values.sum(-1, keepdim=True))


def _strengths(inside: Tensor, outside: Tensor, n_columns: int) -> Tensor:
    if n_columns <= _MAX_EXACT:
        return inside.new_full((*inside.shape[:-1], n_columns), _MAX_INTERACTION)
    alone = inside[..., 1 : n_columns + 1] - outside[..., :1]
    last = inside[..., :1] - outside[..., 1 : n_columns + 1]
    found = (alone - last).abs() + _MAIN_EFFECT_SHARE * (alone + last).abs() / 2
    # A floor lets a column interact although it does nothing alone or last.
    found = found + 0.01 * found.mean(-1, keepdim=True) + 1e-300
    return (_INTERACTION * found / found.sum(-1, keepdim=True)).clamp(max=_MAX_INTERACTION)
