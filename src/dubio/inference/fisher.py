"""The Fisher information of a fitted model, and the standard errors that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from dubio._base.checks import check_choice, check_level, listed
from dubio._base.linalg import in_float64
from dubio.inference import curvature
from dubio.inference.curvature import Block, Loader
from dubio.inference.noise import with_fitted_scale
from dubio.model import Model

_SINGULAR = 1e-10  # Of the largest eigenvalue. Under it, rounding could pass for information.
_NULL_SHARE = 1e-8  # A weight with more of itself in such directions is unidentified.


@dataclass(frozen=True, eq=False)
class Fisher:
    """About the network's weights, flattened in the order of `parameters()`.

    For a maximum-likelihood fit, its inverse is the weights' asymptotic covariance. Only the full
    structure accounts for every correlation; the others understate standard errors.
    """

    estimates: Tensor
    shapes: dict[str, torch.Size]
    dense: Tensor | None
    blocks: list[Block]

    @cached_property
    def names(self) -> list[str]:
        return [
            f"{name}{list(index) or ''}"
            for name, shape in self.shapes.items()
            for index in product(*map(range, shape))
        ]

    @cached_property
    def matrix(self) -> Tensor:
        """Summed over rows, `[weights, weights]`."""
        curvature.check_full(len(self.estimates))
        if self.dense is not None:
            return self.dense if self.dense.ndim == 2 else self.dense.diag()
        matrix = self.estimates.new_zeros(len(self.estimates), len(self.estimates))
        for block in self.blocks:
            basis = torch.kron(block.left.contiguous(), block.right.contiguous())
            own = basis * block.values.flatten() @ basis.T
            matrix[block.positions[:, None], block.positions] = own
        return matrix

    @property
    def unidentified(self) -> list[str]:
        """Weights that the data cannot pin down, alone or in combination."""
        return [self.names[i] for i in self.standard_errors.isinf().nonzero()[:, 0].tolist()]

    @property
    def covariance(self) -> Tensor:
        if self.unidentified:
            raise ValueError(
                f"the Fisher information is singular: {listed(self.unidentified)} cannot be "
                "identified from these rows. Remove redundant inputs, or use dubio.laplace"
            )
        return self._inverse[0]

    @cached_property
    def standard_errors(self) -> Tensor:
        """Infinite for an unidentified weight."""
        if self.dense is not None and self.dense.ndim == 1:
            return self.dense.rsqrt()
        if self.dense is not None:
            inverse, lost = self._inverse
            return inverse.diagonal().sqrt().masked_fill(lost, torch.inf)
        variances = torch.full_like(self.estimates, torch.inf)
        for block in self.blocks:
            flat = block.values <= _SINGULAR * block.values.max()
            left, right = block.left.square(), block.right.square()
            own = left @ block.values.reciprocal().masked_fill(flat, 0) @ right.T
            lost = left @ flat.to(left) @ right.T > _NULL_SHARE
            variances[block.positions] = own.masked_fill(lost, torch.inf).flatten()
        return variances.sqrt()

    def confidence_intervals(self, level: float = 0.95) -> Tensor:
        """Wald intervals, `[weights, 2]`."""
        probit = torch.special.ndtri(self.estimates.new_tensor((1 + check_level(level)) / 2))
        reach = probit * self.standard_errors
        return torch.stack([self.estimates - reach, self.estimates + reach], 1)

    @cached_property
    def _inverse(self) -> tuple[Tensor, Tensor]:
        """The pseudo-inverse, and which weights touch the null space. Units do not matter."""
        diagonal = self.matrix.diagonal()
        scale = diagonal.rsqrt().where(diagonal > 0, 1)
        values, vectors = torch.linalg.eigh(self.matrix * scale.outer(scale))
        flat = values <= _SINGULAR * values[-1]
        root = scale[:, None] * vectors[:, ~flat] * values[~flat].rsqrt()
        return root @ root.T, vectors[:, flat].square().sum(1) > _NULL_SHARE


@torch.inference_mode(False)
def fisher_information(
    model: Model, loader: Loader, *, kind: str = "expected", structure: str = "full"
) -> Fisher:
    """Sum the information in a loader's `(x, y)` batches.

    The result's `standard_errors` are `[weights]`, in the order of its `names`.

    Args:
        kind: "expected" averages over the model's own outcomes; "empirical" uses those observed.
        structure: "full", "diagonal" or "kron". The first two leave out frozen weights.
    """
    check_choice("kind", kind, ("expected", "empirical"))
    check_choice("structure", structure, curvature.STRUCTURES[1:])
    empirical = kind == "empirical"
    model = with_fitted_scale(model, loader, "fisher_information")
    weights = dict(model.network.named_parameters())
    every = structure == "kron" or not any(weight.requires_grad for weight in weights.values())
    free = torch.cat([torch.full([w.numel()], every or w.requires_grad) for w in weights.values()])
    flattened = torch.cat([weight.detach().flatten() for weight in weights.values()])
    estimates = in_float64(flattened)[free]
    shapes = {name: w.shape for name, w in weights.items() if every or w.requires_grad}
    with torch.no_grad():
        if structure == "kron":
            blocks = curvature.kronecker_blocks(model, loader, empirical=empirical)
            return Fisher(estimates, shapes, None, blocks)
        dense = curvature.dense_sum(model, loader, full=structure == "full", empirical=empirical)
    return Fisher(estimates, shapes, dense[free][:, free] if dense.ndim == 2 else dense[free], [])
