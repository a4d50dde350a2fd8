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
from dubio.model import Model
from dubio.nn import context
from dubio.nn.modes import in_mode
from dubio.training.data import Stream, WeightedBatch

State = dict[str, Tensor]

_WARM_UP, _CLIPPED, _MAX_EARLY_NORM = 0.05, 0.2, 30.0
_MAX_RECOVERIES = 5
_WORK_PER_CHECK = 12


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
    def __init__(self, model: Model, optimizer: Optimizer, stream: Stream, plan: Plan) -> None:
        self.model, self.optimizer, self.stream, self.plan = model, optimizer, stream, plan
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.kept = copy.deepcopy(model) if plan.averaging else model
        self.live, self.averaged = list(model.parameters()), list(self.kept.parameters())
        self.history, self.best_loss, self.waited = History(), math.inf, 0
        self.initial = self.best = self.sound = _snapshot(model)
        self.failed_at: int | None = None
        self.start_loss, self.members = self._starting_loss()
        self.began = self.rest_until = time.monotonic()

    def train(
        self,
        score: Callable[[Model], float] | None,
        advance: Callable[[float], None],
        after_check: Callable[[], None],
    ) -> History:
        plan = self.plan
        try:
            while len(self.history.steps) < plan.checks and self.waited < plan.patience:
                start = step = self.history.steps[-1] if self.history.steps else 0
                goal, losses = self._next_check(start), list[Tensor]()
                while not losses or self._done(step + 1) <= goal + 1e-12 or not self._rested(step):
                    losses.append(self._step(step := step + 1))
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
            for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
                group["lr"] = peak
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
        x, y, weight, _ = self.stream.first
        with torch.no_grad(), in_mode(self.model, training=False):
            output = self.model(x)
            members = len(output if isinstance(output, Tensor) else output.mean)
            loss = self.model.loss(x, y, self.stream.n_rows, weight)
        return float(distributed.averaged(loss)) / members, members

    def _step(self, step: int) -> Tensor:
        done = min(self._done(step), 1)
        share = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP) + 0.01)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * share * 0.1**self.history.recoveries
        loss: Any = self.optimizer.step(
            partial(self._gradient, next(self.stream), self.plan.clips and done < _CLIPPED)
        )
        if self.plan.averaging:
            # Early on the average forgets quickly, so that the random start leaves no trace.
            decay = min(self.plan.averaging, (step - 1) / (step + 3))
            get_ema_multi_avg_fn(decay)(self.averaged, self.live, None)
        return loss.detach()

    def _gradient(self, batch: WeightedBatch, clip: bool) -> Any:
        for parameter in self.live:
            parameter.grad = None
        x, y, weight, whole = batch
        with context.among(whole):
            loss = self.model.loss(x, y, self.stream.n_rows, weight)
        loss.backward()
        if distributed.world_size() > 1:
            loss = loss.detach()
            gradients = [p.grad for p in self.live if p.grad is not None]
            distributed.average_in_place([loss, *gradients], weight=len(y))
        if clip:
            # A poor start gives huge gradients, which Adam would remember for the whole run.
            torch.nn.utils.clip_grad_norm_(self.live, _MAX_EARLY_NORM)
        return loss

    def _check(
        self, start: int, stop: int, losses: Tensor, score: Callable[[Model], float] | None
    ) -> None:
        typical = float(losses.median()) / self.members
        finite = torch.stack([parameter.isfinite().all() for parameter in self.live]).all()
        if not (finite and typical <= self.start_loss + 2 * abs(self.start_loss) + 5):
            self._recover(start, typical)
            return
        distributed.copy_from_first(self.model.buffers())
        for kept, live in zip(self.kept.buffers(), self.model.buffers(), strict=True):
            kept.copy_(live)
        history, self.sound = self.history, _snapshot(self.kept)
        history.steps.append(stop)
        history.loss.append(float(losses.mean()) / self.members)
        if score is not None:
            with torch.no_grad():
                loss = float(
                    distributed.averaged(torch.tensor(score(self.kept), dtype=torch.float64))
                )
            history.validation_loss.append(loss)
            if not loss < self.best_loss:
                self.waited += 1
                return
            self.best_loss, self.waited = loss, 0
        self.best, history.best_step = self.sound, stop

    def _recover(self, start: int, loss: float) -> None:
        self.history.recoveries += 1
        if self.history.recoveries > _MAX_RECOVERIES:
            raise DivergenceError(
                f"training diverged (loss {loss:.3g}), even at 1/{10**_MAX_RECOVERIES} of the "
                "learning rate. Look for NaN in x or y, and scale both to about one"
            )
        if self.failed_at == start:  # The blow-up had begun before the last snapshot.
            self.sound, self.best_loss, self.waited = self.initial, math.inf, 0
            self.history = History(recoveries=self.history.recoveries)
        self.failed_at = start
        self.model.load_state_dict(self.sound)
        self.kept.load_state_dict(self.sound)
        self.optimizer.state.clear()

    _CARRIED = ("best_loss", "waited", "initial", "best", "sound", "failed_at", "start_loss")

    def save(self, path: Path | None, seed: int | None) -> None:
        if path is None:
            return
        state = {name: getattr(self, name) for name in self._CARRIED}
        state |= {name: part.state_dict() for name, part in self._parts().items()}
        storage.write(
            path, state | {"history": asdict(self.history), "seed": seed, "job": self._job()}
        )

    def resume(self, state: dict[str, Any], path: Path) -> None:
        if state["job"] != self._job():
            raise ValueError(
                f"{path} is from a fit with other data or options; delete it to start anew"
            )
        for name in self._CARRIED:
            setattr(self, name, state[name])
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.history = History(**state["history"])

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "kept": self.kept,
            "optimizer": self.optimizer,
            "stream": self.stream,
        }

    def _job(self) -> list[Any]:
        return [
            asdict(self.plan),
            self.peaks,
            self.stream.n_rows,
            float(self.stream.first[1].double().sum()),
        ]


def _snapshot(model: Model) -> State:
    return {name: value.clone() for name, value in model.state_dict().items()}
