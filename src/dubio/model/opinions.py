"""Running a model for prediction: in evaluation mode, once for each draw of its random layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.randomness import private_randomness
from dubio._base.replicas import replica
from dubio.nn.context import Draws, Pass, row_cost
from dubio.nn.dropout import WithDropout
from dubio.nn.roles import RandomLayer
from dubio.predictive.latent import Latent

Output = Tensor | Latent

BATCH_ROWS = 1024
# Values times draws in one pass. Past this, the draws' activations fall out of cache.
_VALUES_PER_PASS = 1 << 20
_GPU_FACTOR = 16  # A GPU needs more work in each pass to stay busy.
# For maps, in one piece of a batch. A first piece of images is smaller, since its size is unknown.
_OUTPUTS_PER_PIECE, _FIRST_PIECE_SHARE = 1 << 22, 0.25
_HUGE_ROW = 4  # In budgets. Such a row goes alone.
_MIN_ROWS, _MIN_ROW_COST = 4, 32  # Under these, a pass's overhead outweighs the cache.


class Opinions:
    """Call it on a batch. The random layers' draws are made once, and serve every batch.

    It runs a replica of the model, so the model's modes stay as they are.
    """

    def __init__(
        self, model: nn.Module, layers: Sequence[RandomLayer], draws: Draws, anchor: Tensor
    ) -> None:
        self._outputs_per_position: float | None = None
        with torch.no_grad():
            self.model, *twins = replica(nn.ModuleList([model, *layers]))
        layers = [twin for twin in twins if isinstance(twin, RandomLayer)]
        self.anchor = anchor
        self.draws = draws if layers else None
        self._switched_off = [layer for layer in layers if isinstance(layer, WithDropout)]
        drawing = [layer for layer in layers if type(layer).draw is not RandomLayer.draw]
        if drawing:
            with torch.no_grad(), private_randomness(draws.seed, anchor.device):
                drawn = {layer: layer.draw(draws.count) for layer in drawing}
            draws.shared = {layer: own for layer, own in drawn.items() if own is not None}

    def __call__(self, x: batches.Inputs) -> Output:
        if self.draws is None:
            return _checked(self.in_one_pass(x), x)
        x = batches.moved(x, self.anchor)
        parts: list[Output] = []
        done = 0
        while not parts or done < batches.count(x):
            size = self._rows_per_pass(self.draws, batches.first(x))
            parts.append(self.in_one_pass(batches.take(x, slice(done, done + size))))
            done += size
        return _checked(gather(parts), x)

    def in_pieces(self, x: batches.Inputs) -> Iterator[tuple[batches.Inputs, Output]]:
        """Consecutive rows and their outputs. Maps come a few at a time, which bounds memory."""
        n_rows = batches.count(x)
        done = 0
        while done < max(n_rows, 1):
            size = self._rows_per_piece(batches.first(x))
            piece = x if size >= n_rows and not done else batches.take(x, slice(done, done + size))
            output = self(piece)
            mean = mean_of(output)
            n_positions = max(batches.count(piece) * batches.positions_in(batches.first(x)), 1)
            self._outputs_per_position = mean.numel() / n_positions if mean.ndim > 3 else 0.0
            yield piece, output
            done += size

    def _rows_per_piece(self, x: Tensor) -> int:
        if self._outputs_per_position:
            budget = min(
                batches.POSITIONS_PER_PIECE, _OUTPUTS_PER_PIECE / self._outputs_per_position
            )
        elif self._outputs_per_position is None and x.ndim >= 4:
            budget = _FIRST_PIECE_SHARE * batches.POSITIONS_PER_PIECE
        else:
            return max(len(x), 1)
        budget *= _GPU_FACTOR if self.anchor.is_cuda else 1
        return max(int(budget / batches.positions_in(x)), 1)

    def _rows_per_pass(self, draws: Draws, x: Tensor) -> int:
        """Until a pass shows where the draws begin, they are taken to begin at the input."""
        per_row = row_cost(x, len(x))
        cost = max(draws.widest or per_row, _MIN_ROW_COST) * draws.count
        budget = _VALUES_PER_PASS * (_GPU_FACTOR if self.anchor.is_cuda else 1)
        is_huge = cost > _HUGE_ROW * budget
        return max(budget // max(cost, per_row), 1 if is_huge else _MIN_ROWS)

    def in_one_pass(self, x: batches.Inputs) -> Output:
        """In one pass. Draws vary slowest, and then members."""
        x = batches.moved(x, self.anchor)
        with torch.no_grad():
            return self.model(x) if self.draws is None else self._drawn(self.draws, x)

    def _drawn(self, shared: Draws, x: batches.Inputs) -> Output:
        def forward() -> tuple[Tensor, ...]:
            output = self.model(x, Pass(draws=draws))
            return (output.mean, output.std) if isinstance(output, Latent) else (output,)

        while self._switched_off:
            self._switched_off.pop().switch_on(x, shared)
        draws = replace(shared, n_rows=batches.count(x))  # Another thread may be in a pass too.
        mean, *std = (part.flatten(0, 1) for part in draws.run(forward, self.anchor.device))
        shared.learn_from(draws)
        return Latent(mean, std[0]) if std else mean


def mean_of(output: Output) -> Tensor:
    """In the shape that the network gave it, after the opinions' axis."""
    if not isinstance(output, Latent):
        return output
    return output.mean if output.grid is None else output.grid.arranged(output.mean, 1)


def rows_of(output: Output, rows: Tensor) -> Output:
    return output[rows] if isinstance(output, Latent) else output[:, rows]


def _checked(output: Output, x: batches.Inputs) -> Output:
    n_rows = mean_of(output).shape[1]
    if batches.first(x).ndim == 1 and n_rows != batches.count(x):
        raise ValueError(
            f"x has shape [{batches.count(x)}], with no axis of rows; for one row, pass x[None]"
        )
    return output


def gather(parts: Sequence[Output]) -> Output:
    """Join batches along the rows."""
    if len(parts) == 1:
        return parts[0]
    latents = [part for part in parts if isinstance(part, Latent)]
    return Latent.cat(latents) if latents else torch.cat([mean_of(part) for part in parts], 1)
