"""One run of training: steps, checks, recovery from divergence, and checkpoints."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dubio import storage
from dubio._base import distributed
from dubio._base.linalg import in_float64
from dubio.model import Model
from dubio.model.opinions import mean_of
from dubio.nn import context
from dubio.nn.modes import in_mode
from dubio.training.data import Batch, Stream

Score = Callable[[Model], float]

_WARM_UP = 0.05  # Of the schedule. Longer is safer from a poor start, and leaves less at the peak.
_FINAL_LR_SHARE = 0.01  # So that the last steps still move.
# A poor start gives huge gradients, which Adam would remember. Later, clipping would bias the fit.
_CLIPPED_SHARE, _MAX_EARLY_NORM = 0.2, 30.0
_RELATIVE_RISE, _ABSOLUTE_RISE = 2, 5  # Over the first loss. Less takes noise for divergence.
_MAX_RECOVERIES = 5  # Each divides the learning rate by ten.
_WORK_PER_CHECK = 12  # When time is short, training gets this many times as long as checking.


class DivergenceError(RuntimeError):
    """Training blew up, and lower learning rates did not help."""


@dataclass
class History:
    """One entry for each check: each epoch, or at even steps if `epochs` was not given.

    `loss` is a member's mean training loss. `validation_loss` is the whole model's mean negative
    log-likelihood.
    """

    steps: list[int] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_step: int = 0
    recoveries: int = 0


@dataclass(frozen=True)
class Plan:
    steps: int
    checks: int
    patience: int
    averaging: float
    time_limit: float | None
    clips: bool


class Run:
    """`kept` is the model, or its moving average. `stable` is its state at the last good check."""

    def __init__(self, model: Model, optimizer: Optimizer, stream: Stream, plan: Plan) -> None:
        self.model = model
        self.optimizer = optimizer
        self.stream = stream
        self.plan = plan
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.kept = copy.deepcopy(model) if plan.averaging else model
        self.live, self.averaged = list(model.parameters()), list(self.kept.parameters())
        self.history = History()
        self.best_loss = math.inf
        self.waited = 0
        self.initial = self.best = self.stable = _snapshot(model)
        self.failed_at: int | None = None
        self.start_loss, self.members = self._starting_loss()
        self.began = self.rest_until = time.monotonic()

    def train(
        self, score: Score | None, advance: Callable[[float], None], after_check: Callable[[], None]
    ) -> History:
        try:
            while len(self.history.steps) < self.plan.checks and self.waited < self.plan.patience:
                start = step = self.history.steps[-1] if self.history.steps else 0
                goal = self._next_check(start)
                losses: list[Tensor] = []
                while not losses or self._done(step + 1) <= goal + 1e-12 or not self._rested(step):
                    step += 1
                    losses.append(self._step(step))
                    advance(self._done(step))
                paused = time.monotonic()
                self._check(start, step, torch.stack(losses), score)
                after_check()
                self.rest_until = paused + _WORK_PER_CHECK * (time.monotonic() - paused)
                if (goal >= 1 or self._done(0) >= 1) and self.history.steps[-1:] == [step]:
                    break
        finally:
            self.model.load_state_dict(self.best)
            self.model.zero_grad()
            self._set_rates(1.0, 0)
        if not self.history.best_step:
            raise ValueError("the validation loss is never finite: look for NaN in those rows")
        return self.history

    def _next_check(self, step: int) -> float:
        """The share of the schedule at which it is due."""
        if self.plan.time_limit is None:
            return (len(self.history.steps) + 1) / self.plan.checks
        return min(self._done(step) + 1 / self.plan.checks, 1)

    def _rested(self, step: int) -> bool:
        """Once the clock is ahead of the steps, checks wait and leave most of the time to them."""
        on_schedule = self._done(0) <= (step + 1) / self.plan.steps
        return on_schedule or time.monotonic() >= self.rest_until or self._done(step + 1) > 1

    def _done(self, step: int) -> float:
        """The share of the schedule that has passed, in steps or on the clock."""
        limit = self.plan.time_limit or math.inf
        return max(step / self.plan.steps, (time.monotonic() - self.began) / limit)

    def _starting_loss(self) -> tuple[float, int]:
        x, y, weight = self.stream.first
        with torch.no_grad(), in_mode(self.model, training=False):
            members = len(mean_of(self.model(x)))
            loss = self.model.loss(x, y, self.stream.n_rows, weight)
        return float(distributed.averaged(loss)) / members, members

    def _set_rates(self, share: float, recoveries: int) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * share * 0.1**recoveries

    def _step(self, step: int) -> Tensor:
        done = min(self._done(step), 1)
        share = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP) + _FINAL_LR_SHARE)
        self._set_rates(share, self.history.recoveries)
        clip = self.plan.clips and done < _CLIPPED_SHARE
        # torch types a closure's loss as a float, though every optimizer hands the tensor on.
        closure: Any = partial(self._gradient, *next(self.stream), clip)
        loss = self.optimizer.step(closure)
        if self.plan.averaging:
            # Early on the average forgets quickly, so that the random start leaves no trace.
            decay = min(self.plan.averaging, (step - 1) / (step + 3))
            get_ema_multi_avg_fn(decay)(self.averaged, self.live, None)
        return loss.detach()

    def _gradient(self, batch: Batch, total_rows: int, clip: bool) -> Tensor:
        for parameter in self.live:
            parameter.grad = None
        x, y, weight = batch
        with context.during(context.Pass(total_rows=total_rows)):
            loss = self.model.loss(x, y, self.stream.n_rows, weight)
        loss.backward()
        if distributed.world_size() > 1:
            loss = loss.detach()
            gradients = [p.grad for p in self.live if p.grad is not None]
            distributed.average_in_place([loss, *gradients], weight=len(y))
        if clip:
            torch.nn.utils.clip_grad_norm_(self.live, _MAX_EARLY_NORM)
        return loss

    def _check(self, start: int, stop: int, losses: Tensor, score: Score | None) -> None:
        typical = float(losses.median()) / self.members
        finite = torch.stack([parameter.isfinite().all() for parameter in self.live]).all()
        limit = self.start_loss + _RELATIVE_RISE * abs(self.start_loss) + _ABSOLUTE_RISE
        if not (finite and typical <= limit):
            self._recover(start, typical)
            return
        distributed.copy_from_first(self.model.buffers())
        for kept, live in zip(self.kept.buffers(), self.model.buffers(), strict=True):
            kept.copy_(live)
        self.stable = _snapshot(self.kept)
        self.history.steps.append(stop)
        self.history.loss.append(float(losses.mean()) / self.members)
        if score is not None:
            with torch.no_grad():
                own_loss = torch.tensor(score(self.kept), dtype=torch.float64)
            loss = float(distributed.averaged(own_loss))
            self.history.validation_loss.append(loss)
            if not loss < self.best_loss:
                self.waited += 1
                return
            self.best_loss = loss
            self.waited = 0
        self.best = self.stable
        self.history.best_step = stop

    def _recover(self, start: int, loss: float) -> None:
        self.history.recoveries += 1
        if self.history.recoveries > _MAX_RECOVERIES:
            raise DivergenceError(
                f"training diverged (loss {loss:.3g}), even at 1/{10**_MAX_RECOVERIES} of the "
                "learning rate. Look for NaN in x or y, and scale both to about one"
            )
        if self.failed_at == start:  # The blow-up had begun before the last snapshot.
            self.stable = self.initial
            self.best_loss = math.inf
            self.waited = 0
            self.history = History(recoveries=self.history.recoveries)
        self.failed_at = start
        self.model.load_state_dict(self.stable)
        self.kept.load_state_dict(self.stable)
        self.optimizer.state.clear()

    # The attributes that a checkpoint holds: as they are, and by their `state_dict`.
    _CARRIED = ("best_loss", "waited", "initial", "best", "failed_at", "start_loss")
    _PARTS = ("model", "kept", "optimizer", "stream")

    def save(self, path: Path | None, seed: int | None) -> None:
        if path is None:
            return
        state = {name: getattr(self, name) for name in self._CARRIED}
        state |= {name: getattr(self, name).state_dict() for name in self._PARTS}
        state.update(sound=self.stable, history=asdict(self.history), seed=seed, job=self._job())
        storage.write(path, state)

    def resume(self, state: dict[str, Any], path: Path) -> None:
        if state["job"] != self._job():
            raise ValueError(
                f"{path} is from a fit with other data or options; delete it to start anew"
            )
        for name in self._CARRIED:
            setattr(self, name, state[name])
        for name in self._PARTS:
            getattr(self, name).load_state_dict(state[name])
        self.stable = state["sound"]
        self.history = History(**state["history"])

    def _job(self) -> list[object]:
        """What tells this fit from another."""
        targets = float(in_float64(self.stream.first.y).sum())
        return [asdict(self.plan), self.peaks, self.stream.n_rows, targets]


def _snapshot(model: Model) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in model.state_dict().items()}
