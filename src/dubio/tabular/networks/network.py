"""The network for tables: M perceptrons over the raw inputs and embeddings of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.chunks import chunk_slices, needed_for_any
from dubio._base.randomness import private_randomness
from dubio.likelihoods import Categorical
from dubio.model import Model
from dubio.nn import DenseVariational, MCDropout, Stacked, StackedLinear
from dubio.nn.bayesian.weights import Gaussian
from dubio.storage import ModuleState, storable
from dubio.tabular.features.layout import Layout

Layers = Literal["plain", "dropout", "variational"]

_START_NOISE, _MAX_NOISE = 0.01, 0.1  # Of variational weights. More blurs a precise table.
# Cycles a standard deviation. At this frequency a cosine is nearly straight over the data.
_MIN_FREQUENCY = 0.05
# Rows in one pass, so that all members' activations stay in cache.
PASS_ROWS = 512
_MANY_INPUTS = 48
_ANCHORED_START = 0.3


@storable("architecture")
@dataclass(frozen=True)
class Architecture:
    """Each number has `n_frequencies`, which start at up to `max_frequency` cycles a deviation.

    `n_extra` more inputs follow the encoded ones. Each input has a gate that can fade it out,
    which learns `gating` times as fast as the weights. Layers that are not "plain" give `draws`
    opinions for each member. Each code has `embedding_size` learned numbers. An `anchored`
    network has an `Anchoring`.
    """

    members: int
    width: int
    n_outputs: int
    n_frequencies: int
    max_frequency: float
    n_extra: int = 0
    dropout: float = 0.0
    gating: float = 0.0
    layers: Layers = "plain"
    # More draws or a longer embedding cost time at prediction, and barely move held-out scores.
    draws: int = 10
    embedding_size: int = 4
    anchored: bool = False

    def sizes(self, layout: Layout) -> list[int]:
        """The width of each layer's input, and then of the output."""
        n_inputs = layout.n_plain + self.n_extra + self.n_frequencies * layout.n_numbers
        n_inputs += len(layout.code_sizes) * self.embedding_size
        return [n_inputs, self.width, self.width, self.n_outputs]


@dataclass(frozen=True, eq=False)
class Anchoring:
    """The outputs are `extra inputs @ passing + level + gain * the last layer's`."""

    passing: Tensor
    level: Tensor
    gain: Tensor


def _variational(n_in: int, n_out: int, *, members: int) -> DenseVariational:
    """Cross-fitting stops these early and adds their disagreement, so they need little noise."""
    is_wide = n_out > 2
    layer = DenseVariational(n_in, n_out, members=members, prior=1.0 if is_wide else "learned")
    assert isinstance(layer.posterior, Gaussian)
    layer.posterior.start_noise(_START_NOISE)
    layer.posterior.limit_noise(_MAX_NOISE if is_wide else math.inf)
    return layer


