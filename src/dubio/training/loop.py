"""The training loop. It never asks which method it trains."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from torch.optim import Optimizer

from dubio.batches import Inputs
from dubio.model import Model
from dubio.nn.modes import in_mode
from dubio.randomness import private_randomness
from dubio.training.data import Loaded, Rows, WeightedBatch, endless, held_out_score

_WARM_UP = 0.05
_MAX_RECOVERIES = 5
_AUTO_SHARE, _AUTO_MIN_ROWS = 0.1, 200
_AUTO_CHECKS = 40


class DivergenceError(RuntimeError):
    """Training blew up, and lower learning rates did not help."""


@dataclass
class History:
    """One entry for each check: each epoch, or at even steps if `epochs` was not given.

    Losses are mean negative log-likelihoods: a member's on the training rows, and the whole
    model's on the validation rows.
    """

    steps: list[int] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_step: int = 0
    recoveries: int = 0


def fit(
    model: Model,
    x: Inputs,
    y: Any = None,
    *,
    weight: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    lr: float | None = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    validation: Any = "auto",
    patience: int = 10,
    checks: int | None = None,
    averaging: float = 0.0,
    n_train: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train `model` in place, on its own device, on tensors `x` and `y` or on a DataLoader `x`.

    The learning rate warms up and then falls linearly to zero. If the loss blows up, training
    returns to the last sound weights with a tenth of the rate.

    Args:
        weight: One for each row.
        epochs, steps: How long to train. The default is 100 epochs, within 2,000 to 20,000 steps.
        lr: The peak learning rate. The default is 0.01, less for wide layers, or the optimizer's.
        optimizer: An optimizer, or its class. The default is Adam.
        validation: A share of the rows, a pair `(x, y)`, a DataLoader, a function from the model
            to a loss, or None. The weights that score best on it are kept. "auto" holds out a
            tenth of 200 rows or more, unless `epochs` or `steps` is given.
        patience: Stop after this many checks without a better validation loss.
        checks: How many times to check. The default is once an epoch, or 40 times.
        averaging: The decay of a moving average of the weights, which is then what is kept.
        n_train: The number of rows in a loader that cannot tell; saves a pass to count them.
        progress: Whether to show a bar. The default shows one on a terminal.
    """
    for name, value in {"epochs": epochs, "steps": steps, "batch_size": batch_size}.items():
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1; got {value!r}")
    anchor = model.anchor()
    with private_randomness(seed, anchor.device), in_mode(model, training=True):
        rows: Rows | Loaded
        if y is None:
            rows = Loaded.checked(model, x, n_train)
        else:
            rows = Rows.checked(model, x, y, weight, batch_size)
        if isinstance(validation, str) and validation == "auto":
            enough = isinstance(rows, Rows) and rows.n_rows >= _AUTO_MIN_ROWS
            validation = _AUTO_SHARE if enough and not (epochs or steps) else None
        rows, score = _with_validation(model, rows, validation)
        steps = steps or (epochs * len(rows) if epochs else min(max(100 * len(rows), 2000), 20_000))
        checks = min(checks or epochs or _AUTO_CHECKS, steps)
        model.conformal = None
        run = _Run(model, _optimizer(model, optimizer, lr), rows, steps, averaging)
        with torch.enable_grad(), _bar(steps, progress) as advance:
            return run.train(checks, score, patience, advance)


