"""Adam in the eigenbasis of each layer's input-side gradient covariance."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_COVARIANCE_DECAY = 0.95  # Higher gives a steadier basis, which follows the gradients more slowly.
_EARLY_REFRESHES = (1, 5, 10)  # Steps. The basis moves fastest at first.
_RIDGE = 1e-4  # Keeps directions that no gradient has reached where they are.


class Soap(torch.optim.Optimizer):
    """One-sided SOAP (Vyas et al. 2024), for stacked weights `[M, in, out]`.

    With Q the eigenvectors of the running mean of G G^T, the update is Q Adam(Q^T G). Q follows by
    one step of power iteration every `refresh` steps. Other parameters, and layers with more than
    `max_inputs` inputs, get plain Adam. Only stacked weights decay.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.01,
        refresh: int = 20,
        max_inputs: int = 384,
    ) -> None:
        options = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, options | {"refresh": refresh, "max_inputs": max_inputs})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._update(group)
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        params = [p for p in group["params"] if p.grad is not None]
        if not params:
            return
        step = group["step"] = group.get("step", 0) + 1
        grads = [self._rotated(p, p.grad, group) for p in params]
        states = [self.state[p] for p in params]
        means, squares = ([state[name] for state in states] for name in ("mean", "square"))
        first, second = group["betas"]
        # These have no public form, and a loop would launch a GPU kernel for each parameter.
        torch._foreach_lerp_(means, grads, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, grads, grads, 1 - second)
        rate = group["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
        decay = 1 - group["lr"] * group["weight_decay"]
        for param, state in zip(params, states, strict=True):
            spread = state["square"].sqrt().add_(1e-9)
            if "basis" in state:
                update = torch.div(state["mean"], spread, out=spread)
                param.baddbmm_(state["basis"], update, beta=decay, alpha=-rate)
            else:
                if _is_stacked_weight(param):
                    param.mul_(decay)
                param.addcdiv_(state["mean"], spread, value=-rate)

    def _rotated(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
        state = self.state[param]
        if not state:
            state.update(mean=torch.zeros_like(param), square=torch.zeros_like(param))
            if _is_stacked_weight(param) and param.shape[1] <= group["max_inputs"]:
                state["basis"] = torch.diag_embed(torch.ones_like(param[..., 0]))
                state["covariance"] = torch.zeros_like(state["basis"])
        if "basis" not in state:
            return grad
        if group["step"] % 2:  # Every other step is enough, at half the cost.
            state["covariance"].baddbmm_(grad, grad.mT, beta=_COVARIANCE_DECAY)
        if group["step"] % group["refresh"] == 0 or group["step"] in _EARLY_REFRESHES:
            _refresh(state)
        return torch.bmm(state["basis"].mT, grad)


def _is_stacked_weight(param: Tensor) -> bool:
    return param.ndim == 3 and param.shape[1] > 1


def _refresh(state: dict[str, Tensor]) -> None:
    old, covariance = state["basis"], state["covariance"]
    size = covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
    powered = torch.baddbmm(old, covariance / (size + 1e-30), old, beta=_RIDGE)
    order = (powered * old).sum(1, keepdim=True).argsort(2, descending=True)
    new = _orthonormal(powered.gather(2, order.expand_as(powered)))
    turn = new.mT @ old
    state.update(basis=new, mean=turn @ state["mean"], square=turn.square() @ state["square"])


def _orthonormal(columns: Tensor) -> Tensor:
    if not columns.is_cuda:
        return torch.linalg.qr(columns.cpu()).Q.to(columns.device).contiguous()
    # CUDA runs a batch of QRs one at a time, but a batch of Cholesky factorisations at once.
    unit = torch.nn.functional.normalize(columns.double(), dim=1)
    ridge = torch.eye(unit.shape[1], device=unit.device, dtype=unit.dtype) * 1e-13
    factor = torch.linalg.cholesky_ex(unit.mT @ unit + ridge)[0]
    basis = torch.linalg.solve_triangular(factor.mT, unit, upper=True, left=False)
    return basis.to(columns.dtype).contiguous()
