"""Running a model for prediction: in evaluation mode, once for each draw of its random layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.randomness import private_randomness
from dubio.nn import context
from dubio.nn.modes import in_mode
from dubio.nn.roles import RandomLayer
from dubio.predictive.latent import Latent

Output = Tensor | Latent

# Values times draws in one pass. Past this, the draws' activations fall out of cache.
_VALUES_PER_PASS = 1 << 20
_MIN_ROWS = 4


class Opinions:
    """Call it on a batch. The random layers' draws are made once, and serve every batch."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[RandomLayer],
        count: int,
        seed: int,
        stacked: bool,
        anchor: Tensor,
    ) -> None:
        self.model, self.anchor, self.draws = model, anchor, None
        if layers:
            with torch.no_grad(), private_randomness(seed, anchor.device):
                drawn = {layer: layer.draw(count) for layer in layers}
            shared: Any = {layer: own for layer, own in drawn.items() if own is not None}
            self.draws = context.Draws(count, seed, shared, stacked=stacked)

    def __call__(self, x: batches.Inputs) -> Output:
        if self.draws is None:
            return _checked(self.whole(x), x)
        x, parts, done = batches.moved(x, self.anchor), list[Output](), 0
        while not parts or done < batches.count(x):
            size = self._rows_per_pass(self.draws, batches.first(x))
            parts.append(self.whole(batches.take(x, slice(done, done + size))))
            done += size
        return _checked(gather(parts), x)

    def _rows_per_pass(self, draws: context.Draws, x: Tensor) -> int:
        """Until a pass shows where the draws begin, they are taken to begin at the input."""
        per_row = x.shape[1:].numel() * (6 if x.ndim >= 4 else 1)
        cost = max(draws.widest or per_row, 32) * draws.count
        budget = _VALUES_PER_PASS * (16 if self.anchor.is_cuda else 1)
        return max(min(budget // cost, budget // max(per_row, 1)), _MIN_ROWS)

    def whole(self, x: batches.Inputs) -> Output:
        """In one pass. Draws vary slowest, and then members."""
        x = batches.moved(x, self.anchor)
        with torch.no_grad(), in_mode(self.model, training=False):
            return self.model(x) if self.draws is None else self._drawn(self.draws, x)

    def _drawn(self, draws: context.Draws, x: batches.Inputs) -> Output:
        def forward() -> tuple[Tensor, ...]:
            output = self.model(x, context.Pass(draws=draws))
            return (output.mean, output.std) if isinstance(output, Latent) else (output,)

        with private_randomness(draws.seed, self.anchor.device):
            parts = [
                p.flatten(0, 1) for p in draws.run(forward, batches.count(x), self.anchor.device)
            ]
        return parts[0] if len(parts) == 1 else Latent(parts[0], parts[1])


def _checked(output: Output, x: batches.Inputs) -> Output:
    n_rows = (output.mean if isinstance(output, Latent) else output).shape[1]
    if batches.first(x).ndim == 1 and n_rows != batches.count(x):
        raise ValueError(
            f"x has shape [{batches.count(x)}], with no axis of rows; for one row, pass x[None]"
        )
    return output


def gather(parts: Sequence[Any]) -> Output:
    """Join batches along the rows."""
    if len(parts) == 1:
        return parts[0]
    return Latent.cat(parts) if isinstance(parts[0], Latent) else torch.cat(list(parts), 1)