class _Run:
    def __init__(
        self, model: Model, optimizer: Optimizer, rows: Rows | Loaded, steps: int, averaging: float
    ) -> None:
        self.model, self.optimizer, self.steps = model, optimizer, steps
        self.n_train, self.stream = rows.n_rows, endless(rows, model.anchor())
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.averaging = averaging
        self.kept = copy.deepcopy(model) if averaging else model
        self.live, self.averaged = list(model.parameters()), list(self.kept.parameters())
        self.history = History()

    def train(
        self,
        checks: int,
        score: Callable[[Model], float] | None,
        patience: int,
        advance: Callable[[int], None],
    ) -> History:
        history, best_loss, waited = self.history, math.inf, 0
        sound = best = initial = _snapshot(self.model)
        failed_at = None
        start_loss, members = self._starting_loss()
        try:
            while len(history.steps) < checks and waited < patience:
                start = history.steps[-1] if history.steps else 0
                stop = (len(history.steps) + 1) * self.steps // checks
                losses = torch.stack([self._step(step, advance) for step in range(start, stop)])
                loss = float(losses.median()) / members
                if self._diverged(loss, start_loss):
                    if failed_at == start:  # The blow-up had begun before that snapshot.
                        sound, best_loss, waited = initial, math.inf, 0
                        history = self.history = History(recoveries=history.recoveries)
                    failed_at = start
                    self._recover(sound, loss)
                    continue
                sound = _snapshot(self.kept)
                history.steps.append(stop)
                history.loss.append(float(losses.mean()) / members)
                if score is not None:
                    with torch.no_grad():
                        history.validation_loss.append(score(self.kept))
                    if not history.validation_loss[-1] < best_loss:
                        waited += 1
                        continue
                    best_loss, waited = history.validation_loss[-1], 0
                best, history.best_step = sound, stop
        finally:
            self.model.load_state_dict(best)
            self.model.zero_grad()
            for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
                group["lr"] = peak
        if not history.best_step:
            raise ValueError("the validation loss is never finite: look for NaN in those rows")
        return history

    def _starting_loss(self) -> tuple[float, int]:
        x, y, _ = next(self.stream)
        with torch.no_grad():
            losses = self.model.likelihood.loss(self.model.outputs(x), y)
        return float(losses.mean()), len(losses)

    def _step(self, step: int, advance: Callable[[int], None]) -> Tensor:
        done = (step + 1) / self.steps
        share = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP) + 0.01)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * share * 0.1**self.history.recoveries
        loss: Any = self.optimizer.step(partial(self._gradient, next(self.stream)))
        if self.averaging:
            # Early on the average forgets quickly, so that the random start leaves no trace.
            decay = min(self.averaging, step / (step + 4))
            with torch.no_grad():
                torch._foreach_lerp_(self.averaged, self.live, 1 - decay)  # type: ignore[arg-type]
                for kept, live in zip(self.kept.buffers(), self.model.buffers(), strict=True):
                    kept.copy_(live)
        advance(step + 1)
        detached: Tensor = loss.detach()
        return detached

    def _gradient(self, batch: WeightedBatch) -> Any:
        for parameter in self.live:
            parameter.grad = None
        x, y, weight = batch
        loss = self.model.loss(x, y, self.n_train, weight)
        loss.backward()
        return loss

    def _diverged(self, loss: float, start_loss: float) -> bool:
        finite = all(parameter.isfinite().all() for parameter in self.live)
        return not (finite and loss <= start_loss + 2 * abs(start_loss) + 5)

    def _recover(self, sound: dict[str, Tensor], loss: float) -> None:
        self.history.recoveries += 1
        if self.history.recoveries > _MAX_RECOVERIES:
            raise DivergenceError(
                f"training diverged (loss {loss:.3g}), even at 1/{10**_MAX_RECOVERIES} of the "
                "learning rate. Look for NaN in x or y, and scale both to about one"
            )
        self.model.load_state_dict(sound)
        self.kept.load_state_dict(sound)
        self.optimizer.state.clear()


def _snapshot(model: Model) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in model.state_dict().items()}


def _optimizer(
    model: Model, given: Optimizer | Callable[..., Optimizer] | None, lr: float | None
) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no parameters to train")
    if given is None:
        # Adam moves every weight by about lr, so a wide layer's output moves by far more.
        widest = max(max(parameter.shape, default=1) for parameter in parameters)
        rate = 0.01 * min(1, 64 / widest) ** 0.75 if lr is None else lr
        return torch.optim.Adam(parameters, rate, betas=(0.9, 0.99), fused=True)
    if not isinstance(given, Optimizer):
        return given(parameters) if lr is None else given(parameters, lr=lr)
    if lr is not None:
        raise ValueError("pass lr or an optimizer that already has one, not both")
    held = {parameter for group in given.param_groups for parameter in group["params"]}
    if held.isdisjoint(parameters):
        raise ValueError("the optimizer holds other parameters: build it on model.parameters()")
    return given


def _with_validation(
    model: Model, rows: Rows | Loaded, validation: Any
) -> tuple[Rows | Loaded, Callable[[Model], float] | None]:
    if validation is None or callable(validation):
        return rows, validation
    if isinstance(validation, float):
        if not isinstance(rows, Rows):
            raise ValueError("a loader cannot be split: pass a second loader as validation")
        rows, held_out = rows.split(validation)
        return rows, held_out_score(held_out)
    if isinstance(validation, tuple):
        x, y = validation
        return rows, held_out_score(Rows.checked(model, x, y, None, 1))
    return rows, held_out_score(Loaded.checked(model, validation))


@contextmanager
def _bar(steps: int, shown: bool | None) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    if not (console.is_terminal if shown is None else shown):
        yield lambda _: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("Training", total=steps)
        yield lambda step: bar.update(task, completed=step)