class TableNetwork(Stacked):
    """`[N, columns]`, or `[M, N, columns]` for each member's own rows, to `[M, N, outputs]`.

    Numbers get the periodic embeddings of Gorishniy et al. (2022). Every tensor in the state has
    the members on its first axis.
    """

    imputations: Tensor
    passing: Tensor
    level: Tensor
    gain: Tensor

    def __init__(self, layout: Layout, architecture: Architecture) -> None:
        super().__init__()
        self.layout, self.architecture = layout, architecture
        members = architecture.members
        exponents = math.log10(_MIN_FREQUENCY), math.log10(architecture.max_frequency)
        bands = torch.logspace(*exponents, architecture.n_frequencies)
        bands = bands.repeat_interleave(layout.n_numbers)
        self.frequencies = nn.Parameter(torch.randn(members, 1, len(bands)) * bands * math.tau)
        self.phases = nn.Parameter(torch.rand(members, 1, len(bands)) * math.tau)
        self.gates = nn.Parameter(torch.zeros(members, 1, layout.n_plain))
        n_embedded = sum(layout.code_sizes) * architecture.embedding_size
        self.levels = nn.Parameter(torch.randn(members, n_embedded) * 0.1)
        kind = _variational if architecture.layers == "variational" else StackedLinear
        shapes = pairwise(architecture.sizes(layout))
        self.layers = nn.ModuleList(kind(*shape, members=members) for shape in shapes)
        self.dropout = MCDropout(architecture.dropout) if architecture.layers == "dropout" else None
        own = layout.imputations[[member % len(layout.imputations) for member in range(members)]]
        own = functional.pad(own, (0, architecture.n_extra))
        self.register_buffer("imputations", own[:, None].float())
        if architecture.anchored:
            self.trust = nn.Parameter(torch.zeros(members, 1, 1))
            for name, rows in {"passing": architecture.n_extra, "level": 1, "gain": 1}.items():
                self.register_buffer(name, torch.zeros(members, rows, architecture.n_outputs))

    @torch.no_grad()
    def anchor(self, anchoring: Anchoring) -> None:
        """Start out close to the anchoring's own outputs."""
        self.passing[:], self.level[:] = anchoring.passing, anchoring.level
        self.gain[:] = anchoring.gain
        for weight in self.layers[-1].parameters():
            weight.mul_(_ANCHORED_START)

    def forward(self, x: Tensor) -> Tensor:
        last, hidden = self.layers[-1], self.hidden(x)
        # Likelihoods read one output of all rows at a time, so this layout spares them a copy.
        if isinstance(last, StackedLinear) and not self.training:
            outputs = last.by_output(hidden).mT
        else:
            outputs = last(hidden)
        if not self.architecture.anchored:
            return outputs
        passed = x[..., -self.architecture.n_extra :] @ self.passing
        # The trust in the answer moves as quickly as the correction of it does.
        return self.level + passed + self.gain * (outputs + passed * self.trust)

    def hidden(self, x: Tensor) -> Tensor:
        hidden, rate = x, self.architecture.dropout
        layers: list[Callable[[Tensor], Tensor]] = [self._first_layer, *list(self.layers)[1:-1]]
        for layer in layers:
            hidden = functional.silu(layer(hidden), inplace=not torch.is_grad_enabled())
            if self.training and rate:
                # Members share the mask, since drawing it costs more than the layer does.
                hidden = hidden * ((torch.rand_like(hidden[0]) > rate) / (1 - rate))
            elif self.dropout is not None:
                hidden = self.dropout(hidden)
        return hidden

    def _first_layer(self, x: Tensor) -> Tensor:
        layout, n_frequencies = self.layout, self.architecture.n_frequencies
        if not self.training and needed_for_any(x.isnan()):
            x = torch.where(x.isnan(), self.imputations, x)
        n_encoded = layout.n_plain + len(layout.code_sizes)
        plain = x[..., : layout.n_plain]
        numbers = x[..., : layout.n_numbers].tile(n_frequencies)
        periodic = torch.addcmul(self.phases, numbers, self.frequencies).cos()
        gates = None
        if self.architecture.gating:
            gates = (self.gates * self.architecture.gating).exp()
            periodic = periodic * gates[..., : layout.n_numbers].tile(n_frequencies)
        parts = [x[..., n_encoded:], periodic]
        if layout.code_sizes:
            parts.append(self._embed_codes(x[..., layout.n_plain : n_encoded].long()))
        layer = self.layers[0]
        if not isinstance(layer, StackedLinear) or layout.n_plain < _MANY_INPUTS:
            return layer(self._side_by_side([plain if gates is None else plain * gates, *parts]))
        # Gating the weights spares each member a copy of a wide table's rows.
        own, others = layer.weight.tensor_split([layout.n_plain], 1)
        own = own if gates is None else own * gates.mT
        sums = torch.baddbmm(layer.bias, plain.expand(len(own), -1, -1), own)
        return sums.baddbmm(self._side_by_side(parts), others) if others.shape[1] else sums

    def _side_by_side(self, parts: list[Tensor]) -> Tensor:
        parts = [part.expand(len(self.gates), -1, -1) for part in parts if part.shape[-1]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _embed_codes(self, codes: Tensor) -> Tensor:
        members, size = len(self.levels), self.architecture.embedding_size
        starts = (codes + self._first_levels.to(codes.device))[..., None] * size
        indices = (starts + torch.arange(size, device=codes.device)).flatten(-2)
        found = self.levels.gather(1, indices.expand(members, -1, -1).flatten(1))
        return found.view(members, *indices.shape[-2:])

    @cached_property
    def _first_levels(self) -> Tensor:
        return torch.tensor(
            [0, *accumulate(self.layout.code_sizes[:-1])], device=self.levels.device
        )


@storable("frozen_network")
@dataclass(frozen=True, eq=False)
class FrozenNetwork:
    """A trained `TableNetwork`. It runs in the precision of its inputs."""

    layout: Layout
    architecture: Architecture
    state: ModuleState

    def __post_init__(self) -> None:
        """A file may claim any size. It is believed only if the file's own tensors bear it out."""
        claimed, layout = self.architecture, self.layout
        sizes = claimed.sizes(layout)
        counts = [*sizes, *layout.code_sizes, layout.n_numbers, layout.n_flags, claimed.n_extra]
        each = sum((a + 1) * b for a, b in pairwise(sizes)) + sum(layout.code_sizes) + sizes[0]
        held = sum(values.numel() for values in self.state.tensors.values())
        sensible = min(counts) >= 0 and 0 <= claimed.n_frequencies <= 64
        if not sensible or not 0 < claimed.members * each <= held:
            raise ValueError("a network's architecture does not match its weights")

    def thawed(self) -> TableNetwork:
        with private_randomness(0):
            network = TableNetwork(self.layout, self.architecture)
        self.state.load_into(network)
        return network

    @cached_property
    def module(self) -> TableNetwork:
        return self.thawed().double().eval().requires_grad_(False)

    @cached_property
    def single(self) -> TableNetwork:
        return self.thawed().eval().requires_grad_(False)

    def __call__(self, x: Tensor) -> Tensor:
        """`[opinions, N, outputs]`."""
        run = (self.single if x.dtype == torch.float32 else self.module).forward
        if self.architecture.layers != "plain":
            run = Model(self.module, Categorical(), draws=self.architecture.draws).opinions()  # type: ignore[assignment]
        return torch.cat([run(x[rows]).mT for rows in chunk_slices(x, PASS_ROWS)], 2).mT
