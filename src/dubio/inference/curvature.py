"""The Fisher information of a network's weights, summed over batches in constant memory.

A `Block` is some weights arranged as a matrix, with the eigenvectors of their curvature on either
side. Full, diagonal and Kronecker-factored curvature differ only in which sides they have.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.functional import jacobian as jacobian_of
from torch.func import jacrev, vmap
from torch.nn import functional

from dubio._base import batches
from dubio._base.distributed import summed
from dubio.inference.features import can_vectorise, run, watching
from dubio.likelihoods import Likelihood
from dubio.likelihoods.base import Information
from dubio.model import Model
from dubio.nn.modes import hooked, in_mode

STRUCTURES = ("auto", "full", "kron", "diagonal")
MAX_FULL = 12_000
_AUTO_FULL = 1000
_MAX_SIDE = 8200
_MAX_JACOBIAN = 200_000_000
_JACOBIAN_CELLS = 1 << 24


class Block(nn.Module):
    """Eigenvalues `[rows, columns]`. An empty basis is the identity.

    `positions` gives each weight's position among all the network's, in the order of `parameters()`.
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
    def full(cls, matrix: Tensor) -> "Block":
        values, vectors = torch.linalg.eigh(matrix)
        return cls(values[None], right=vectors)

    @classmethod
    def kronecker(cls, outputs: Tensor, inputs: Tensor, **parts: Tensor) -> "Block":
        (first, left), (second, right) = torch.linalg.eigh(outputs), torch.linalg.eigh(inputs)
        return cls(first.clamp(min=0).outer(second.clamp(min=0)), left=left, right=right, **parts)

    def rotated(self, gradients: Tensor) -> Tensor:
        """`[..., all weights]` as `[..., rows, columns]` in the eigenbasis."""
        own = gradients[..., self.positions] if self.positions.numel() else gradients
        own = own.reshape(*gradients.shape[:-1], *self.values.shape)
        own = self.left.T.to(own) @ own if self.left.numel() else own
        return own @ self.right.to(own) if self.right.numel() else own


class LastLayerSums:
    """Sums for a last layer `[P, D]`, whose Jacobian is its input."""

    def __init__(self, structure: str, n_outputs: int, n_features: int) -> None:
        size = n_outputs * n_features
        if structure == "auto":
            fits = max(n_outputs, n_features) <= _MAX_SIDE
            structure = "full" if size <= _AUTO_FULL else "kron" if fits else "diagonal"
        check_full(structure, size)
        self.structure = structure
        self.sums: list[Any] = [0, 0, 0]

    def add(self, features: Tensor, information: Information) -> None:
        diagonal, less = information.diagonal, information.less
        # Wide products stay in float32, which halves their cost. Their sums are float64.
        if features.shape[1] * diagonal.shape[1] <= _AUTO_FULL:
            features, diagonal = features.double(), diagonal.double()
        less = torch.zeros_like(diagonal) if less is None else less.to(diagonal)
        if self.structure == "diagonal":
            parts = [(diagonal - less.square()).T @ features.square()]
        elif self.structure == "full":
            shared = (less[:, :, None] * features[:, None]).flatten(1)
            parts = [(diagonal.T[..., None] * features).mT @ features]
            parts += [] if information.less is None else [shared.T @ shared]
        else:
            # Weighting inputs by each row's information makes the product exact for one output.
            weights = (diagonal - less.square()).sum(1, keepdim=True).clamp(min=0)
            outputs = diagonal.sum(0).diag() - less.T @ less
            parts = [outputs, (features * weights).T @ features, weights.sum()]
        for position, part in enumerate(parts):
            self.sums[position] += part.double()

    def block(self) -> Block:
        first, second, total = (summed(s) if isinstance(s, Tensor) else s for s in self.sums)
        if self.structure == "diagonal":
            return Block(first)
        if self.structure == "full":
            return Block.full(torch.block_diag(*first) - second)
        return Block.kronecker(first, second / total.clamp(min=1e-300))


def check_full(structure: str, size: int) -> None:
    if structure == "full" and size > MAX_FULL:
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


