"""The Fisher information of a network's weights, summed over batches in constant memory.

A `Block` is some weights arranged as a matrix, with the eigenvectors of their curvature on either
side. Full, diagonal and Kronecker-factored curvature differ only in which sides they have.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.autograd.functional import jacobian as jacobian_of
from torch.func import jacrev, vmap
from torch.nn import functional

from dubio._base import batches
from dubio._base.distributed import summed
from dubio._base.grid import Grid
from dubio._base.linalg import for_statistics, off_mps
from dubio._base.randomness import new_generator
from dubio.inference.probing import can_vectorise, run, watch
from dubio.likelihoods import Likelihood
from dubio.likelihoods.base import Information
from dubio.model import Model

Loader = Iterable[object]

STRUCTURES = ("auto", "full", "kron", "diagonal")
_MAX_FULL = 12_000  # Weights. A full matrix is exact, but takes their square in memory.
_AUTO_FULL_LAST, _AUTO_FULL_ALL = 1000, 3000  # Weights up to which a full matrix is also quick.
_AUTO_FULL_MAP = 60  # A map pays their square at every position.
_MAX_SIDE = 8200  # Of a Kronecker factor, whose eigenvectors take its cube in time.
_MAX_JACOBIAN = 200_000_000  # Entries for one row, which cannot be split further.
_JACOBIAN_CELLS = 1 << 24  # Entries in one pass: more are quicker, and take more memory.


class Sums(dict[str, Tensor]):
    """Running totals in float64, by name."""

    def add(self, **parts: Tensor) -> None:
        for name, part in parts.items():
            if name not in self:
                self[name] = torch.zeros_like(part, dtype=torch.float64)
            self[name] += part

    def total(self, name: str) -> Tensor:
        """Over all processes."""
        return summed(self[name])


class Block(nn.Module):
    """Eigenvalues `[rows, columns]`. An empty basis is the identity.

    `positions` places each weight among all the network's, in the order of `parameters()`.
    """

    values: Tensor
    left: Tensor
    right: Tensor
    positions: Tensor
    sized_by_data = True

    def __init__(self, values: Tensor | None = None, **parts: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", torch.empty(0) if values is None else values.clamp(min=0))
        for name in ("left", "right", "positions"):
            self.register_buffer(name, parts.get(name, torch.empty(0)).contiguous())

    @classmethod
    def full(cls, matrix: Tensor) -> Self:
        values, vectors = torch.linalg.eigh(matrix)
        return cls(values[None], right=vectors)

    @classmethod
    def kronecker(cls, sums: Sums, **parts: Tensor) -> Self:
        """The sum over `outputs`, times the mean over `inputs`, whose rows weigh `mass` in all."""
        first, left = torch.linalg.eigh(sums.total("outputs"))
        second, right = torch.linalg.eigh(sums.total("inputs") / sums.total("mass").clamp(1e-300))
        return cls(first.clamp(min=0).outer(second.clamp(min=0)), left=left, right=right, **parts)

    def rotated(self, gradients: Tensor) -> Tensor:
        """`[..., all weights]` as `[..., rows, columns]` in the eigenbasis."""
        own = gradients[..., self.positions] if self.positions.numel() else gradients
        own = own.reshape(*gradients.shape[:-1], *self.values.shape)
        own = self.left.T.to(own) @ own if self.left.numel() else own
        return own @ self.right.to(own) if self.right.numel() else own


class LastLayerSums:
    """Sums for a last layer `[P, D]`, whose Jacobian is its input."""

    def __init__(
        self, structure: str, n_outputs: int, n_features: int, is_map: bool = False
    ) -> None:
        size = n_outputs * n_features
        is_quick = size <= (_AUTO_FULL_MAP if is_map else _AUTO_FULL_LAST)
        self.structure = _chosen(structure, is_quick, [n_outputs, n_features])
        if self.structure == "full":
            check_full(size)
        self.sums = Sums()

    def add(self, features: Tensor, information: Information) -> None:
        diagonal = information.diagonal
        # Wide products stay in float32, which halves their cost. Their sums are float64.
        if features.shape[1] * diagonal.shape[1] <= _AUTO_FULL_LAST:
            features, diagonal = features.double(), diagonal.double()
        rank_one = torch.zeros_like(diagonal)
        if information.rank_one is not None:
            rank_one = information.rank_one.to(diagonal)
        if self.structure == "diagonal":
            self.sums.add(diagonal=(diagonal - rank_one.square()).T @ features.square())
        elif self.structure == "full":
            self.sums.add(blocks=(diagonal.T[..., None] * features).mT @ features)
            if information.rank_one is not None:
                shared = (rank_one[:, :, None] * features[:, None]).flatten(1)
                self.sums.add(rank_one=shared.T @ shared)
        else:
            # Weighting inputs by each row's information makes the product exact for one output.
            weights = (diagonal - rank_one.square()).sum(1, keepdim=True).clamp(min=0)
            self.sums.add(outputs=diagonal.sum(0).diag() - rank_one.T @ rank_one)
            self.sums.add(inputs=(features * weights).T @ features, mass=weights.sum())

    def block(self) -> Block:
        if self.structure == "diagonal":
            return Block(self.sums.total("diagonal"))
        if self.structure == "kron":
            return Block.kronecker(self.sums)
        rank_one = self.sums.total("rank_one") if "rank_one" in self.sums else 0
        return Block.full(torch.block_diag(*self.sums.total("blocks")) - rank_one)


def check_full(size: int) -> None:
    if size > _MAX_FULL:
        raise ValueError(
            f"a full matrix over {size:,} weights needs about {24 * size**2 / 1e9:,.0f} GB; "
            "use structure='kron' or 'diagonal'"
        )


def check_plain(model: Model, purpose: str) -> None:
    if not model.is_plain:
        raise ValueError(
            f"{purpose} needs one ordinary network, not an ensemble, a GP or random layers"
        )


def count_weights(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def jacobians(
    network: nn.Module, x: batches.Inputs, axis: int | None
) -> Iterator[tuple[Grid, Tensor, Tensor]]:
    """A few rows at a time: each position's outputs `[N, P]` and gradients `[N, P, weights]`."""
    weights = {name: parameter.detach() for name, parameter in network.named_parameters()}
    x = batches.moved(x, batches.anchor_of(network))
    with torch.no_grad():
        example = run(network, batches.take(x, slice(1)))
    example = example[:, None] if example.ndim == 1 else example
    grid = Grid.of(example.shape, axis)
    width = grid.outputs_last(example).shape[-1]

    def alone(row: batches.Inputs, *values: Tensor) -> Tensor:
        output = batches.call_with(network, dict(zip(weights, values, strict=True)), row)
        return grid.outputs_last(output).flatten()

    def of_row(values: tuple[Tensor, ...], row: batches.Inputs) -> tuple[Tensor, Tensor]:
        output = alone(batches.each(row, lambda part: part[None]), *values)
        return output, output

    if not batches.count(x):
        output = grid.flattened(example)
        yield grid, output, output.new_empty(*output.shape, count_weights(network))
        return
    cells = example.numel() * count_weights(network)
    if cells > _MAX_JACOBIAN:
        raise ValueError(f"one row's Jacobian has {cells:,} entries; use the last layer alone")
    vectorised = can_vectorise(network)
    for rows in batches.chunks(x, max(_JACOBIAN_CELLS // cells, 1) if vectorised else 1):
        if vectorised:
            parts, output = vmap(jacrev(of_row, has_aux=True), (None, 0))(
                tuple(weights.values()), rows
            )
        else:
            output = alone(rows, *weights.values())[None]
            parts = jacobian_of(partial(alone, rows), tuple(weights.values()))
        own = replace(grid, shape=(len(output), *grid.shape[1:]))
        output = output.reshape(-1, width)
        jacobian = torch.cat([part.reshape(*output.shape, -1) for part in parts], -1)
        yield own, for_statistics(output), for_statistics(jacobian)


def output_roots(likelihood: Likelihood, output: Tensor, y: Tensor, empirical: bool) -> Tensor:
    """`[N, P, R]`: the root of the information about the outputs, or the observed gradient."""
    if not empirical:
        return likelihood.information(output.detach()).root().detach()
    with torch.enable_grad():
        free = output.detach().requires_grad_()
        log_prob = likelihood.log_prob(free[None], y.to(free.device)).sum()
        return grad(log_prob, free)[0][..., None]


def _counted_roots(
    likelihood: Likelihood, grid: Grid, output: Tensor, y: Tensor, empirical: bool
) -> Tensor:
    """`output_roots` for each position of the grid, and zero where it has no outcome."""
    outcomes, counted = likelihood.counted(grid, y.to(output.device))
    return output_roots(likelihood, output, outcomes, empirical).where(counted[:, None, None], 0)


def dense_sum(model: Model, loader: Loader, *, full: bool, empirical: bool = False) -> Tensor:
    """The information about all weights: a matrix, or its diagonal."""
    if full:
        check_full(count_weights(model.network))
    sums = Sums()
    for x, y in batches.pairs(loader):
        for grid, output, jacobian in jacobians(model.network, x, model.likelihood.axis):
            model.check_logits(x, grid.arranged(output)[None])
            own, y = y[: grid.shape[0]], y[grid.shape[0] :]
            roots = _counted_roots(model.likelihood, grid, output.double(), own, empirical)
            rows = (roots.mT.to(jacobian) @ jacobian).flatten(0, 1)
            sums.add(dense=rows.double().T @ rows.double() if full else rows.square().sum(0))
    return sums.total("dense")


def kronecker_blocks(model: Model, loader: Loader, *, empirical: bool = False) -> list[Block]:
    """One block for each linear or convolution layer (Martens and Grosse 2015)."""
    layers = [m for m in model.network.modules() if type(m) is nn.Linear or _is_plain_conv(m)]
    sums: dict[nn.Module, Sums] = {}
    generator = new_generator(0)
    for x, y in batches.pairs(loader):
        probes: list[Tensor] = []
        with torch.enable_grad():
            output, calls = watch(model.network, layers, x, partial(_probe, probes))
            output = output[:, None] if output.ndim == 1 else output
            model.check_logits(x, output.detach()[None])
            grid = model.likelihood.grid(output[None])
            output = grid.flattened(output)
        for layer, (inputs,) in calls:
            patches = _patches(layer, for_statistics(inputs.detach()))
            mass = patches.new_tensor(len(patches), dtype=torch.float64)
            sums.setdefault(layer, Sums()).add(inputs=patches.T @ patches, mass=mass)
        for root in (
            _counted_roots(model.likelihood, grid, output, y, empirical).to(output).unbind(-1)
        ):
            if grid.is_map:  # Random signs cancel the products of one position with another.
                root = root * (2 * torch.randint(2, (len(root), 1), generator=generator) - 1).to(
                    root
                )
            gradients = grad(output, probes, root, retain_graph=True, materialize_grads=True)
            for (layer, _), gradient in zip(calls, gradients, strict=True):
                rows = gradient.movedim(1 if type(layer) is nn.Conv2d else -1, -1).flatten(0, -2)
                rows = for_statistics(rows)
                sums[layer].add(outputs=rows.T @ rows)
    if not sums:
        raise ValueError("structure='kron' needs nn.Linear or nn.Conv2d layers; use 'diagonal'")
    return [Block.kronecker(sums[m], positions=_positions(m, model.network)) for m in sums]


def _probe(probes: list[Tensor], inputs: object, output: Tensor) -> Tensor:
    """Add a zero to a layer's output, whose gradient survives frozen weights and `inplace`."""
    probes.append(torch.zeros_like(output, requires_grad=True))
    return output + probes[-1]


def _is_plain_conv(layer: nn.Module) -> bool:
    plain = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    return plain and not isinstance(layer.padding, str)


def _patches(layer: nn.Module, x: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d) and not isinstance(layer.padding, str):
        x = functional.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
    return functional.pad(x.flatten(0, -2), (0, int(layer.bias is not None)), value=1)


def _positions(layer: nn.Module, network: nn.Module) -> Tensor:
    """Where the layer's weights lie among the network's: each output's row, and then its bias."""
    sizes = {p: p.numel() for p in network.parameters()}
    ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
    spans = {p: torch.arange(ends[p] - sizes[p], ends[p]) for p in layer.parameters()}
    parts = [span.view(len(p), -1).to(p.device) for p, span in spans.items()]
    return off_mps(torch.cat(parts, 1).flatten())


def choose_structure(structure: str, network: nn.Module) -> str:
    sides = [max(len(p), p.shape[1:].numel()) for p in network.parameters() if p.ndim > 1]
    return _chosen(structure, count_weights(network) <= _AUTO_FULL_ALL, sides)


def _chosen(structure: str, small: bool, sides: list[int]) -> str:
    if structure != "auto":
        return structure
    if small:
        return "full"
    return "kron" if sides and max(sides) <= _MAX_SIDE else "diagonal"
