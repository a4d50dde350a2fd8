"""The network for tables: M perceptrons over the raw inputs and learned waves of each number."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.batches import split_rows
from dubio._base.randomness import private_randomness
from dubio.likelihoods import Categorical
from dubio.model import Model
from dubio.nn import DenseVariational, MCDropout, Stacked, StackedLinear
from dubio.storage import storable
from dubio.tabular.features.encoder import Layout

DRAWS = 10
_CODE_SIZE = 4
_LOWEST_FREQUENCY = 0.05


@storable
@dataclass(frozen=True)
class Shape:
    """`waves` for each number start at up to `frequency` cycles a standard deviation.

    `n_extra` more inputs follow the encoded ones. Each input has a gate that can fade it out,
    which learns `gating` times as fast as the weights. `layers` is "plain", or "dropout" or
    "variational" to draw at prediction.
    """

    members: int
    width: int
    n_outputs: int
    waves: int
    frequency: float
    n_extra: int = 0
    dropout: float = 0.0
    gating: float = 0.0
    layers: str = "plain"

    def sizes(self, layout: Layout) -> list[int]:
        """The width of each layer's input, and then of the output."""
        embedded = self.waves * layout.n_numbers + len(layout.code_sizes) * _CODE_SIZE
        return [layout.n_plain + self.n_extra + embedded, self.width, self.width, self.n_outputs]


class TableNetwork(Stacked):
    """`[N, columns]`, or `[M, N, columns]` for each member's own rows, to `[M, N, outputs]`.

    The waves are the periodic embeddings of Gorishniy et al. (2022). Every tensor in the state
    has the members on its first axis.
    """

    stand_ins: Tensor

    def __init__(self, layout: Layout, shape: Shape) -> None:
        super().__init__()
        self.layout, self.shape, members = layout, shape, shape.members
        bands = torch.logspace(
            math.log10(_LOWEST_FREQUENCY), math.log10(shape.frequency), shape.waves
        ).repeat_interleave(layout.n_numbers)
        self.frequencies = nn.Parameter(torch.randn(members, 1, len(bands)) * bands * math.tau)
        self.phases = nn.Parameter(torch.rand(members, 1, len(bands)) * math.tau)
        self.gates = nn.Parameter(torch.zeros(members, 1, layout.n_plain))
        self.levels = nn.Parameter(torch.randn(members, sum(layout.code_sizes) * _CODE_SIZE) * 0.1)
        sizes = shape.sizes(layout)
        kind = DenseVariational if shape.layers == "variational" else StackedLinear
        self.layers = nn.ModuleList(kind(*pair, members=members) for pair in pairwise(sizes))
        self.dropout = MCDropout(shape.dropout) if shape.layers == "dropout" else None
        own = layout.stand_ins[[member % len(layout.stand_ins) for member in range(members)]]
        self.register_buffer("stand_ins", functional.pad(own, (0, shape.n_extra))[:, None].float())

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[-1](self.hidden(x))

    def hidden(self, x: Tensor) -> Tensor:
        hidden, rate = self.embed(x), self.shape.dropout
        for layer in list(self.layers)[:-1]:
            hidden = functional.silu(layer(hidden), inplace=not torch.is_grad_enabled())
            if self.training and rate:
                # Members share the mask, since drawing it costs more than the layer does.
                hidden = hidden * ((torch.rand_like(hidden[0]) > rate) / (1 - rate))
            elif self.dropout is not None:
                hidden = self.dropout(hidden)
        return hidden

    def embed(self, x: Tensor) -> Tensor:
        layout = self.layout
        if not self.training and (torch.compiler.is_exporting() or x.isnan().any()):
            x = torch.where(x.isnan(), self.stand_ins, x)
        end = layout.n_plain + len(layout.code_sizes)
        numbers = x[..., : layout.n_numbers].tile(self.shape.waves)
        plain = x[..., : layout.n_plain]
        waves = torch.addcmul(self.phases, numbers, self.frequencies).cos()
        if self.shape.gating:
            gates = (self.gates * self.shape.gating).exp()
            plain = plain * gates
            waves = waves * gates[..., : layout.n_numbers].tile(self.shape.waves)
        parts = [plain, x[..., end:], waves]
        if layout.code_sizes:
            parts.append(self._look_up(x[..., layout.n_plain : end].long()))
        parts = [part.expand(len(waves), -1, -1) for part in parts if part.shape[-1]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _look_up(self, codes: Tensor) -> Tensor:
        members = len(self.levels)
        places = (codes + self._starts.to(codes.device))[..., None] * _CODE_SIZE
        places = (places + torch.arange(_CODE_SIZE, device=codes.device)).flatten(-2)
        found = self.levels.gather(1, places.expand(members, -1, -1).flatten(1))
        return found.view(members, *places.shape[-2:])

    @cached_property
    def _starts(self) -> Tensor:
        starts = [0, *accumulate(self.layout.code_sizes[:-1])]
        return torch.tensor(starts, device=self.levels.device)


@storable
@dataclass(frozen=True, eq=False)
class FrozenNetwork:
    """A trained `TableNetwork`. It runs in float64, so that no answer depends on its batch."""

    layout: Layout
    shape: Shape
    state: dict[str, Tensor]

    def __post_init__(self) -> None:
        """A file may claim any shape. It is believed only if the file's own tensors bear it out."""
        shape, layout = self.shape, self.layout
        sizes = shape.sizes(layout)
        counts = [*sizes, *layout.code_sizes, layout.n_numbers, layout.n_flags, shape.n_extra]
        each = sum((a + 1) * b for a, b in pairwise(sizes)) + sum(layout.code_sizes) + sizes[0]
        held = sum(values.numel() for values in self.state.values())
        if min(counts) < 0 or not 0 <= shape.waves <= 64 or not 0 < shape.members * each <= held:
            raise ValueError("a network's shape does not match its weights")

    def thawed(self, dtype: torch.dtype = torch.float32) -> TableNetwork:
        with private_randomness(0):
            network = TableNetwork(self.layout, self.shape)
        state = {name: value.to(dtype, copy=True) for name, value in self.state.items()}
        network.load_state_dict(state, assign=True)
        return network

    @cached_property
    def module(self) -> TableNetwork:
        return self.thawed(torch.float64).eval().requires_grad_(False)

    def __call__(self, x: Tensor) -> Tensor:
        """`[opinions, N, outputs]`."""
        run: Any = self.module
        if self.shape.layers != "plain":
            run = Model(self.module, Categorical(), draws=DRAWS).opinions()
        return torch.cat([run(chunk) for chunk in split_rows(x, 256)], 1)
