"""A network that is linear in its weights near their trained values, under a Gaussian posterior."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.linalg import cholesky, lower_factor
from dubio.inference import curvature
from dubio.inference.curvature import Block
from dubio.inference.heads import HeadReader, Reading
from dubio.nn.roles import Options, Wrapper
from dubio.predictive.latent import Latent
from dubio.storage import storable

_VALUES_IN_CACHE = 1 << 19


@storable("wrapper.laplace")
class Linearised(Wrapper):
    """A network whose weights, those of `layer` or else all, have a Gaussian posterior."""

    prior_precision: Tensor

    def __init__(
        self,
        network: nn.Module,
        layer: str | None,
        blocks: list[Block],
        axis: int | None = None,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.network = network
        self.layer = layer
        self.axis = axis
        self.gain = gain
        self.blocks = nn.ModuleList(blocks)
        self.curvatures = blocks  # The same blocks: a ModuleList forgets their type.
        self.register_buffer("prior_precision", torch.ones((), dtype=torch.float64))

    @property
    def options(self) -> Options:
        return {
            "layer": self.layer,
            "n_blocks": len(self.blocks),
            "axis": self.axis,
            "gain": self.gain,
        }

    @classmethod
    def around(
        cls,
        network: nn.Module,
        layer: str | None = None,
        n_blocks: int = 1,
        axis: int | None = None,
        gain: float = 1.0,
    ) -> Self:
        n_blocks = min(n_blocks, len(list(network.modules())))  # A file may claim any number.
        return cls(network, layer, [Block() for _ in range(n_blocks)], axis, gain)

    def forward(self, x: batches.Inputs) -> Latent:
        if self.layer is not None:
            return self._of_head(HeadReader(self.network, self.layer, self.axis, self.gain)(x))
        joined = Latent.cat(
            [
                replace(
                    _belief(output, self._whitened(jacobian)), grid=grid if grid.is_map else None
                )
                for grid, output, jacobian in curvature.jacobians(self.network, x, self.axis)
            ]
        )

        def sample_joint(n: int) -> Tensor:
            noise = None
            moves = []
            for *_, jacobian in curvature.jacobians(self.network, x, self.axis):
                root = self._whitened(jacobian)
                noise = torch.randn(root.shape[-1], n).to(root) if noise is None else noise
                moves.append(root @ noise)
            return joined.mean + torch.cat(moves).movedim(-1, 0).to(joined.mean)

        return replace(joined, sample_joint=sample_joint)

    def _of_head(self, reading: Reading) -> Latent:
        block, features, output = self.curvatures[0], reading.features, reading.output
        if not reading.grid.is_map:
            return last_layer_belief(block, self.prior_precision, features, output)
        zeros = output.new_zeros(()).expand(len(features), output.shape[1])
        moves = last_layer_belief(block, self.prior_precision, features, zeros, is_map=True)
        nearest = slice(None) if reading.nearest is None else reading.nearest

        def sample_joint(n: int) -> Tensor:
            assert moves.sample_joint is not None
            return output + moves.sample_joint(n)[:, nearest]

        own = moves[nearest]
        return Latent(output, own.std, own.mixing, sample_joint, reading.grid)

    def _whitened(self, jacobian: Tensor) -> Tensor:
        scales = {b: (b.values + self.prior_precision).rsqrt() for b in self.curvatures}
        parts = [block.rotated(jacobian) * scale.to(jacobian) for block, scale in scales.items()]
        return torch.cat([part.flatten(2) for part in parts], -1)


def last_layer_belief(
    block: Block, precision: Tensor, features: Tensor, output: Tensor, *, is_map: bool = False
) -> Latent:
    scales = (block.values + precision).rsqrt().to(features)
    left, right = block.left.to(features), block.right.to(features)
    if right.numel() and not left.numel():
        basis = (right * scales).view(output.shape[1], features.shape[1], -1)
        if is_map:
            return _belief_of_many(output, features, basis)
        return _belief(output, (features @ basis).transpose(0, 1))
    features = features @ right if right.numel() else features
    mixing = left if left.numel() else None

    def sample_joint(n: int) -> Tensor:
        moves = torch.stack([features @ (scales * torch.randn_like(scales)).T for _ in range(n)])
        return output + (moves if mixing is None else moves @ mixing.T)

    return Latent(output, (features.square() @ scales.square().T).sqrt(), mixing, sample_joint)


def _belief_of_many(output: Tensor, features: Tensor, basis: Tensor) -> Latent:
    """`_belief` of `features @ basis`, which for all of a map's positions would be too large."""

    def sample_joint(n: int) -> Tensor:
        weights = basis @ torch.randn(basis.shape[-1], n).to(basis)
        return output + torch.einsum("rd,pdn->nrp", features, weights)

    size = max(_VALUES_IN_CACHE // basis[:, 0].numel(), 1)
    factors = [lower_factor(basis.mT @ part.T).permute(1, 2, 0) for part in features.split(size)]
    ones = output.new_ones(()).expand_as(output)
    return Latent(output, ones, torch.cat(factors, -1).permute(2, 0, 1), sample_joint)


def _belief(output: Tensor, root: Tensor) -> Latent:
    """From `root` (`[N, P, R]`), whose product with its transpose is each row's covariance."""

    def sample_joint(n: int) -> Tensor:
        return output + (root @ torch.randn(root.shape[-1], n).to(root)).movedim(-1, 0)

    mixing = cholesky(root.double() @ root.double().mT).to(output)
    return Latent(output, torch.ones_like(output), mixing, sample_joint)