def jacobians(network: nn.Module, x: batches.Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """A few rows at a time: their outputs `[N, P]` and gradients `[N, P, weights]`."""
    weights = {name: parameter.detach() for name, parameter in network.named_parameters()}
    x = batches.moved(x, batches.anchor_of(network))

    def of_row(weights: dict[str, Tensor], row: Any) -> tuple[Tensor, Tensor]:
        row = batches.each(row, lambda part: part[None])
        output = batches.call_with(network, weights, row).flatten()
        return output, output

    def together(rows: Any) -> tuple[Tensor, Iterable[Tensor]]:
        parts, output = vmap(jacrev(of_row, has_aux=True), (None, 0))(weights, rows)
        return output, parts.values()

    def alone(rows: Any) -> tuple[Tensor, Iterable[Tensor]]:
        def forward(*values: Tensor) -> Tensor:
            return batches.call_with(
                network, dict(zip(weights, values, strict=True)), rows
            ).flatten()

        return forward(*weights.values())[None], jacobian_of(forward, tuple(weights.values()))

    if not batches.count(x):
        output = run(network, x)
        output = output[:, None] if output.ndim == 1 else output.flatten(1)
        yield output, output.new_empty(*output.shape, count_weights(network))
        return
    with torch.no_grad():
        cells = run(network, batches.take(x, slice(1))).numel() * count_weights(network)
    if cells > _MAX_JACOBIAN:
        raise ValueError(f"one row's Jacobian has {cells:,} entries; use the last layer alone")
    vectorised = can_vectorise(network)
    for rows in batches.chunks(x, max(_JACOBIAN_CELLS // cells, 1) if vectorised else 1):
        with in_mode(network, training=False):
            output, parts = together(rows) if vectorised else alone(rows)
        yield output, torch.cat([part.reshape(*output.shape, -1) for part in parts], -1)


def output_roots(likelihood: Likelihood, output: Tensor, y: Tensor, empirical: bool) -> Tensor:
    """`[N, P, R]`: the root of the information about the outputs, or the observed gradient."""
    if not empirical:
        return likelihood.information(output.detach()).root().detach()
    with torch.enable_grad():
        free = output.detach().requires_grad_()
        log_prob = likelihood.log_prob(free[None], y.to(free.device)).sum()
        return torch.autograd.grad(log_prob, free)[0][..., None]


def dense_sum(
    network: nn.Module, likelihood: Likelihood, loader: Iterable[Any], full: bool, empirical: bool
) -> Tensor:
    """The information about all weights: a matrix, or its diagonal."""
    check_full("full" if full else "diagonal", count_weights(network))
    total: Any = 0
    for x, y in batches.pairs(loader):
        done = 0
        for output, jacobian in jacobians(network, x):
            roots = output_roots(
                likelihood, output.double(), y[done : done + len(output)], empirical
            )
            rows = (roots.mT.to(jacobian) @ jacobian).flatten(0, 1)
            total += rows.double().T @ rows.double() if full else rows.square().sum(0).double()
            done += len(output)
    return summed(total)


def kronecker_blocks(
    network: nn.Module, likelihood: Likelihood, loader: Iterable[Any], empirical: bool
) -> list[Block]:
    """One block for each linear or convolution layer (Martens and Grosse 2015)."""
    layers = [m for m in network.modules() if type(m) is nn.Linear or _is_plain_convolution(m)]
    sums: dict[nn.Module, list[Any]] = {}
    for x, y in batches.pairs(loader):
        probes: list[Tensor] = []
        with (
            torch.enable_grad(),
            watching(layers) as calls,
            hooked(layers, partial(_probe, probes)),
        ):
            output = run(network, x)
            output = output.reshape(len(y), -1)
        roots = output_roots(likelihood, output, y, empirical).to(output)
        for layer, inputs, _ in calls:
            patches = _patches(layer, inputs.detach())
            own = sums.setdefault(layer, [0, 0, 0])
            own[1] += (patches.T @ patches).double()
            own[2] += torch.tensor(len(patches), dtype=torch.float64, device=patches.device)
        for root in roots.unbind(-1):
            gradients = torch.autograd.grad(
                output, probes, root, retain_graph=True, materialize_grads=True
            )
            for (layer, _, _), gradient in zip(calls, gradients, strict=True):
                rows = (gradient.movedim(1, -1) if type(layer) is nn.Conv2d else gradient).flatten(
                    0, -2
                )
                sums[layer][0] += (rows.T @ rows).double()
    if not sums:
        raise ValueError("structure='kron' needs nn.Linear or nn.Conv2d layers; use 'diagonal'")
    positions = _positions(network)
    blocks = []
    for layer, parts in sums.items():
        outputs, inputs, count = map(summed, parts)
        index = torch.cat([positions[p].reshape(len(outputs), -1) for p in layer.parameters()], 1)
        blocks.append(
            Block.kronecker(outputs, inputs / count, positions=index.flatten().to(outputs.device))
        )
    return blocks


def _probe(probes: list[Tensor], layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Add a zero to a layer's output, whose gradient survives frozen weights and `inplace`."""
    probes.append(torch.zeros_like(output, requires_grad=True))
    return output + probes[-1]


def _is_plain_convolution(layer: Any) -> bool:
    plain = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    return plain and not isinstance(layer.padding, str)


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d) and not isinstance(layer.padding, str):
        inputs = functional.unfold(
            inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride
        ).mT
    return functional.pad(inputs.flatten(0, -2), (0, int(layer.bias is not None)), value=1)


def _positions(network: nn.Module) -> dict[Tensor, Tensor]:
    parameters = list(network.parameters())
    ranges = torch.arange(count_weights(network)).split([p.numel() for p in parameters])
    return dict(zip(parameters, ranges, strict=True))


def choose_structure(structure: str, network: nn.Module) -> str:
    if structure != "auto":
        return structure
    if count_weights(network) <= 3 * _AUTO_FULL:
        return "full"
    sides = [max(len(p), p[0].numel()) for p in network.parameters() if p.ndim > 1]
    return "kron" if sides and max(sides) <= _MAX_SIDE else "diagonal"
