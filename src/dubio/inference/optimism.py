"""How much better a regression network does on its training rows than on new ones.

Those rows cannot show it, even through leave-one-out formulas, since they shaped the features. So
a twin of the network starts from random weights, trains on most of them until it fits as closely,
and is scored on the rest. The gap between its two errors is the optimism (Efron 1983).
"""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from dubio._base import batches, distributed
from dubio._base.checks import match_targets
from dubio._base.grid import Grid
from dubio._base.linalg import in_float64
from dubio._base.randomness import private_randomness
from dubio.calibration.noise_repair import NoiseRepair, can_repair
from dubio.inference.curvature import Loader
from dubio.inference.probing import run
from dubio.likelihoods.numbers import MeanAndScale
from dubio.model import Model
from dubio.predictive import RegressionPredictive

_MIN_ROWS, _MAX_ROWS = 20, 20_000
_ROWS_PER_WEIGHT = 20  # With more rows than this for each weight, the optimism is a few percent.
_FOLDS, _ENOUGH_HELD_OUT = 8, 400
_BATCH_ROWS, _LEARNING_RATE = 128, 3e-3
# For all twins together: some seconds on a CPU. Fewer passes than `_MIN_EPOCHS` would show nothing.
_MAX_FLOPS, _MAX_STEPS, _MIN_EPOCHS = 4e11, 8000, 20
_MEMORISED = 0.1  # Once the training error is this share of the held-out error, the gap is known.


@dataclass(frozen=True)
class _Rows:
    """Inputs, their targets and the network's squared errors, both `[N, positions, D]`."""

    x: batches.Inputs
    y: Tensor
    squares: Tensor
    axis: int | None


def _mean(values: Tensor) -> Tensor:
    """For each target. A map may have gaps."""
    return values.nanmean((0, 1))


def _by_position(output: Tensor, axis: int | None) -> Tensor:
    output = output[:, None] if output.ndim == 1 else output
    return Grid.of(output.shape, axis).outputs_last(output)[:, None].flatten(1, -2)


def _has_plenty_of_positions(likelihood: MeanAndScale, loader: Loader, n_weights: int) -> bool:
    n_outcomes = 0
    for _, y in batches.pairs(loader):
        if y[0].numel() <= len(likelihood.log_std):
            return False
        n_outcomes += int((~y.isnan()).sum()) // len(likelihood.log_std)
        if n_outcomes * distributed.world_size() >= _ROWS_PER_WEIGHT * n_weights:
            return True
    return False


