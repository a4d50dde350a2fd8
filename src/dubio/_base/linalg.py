"""Factorisations that survive rounding."""

import torch
from torch import Tensor


def off_mps(values: Tensor) -> Tensor:
    """On the CPU if they were on one of Apple's GPUs, which lack float64."""
    return values.cpu() if values.is_mps else values


def in_float64(values: Tensor) -> Tensor:
    return off_mps(values).double()


def for_statistics(values: Tensor) -> Tensor:
    """A network's results, in a form that can be squared and then summed in float64."""
    return at_least_float32(off_mps(values))


def at_least_float32(values: Tensor) -> Tensor:
    """Half precision overflows when squared, and rounds 300 to the nearest quarter."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor of a covariance matrix, with the least jitter that makes one exist."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if not failed.any():
        return factor
    diagonal = matrix.detach().diagonal(0, -2, -1)
    unit = torch.diag_embed(diagonal.mean(-1, keepdim=True).clamp(min=1e-300).expand_as(diagonal))
    jitter = torch.zeros_like(diagonal[..., :1, None])
    for exponent in range(-12, -2):  # More would hide a matrix that is really indefinite.
        jitter = jitter.masked_fill(failed[..., None, None] > 0, 10.0**exponent)
        factor, failed = torch.linalg.cholesky_ex(matrix + jitter * unit)
        if not failed.any():
            return factor
    cause = "is not positive semi-definite" if matrix.isfinite().all() else "has NaN or overflowed"
    raise ValueError(f"a covariance matrix {cause}: check the kernel and the scale of the inputs")


def solve_lower(factor: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, right, upper=False)


def solve_transposed(factor: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor.mT, right, upper=True)


def eye_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def log_diagonal(factor: Tensor) -> Tensor:
    """Half the log determinant of the matrix that `factor` came from, summed over any batch."""
    return factor.diagonal(0, -2, -1).log().sum()


def gaussian_draws(covariance: Tensor, n: int) -> Tensor:
    """`[n, ..., N]` zero-mean draws. Eigenvalues, because the covariance may well be singular."""
    values, vectors = torch.linalg.eigh(covariance)
    noise = torch.randn(*values.shape, n, dtype=values.dtype, device=values.device)
    return (vectors @ (values.clamp(min=0).sqrt()[..., None] * noise)).movedim(-1, 0)


def lower_factor(root: Tensor) -> Tensor:
    """From `[P, R, N]`, the Cholesky factors `[N, P, P]` of each root times its transpose.

    Gram-Schmidt never forms that product, so single precision is enough. It is quick for a small P
    and a large N, and overwrites `root`.
    """
    lower = root.new_zeros(len(root), len(root), root.shape[-1])
    for index, row in enumerate(root):
        lower[index, index] = (row * row).sum(0).sqrt()
        row /= lower[index, index].clamp(min=torch.finfo(root.dtype).tiny)
        for later in range(index + 1, len(root)):
            lower[later, index] = (root[later] * row).sum(0)
            root[later].addcmul_(row, lower[later, index], value=-1)
    return lower.permute(2, 0, 1)
