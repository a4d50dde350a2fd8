"""Hyperparameters by marginal likelihood: several starts on a few rows, then ever more rows.

Each stage hands its curvature to the next, so the costly last stage takes only a few steps.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.arrays import Floats
from dubio._base.checks import as_array
from dubio.gp.prior import Prior

# Gives the log evidence of some rows, and adds its gradient to the parameters' `grad`.
Evidence = Callable[[Tensor], float]

_FIRST_ROWS = 200  # The starts are compared on these. More choose better, at cubic cost.
_SHRINKS = (1.0, 0.2, 0.04)  # Of each start's length scales. Shorter ones find finer structure.
_EARLY_PRECISION = 0.1  # Of a prior that keeps a few rows from switching inputs off.
_MAX_OFFSET = 12.0  # Log parameters are penalised past this far from the start, lest they overflow.
_MAX_STEPS = 200
_DENSE_LIMIT = 200  # BFGS can hand its curvature on, but costs the square of the parameters.


def spread_of(x: Tensor) -> Tensor:
    """Length scales at which two typical rows are still correlated."""
    std = x.std(0, correction=0)
    return std.where(std > 0, 1.0) * x.shape[1] ** 0.5


def search(
    prior: Prior,
    evidence: Evidence,
    x: Tensor,
    variance: float,
    prior_precision: float,
    deadline: float,
    tolerance: float | None = None,
    fine: bool = True,
) -> None:
    """Set the parameters of `prior`, to `tolerance` nats or until `time.monotonic` is `deadline`.

    `prior_precision` keeps them nearer to the start. `fine` adds starts at short length scales.
    """
    sizes = [len(x)]
    while sizes[0] > 1.25 * _FIRST_ROWS:
        sizes.insert(0, max(sizes[0] // 2, _FIRST_ROWS))
    order = _ordered(x) if len(sizes) > 1 else torch.arange(len(x), device=x.device)
    prior.kernel.adapt(spread_of(x), variance)
    parameters = [parameter for parameter in prior.parameters() if parameter.requires_grad]
    if not parameters:
        return
    # Many inputs leave few rows close together, so a very short start has nothing to find.
    n_starts = 2 if x.shape[1] <= 3 else 1
    starts = [_vector(parameters)]
    for shrink in _SHRINKS[1 : n_starts + 1 if fine else n_starts]:
        prior.kernel.adapt(spread_of(x) * shrink, variance)
        if not np.array_equal(_vector(parameters), starts[-1]):
            starts.append(_vector(parameters))
    # Over many cycles a tiny change of period loses the phase, so periods start with short steps.
    periods = {p for name, p in prior.named_parameters() if name.endswith("log_period")}
    strides = _vector([torch.full_like(p, 1e-6 if p in periods else 10) for p in parameters])
    climb = _Climb(parameters, evidence, starts[0], strides, deadline)
    tries = [climb(order[: sizes[0]], _Point(start), tolerance=0.1) for start in starts]
    best = min(tries, key=lambda point: point.loss)
    for before, size in pairwise(sizes[:-1]):
        best = climb(order[:size], best, tolerance=0.2, shrink=before / size)
    shrink = sizes[-2] / sizes[-1] if len(sizes) > 1 else 1.0
    tolerance = 0.01 + prior_precision if tolerance is None else tolerance
    _assign(parameters, climb(order.sort().values, best, tolerance, shrink, prior_precision).vector)
    prior.zero_grad()


class _Point(NamedTuple):
    vector: Floats
    inverse_hessian: Floats | None = None
    loss: float = math.inf


@dataclass(frozen=True)
class _Climb:
    """BFGS on the log evidence of some rows, under a Gaussian prior around `centre`."""

    parameters: Sequence[Tensor]
    evidence: Evidence
    centre: Floats
    strides: Floats
    deadline: float

    def __call__(
        self,
        rows: Tensor,
        start: _Point,
        tolerance: float,
        shrink: float = 1.0,
        precision: float = _EARLY_PRECISION,
    ) -> _Point:
        if time.monotonic() > self.deadline:
            return start
        values = [np.inf, np.inf]

        def stop_when_flat(intermediate_result: "scipy.optimize.OptimizeResult") -> None:
            values.append(intermediate_result.fun)
            if values[-3] - values[-1] < 2 * tolerance or time.monotonic() > self.deadline:
                raise StopIteration

        loss = partial(self._loss, rows=rows, precision=precision)
        run = partial(scipy.optimize.minimize, loss, jac=True, callback=stop_when_flat)
        if len(start.vector) > _DENSE_LIMIT:
            found = run(start.vector, method="L-BFGS-B", options={"maxiter": _MAX_STEPS})
            return _Point(found.x, None, found.fun)
        guess = start.inverse_hessian
        guess = np.diag(self.strides / len(rows)) if guess is None else guess
        scales, axes = np.linalg.eigh(guess * shrink)
        guess = axes * scales.clip(1e-12, 10) @ axes.T
        options = {"maxiter": _MAX_STEPS, "hess_inv0": (guess + guess.T) / 2, "gtol": tolerance}
        found = run(start.vector, method="BFGS", options=options)
        return _Point(found.x, found.hess_inv, found.fun)

    def _loss(self, vector: Floats, rows: Tensor, precision: float) -> tuple[float, Floats]:
        offset = vector - self.centre
        inside = offset.clip(-2 * _MAX_OFFSET, 2 * _MAX_OFFSET)
        _assign(self.parameters, self.centre + inside)
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        with torch.enable_grad():
            value = self.evidence(rows)
        gradient = _vector([p.grad for p in self.parameters if p.grad is not None])
        beyond = offset - offset.clip(-_MAX_OFFSET, _MAX_OFFSET)
        loss = (beyond @ beyond + precision * offset @ offset) / 2 - value
        return float(loss), beyond + precision * offset - gradient * (inside == offset)


def _ordered(x: Tensor) -> Tensor:
    """A random order that opens with a few clusters, in which fine structure can show."""
    priority = torch.rand(len(x)).to(x)
    scaled = (x - x.mean(0)) / spread_of(x)
    for centre in scaled[priority.topk(3).indices]:
        priority[(scaled - centre).norm(dim=1).topk(_FIRST_ROWS // 8, largest=False).indices] += 1
    return priority.argsort(descending=True)


def _vector(tensors: Sequence[Tensor]) -> Floats:
    return as_array(torch.cat([tensor.flatten() for tensor in tensors]))


def _assign(parameters: Sequence[Tensor], vector: Floats) -> None:
    parts = torch.tensor(vector).split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data.copy_(part.view_as(parameter))