@torch.inference_mode(False)
def repair_optimism(model: Model, network: nn.Module, loader: Loader) -> None:
    """Widen a model whose "learned" noise was measured on the rows that trained its `network`."""
    likelihood = model.likelihood
    if not isinstance(likelihood, MeanAndScale) or likelihood.scale != "learned":
        return
    trained = _trained_weights(network)
    # For a single layer, the posterior already allows for what the layer has absorbed.
    if sum(weight.ndim > 1 for weight in trained.values()) < 2:
        return
    n_weights = sum(weight.numel() for weight in trained.values())
    if distributed.averaged(
        torch.tensor(float(_has_plenty_of_positions(likelihood, loader, n_weights)))
    ):
        return
    step_flops = _BATCH_ROWS * _training_flops(network, next(batches.pairs(loader))[0])
    max_steps = min(int(_MAX_FLOPS / step_flops), _MAX_STEPS)
    max_rows = min(max_steps * _BATCH_ROWS // _MIN_EPOCHS, _MAX_ROWS)
    rows = _first_rows(network, likelihood, loader, max_rows)
    if rows is None:
        warnings.warn(
            "this network is too large, or its batches too uneven, to test whether it memorised "
            "its training rows, which would make its noise too small; calibrate on fresh rows, "
            "and use predict_interval",
            stacklevel=4,
        )
    elif _MIN_ROWS <= len(rows.y) < _ROWS_PER_WEIGHT * n_weights:
        with private_randomness(0):
            held_out, least = _twin_errors(network, trained, rows, max_steps)
        _widen(model, rows, held_out, least)


def _trained_weights(network: nn.Module) -> dict[str, Tensor]:
    """A network that is frozen throughout was frozen after its training."""
    weights: dict[str, Tensor] = dict(network.named_parameters())
    return {name: own for name, own in weights.items() if own.requires_grad} or weights


def _training_flops(network: nn.Module, x: batches.Inputs) -> float:
    """For one row. The backward pass costs twice as much as the forward one."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        run(network, batches.take(x, slice(1)))
    # Recurrent layers are not counted, but use each weight at least once.
    forward = max(counter.get_total_flops(), 2 * sum(p.numel() for p in network.parameters()))
    return 3 * float(distributed.averaged(torch.tensor(float(forward))))


def _first_rows(
    network: nn.Module, likelihood: MeanAndScale, loader: Loader, max_rows: int
) -> _Rows | None:
    """With targets on the outputs' scale. None if too few of them fit, or they cannot be joined."""
    own = []
    n_rows = 0
    for x, y in batches.pairs(loader):
        with torch.no_grad():
            raw = in_float64(run(network, x)).cpu()
        output = _by_position(raw, likelihood.axis)
        y = Grid.of(raw.shape, likelihood.axis).flattened_targets(y.to(output))
        y = match_targets(y, output.flatten(0, 1).shape).view_as(output)
        y = y if likelihood.location_is_mean else y.log()
        own.append(_Rows(batches.each(x, Tensor.cpu), y, (output - y).square(), likelihood.axis))
        n_rows += len(y)
        if n_rows > max_rows:
            break
    parts = [part for process in distributed.gathered(own) for part in process]
    pairs = [(part.x, part.y) for part in parts]
    if max_rows < min(sum(len(y) for _, y in pairs), _MAX_ROWS):
        return None
    if not all(batches.can_join(pair, pairs[0]) for pair in pairs):
        return None
    x = batches.joined([part.x for part in parts])
    return _Rows(
        x, torch.cat([p.y for p in parts]), torch.cat([p.squares for p in parts]), likelihood.axis
    )


def _twin_errors(
    network: nn.Module, trained: dict[str, Tensor], rows: _Rows, max_steps: int
) -> tuple[Tensor, Tensor]:
    """The mean squared error to expect on new rows, and the least that twins had on the way."""
    order = torch.randperm(len(rows.y))
    n_twins = min(math.ceil(_ENOUGH_HELD_OUT * _FOLDS / len(order)), _FOLDS)
    optimisms, least_errors = [], []
    for fold in range(n_twins):
        is_held = torch.arange(len(order)) % _FOLDS == fold
        twin = _Twin(network, trained, rows)
        optimism, least = twin.train(order[~is_held], order[is_held], max_steps // n_twins)
        optimisms.append(optimism)
        least_errors.append(least)
    held_out = _mean(rows.squares) + torch.stack(optimisms).mean(0).nan_to_num().clamp(min=0)
    return held_out, torch.stack(least_errors).mean(0)


class _Twin:
    """The network's code with new weights. Its outputs start near the targets, in any units."""

    def __init__(self, network: nn.Module, trained: dict[str, Tensor], rows: _Rows) -> None:
        self.network = network
        self.rows = rows
        self.weights = {name: _fresh(own) for name, own in trained.items()}
        self.level = _mean(rows.y)
        self.spread = _mean((rows.y - self.level).square()).sqrt().clamp(min=1e-12)
        with torch.no_grad():
            start = self._outputs(torch.randperm(len(rows.y))[:_BATCH_ROWS])
        self.offset, self.gain = _mean(start), 1 / start.std((0, 1)).clamp(min=1)

    def train(self, inside: Tensor, held: Tensor, max_steps: int) -> tuple[Tensor, Tensor]:
        """Its optimism once it fits as closely as the network, and its least held-out error."""
        optimiser = torch.optim.Adam(self.weights.values(), _LEARNING_RATE)
        goal, own_held = _mean(self.rows.squares[inside]), _mean(self.rows.squares[held])
        least = torch.full_like(goal, math.inf)
        n_steps = 0
        while True:
            # Checks grow rarer, since each costs a pass over the rows.
            for _ in range(1 + n_steps // 8):
                batch = inside[torch.randperm(len(inside))[:_BATCH_ROWS]]
                with torch.enable_grad():
                    optimiser.zero_grad()
                    self._errors(batch).nan_to_num().square().mean().backward()
                optimiser.step()
                n_steps += 1
            fitted, held_out = self._mean_square(inside), self._mean_square(held)
            least = least.fmin(held_out)
            if n_steps >= max_steps or not (fitted > goal.maximum(_MEMORISED * held_out)).any():
                # Comparing with the network on the same rows cancels the luck of the split.
                return (held_out - own_held) - (fitted - goal).clamp(min=0), least - own_held + goal

    @torch.no_grad()
    def _mean_square(self, positions: Tensor) -> Tensor:
        errors = torch.cat([self._errors(part) for part in positions.split(8 * _BATCH_ROWS)])
        return _mean((errors * self.spread).square())

    def _errors(self, positions: Tensor) -> Tensor:
        """In units of the targets' spread."""
        targets = (self.rows.y[positions] - self.level) / self.spread
        return (self._outputs(positions) - self.offset) * self.gain - targets

    def _outputs(self, positions: Tensor) -> Tensor:
        x = batches.moved(batches.take(self.rows.x, positions), batches.anchor_of(self.network))
        weights = {
            name: own.to(self.network.get_parameter(name)) for name, own in self.weights.items()
        }
        output = batches.call_with(self.network, weights, x)
        return _by_position(output, self.rows.axis).cpu().double()


def _fresh(weight: Tensor) -> Tensor:
    """torch's usual start for a matrix. Biases and scales hold too little to matter, and stay."""
    values = weight.detach().to("cpu", torch.float32, copy=True)
    if values.ndim > 1:
        nn.init.kaiming_uniform_(values, a=math.sqrt(5))
    return values.to(weight.device).requires_grad_()


def _widen(model: Model, rows: _Rows, held_out: Tensor, least: Tensor) -> None:
    """Noise is at most the `least` error that the twins had, so the rest of it is epistemic."""
    some = slice(None, None, math.ceil(len(rows.y) / _ENOUGH_HELD_OUT))
    predictive = model.predict(batches.take(rows.x, some))
    if isinstance(predictive, RegressionPredictive) and can_repair(predictive):
        means, variances = (part.cpu() for part in predictive.mixture.moments())
        within, between = variances.mean((0, 1)), means.var(0, correction=0).mean(0)
        needed = (held_out.view_as(within) - between).maximum(within)
        shared = 1 - least.view_as(within).clamp(within, needed) / needed
        model.noise_repair = NoiseRepair(torch.ones_like(within), (needed / within).sqrt(), shared)
    else:  # A log-normal's spread cannot be scaled apart from its mean, so its own scale grows.
        log_std = model.likelihood.get_parameter("log_std").detach()
        log_std.clamp_(min=held_out.log().to(log_std) / 2)
