"""Hyperparameters by marginal likelihood: several starts on a few rows, then ever more rows.

Each stage hands its curvature to the next, so the costly last stage takes only a few steps.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubio.kernels import Kernel

# Gives the log evidence of some rows, and adds its gradient to the parameters' `grad`.
Evidence = Callable[[Tensor], float]

_FIRST_ROWS = 200
_SHRINKS = (1.0, 0.2, 0.04)
_REACH = 12.0
_DENSE_LIMIT = 200


def spread_of(x: Tensor) -> Tensor:
    """Length scales at which two typical rows are still correlated."""
    std = x.std(0, correction=0)
    return std.where(std > 0, 1.0) * x.shape[1] ** 0.5


def search(
    module: nn.Module,
    kernel: Kernel,
    evidence: Evidence,
    x: Tensor,
    variance: float,
    *,
    tolerance: float = 0.01,
    fine: bool = True,
    prior_precision: float = 0.0,
    deadline: float = math.inf,
) -> None:
    """Set the parameters of `module`, which holds `kernel`. `tolerance` is in nats.

    `fine` adds starts at short length scales. `prior_precision` keeps the result nearer to the start. The
    search stops at the `deadline`, a reading of `time.monotonic`.
    """
    sizes = [len(x)]
    while sizes[0] > 1.25 * _FIRST_ROWS:
        sizes.insert(0, max(sizes[0] // 2, _FIRST_ROWS))
    order = _ordered(x) if len(sizes) > 1 else torch.arange(len(x), device=x.device)
    kernel.adapt(spread_of(x), variance)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        return
    first, starts = _vector(parameters), list[Any]()
    # Many inputs leave few rows close together, so a very short start has nothing to find.
    for shrink in _SHRINKS[: (2 if x.shape[1] <= 3 else 1) + fine]:
        kernel.adapt(spread_of(x) * shrink, variance)
        if not any(np.array_equal(_vector(parameters), start) for start in starts):
            starts.append(_vector(parameters))
    # Over many cycles a tiny change of period loses the phase, so periods start with short steps.
    periods = {p for name, p in module.named_parameters() if name.endswith("log_period")}
    strides = _vector([torch.full_like(p, 1e-6 if p in periods else 10) for p in parameters])
    climb = _Climb(parameters, evidence, first, strides, deadline)
    tries = [
        climb(order[: sizes[0]], start, None, prior_precision=0.1, tolerance=0.1)
        for start in starts
    ]
    _, best, curvature = min(tries, key=lambda result: result[0])
    for before, size in pairwise(sizes[:-1]):
        _, best, curvature = climb(order[:size], best, curvature, before / size, 0.1, 0.2)
    growth = sizes[-2] / sizes[-1] if len(sizes) > 1 else 1.0
    _assign(
        parameters,
        climb(order.sort().values, best, curvature, growth, prior_precision, tolerance)[1],
    )
    module.zero_grad()


@dataclass(frozen=True)
class _Climb:
    """BFGS. `prior_precision` is the precision of a prior that keeps a few rows from switching inputs off."""

    parameters: Sequence[Tensor]
    evidence: Evidence
    centre: Any
    strides: Any
    deadline: float

    def __call__(
        self,
        rows: Tensor,
        start: Any,
        inverse_hessian: Any,
        shrink: float = 1.0,
        prior_precision: float = 0.0,
        tolerance: float = 0.01,
    ) -> tuple[float, Any, Any]:
        from scipy.optimize import minimize

        if time.monotonic() > self.deadline:
            return np.inf, start, inverse_hessian
        values = [np.inf, np.inf]

        def stop_when_flat(intermediate_result: Any) -> None:
            values.append(intermediate_result.fun)
            if values[-3] - values[-1] < 2 * tolerance or time.monotonic() > self.deadline:
                raise StopIteration

        dense = len(start) <= _DENSE_LIMIT
        options: dict[str, Any] = {"maxiter": 200}
        if dense:
            guess = (
                np.diag(self.strides / len(rows)) if inverse_hessian is None else inverse_hessian
            )
            scales, axes = np.linalg.eigh(guess * shrink)
            guess = axes * scales.clip(1e-12, 10) @ axes.T
            options |= {"hess_inv0": (guess + guess.T) / 2, "gtol": tolerance}
        method = "BFGS" if dense else "L-BFGS-B"
        found = minimize(
            self._loss,
            start,
            (rows, prior_precision),
            method,
            jac=True,
            callback=stop_when_flat,
            options=options,
        )
        return found.fun, found.x, found.hess_inv if dense else None

    def _loss(self, vector: Any, rows: Tensor, prior_precision: float) -> tuple[float, Any]:
        offset = vector - self.centre
        inside = offset.clip(-2 * _REACH, 2 * _REACH)
        _assign(self.parameters, self.centre + inside)
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        with torch.enable_grad():
            value = self.evidence(rows)
        gradient = _vector([p.grad for p in self.parameters if p.grad is not None])
        beyond = offset - offset.clip(-_REACH, _REACH)
        loss = (beyond @ beyond + prior_precision * offset @ offset) / 2 - value
        return loss, beyond + prior_precision * offset - gradient * (inside == offset)


def _ordered(x: Tensor) -> Tensor:
    """A random order that opens with a few clusters, in which fine structure can show."""
    priority = torch.rand(len(x)).to(x)
    scaled = (x - x.mean(0)) / spread_of(x)
    for centre in scaled[priority.topk(3).indices]:
        priority[(scaled - centre).norm(dim=1).topk(_FIRST_ROWS // 8, largest=False).indices] += 1
    return priority.argsort(descending=True)


def _vector(tensors: Sequence[Tensor]) -> Any:
    return torch.cat([t.flatten() for t in tensors]).detach().double().cpu().numpy().copy()


def _assign(parameters: Sequence[Tensor], vector: Any) -> None:
    parts = torch.tensor(vector).split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data.copy_(part.view_as(parameter))
