"""Small changes to inputs that fool your own model, to see which scores notice."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor
from dubio._base.randomness import private_randomness
from dubio._base.replicas import replica
from dubio.likelihoods import Categorical
from dubio.model import Model
from dubio.model.opinions import mean_of

__all__ = ["fgsm", "pgd"]

Limits = tuple[float, float] | None


def fgsm(
    model: nn.Module, x: Tensor, y: TensorLike, epsilon: float, *, limits: Limits = None
) -> Tensor:
    """One step of size `epsilon` along the sign of the loss's gradient (Goodfellow et al. 2015).

    `x` is `[N, ...]` and `y` is `[N]`. The result has the shape of `x`.

    `model` is a `Model` or a network that gives logits. `limits` keeps values in a range.
    """
    return pgd(model, x, y, epsilon, steps=1, step_size=epsilon, limits=limits)


@torch.inference_mode(False)
def pgd(
    model: nn.Module,
    x: Tensor,
    y: TensorLike,
    epsilon: float,
    *,
    steps: int = 10,
    step_size: float | None = None,
    limits: Limits = None,
    batch_size: int = 256,
) -> Tensor:
    """Several such steps, each kept within `epsilon` of `x` (Madry et al. 2018).

    `x` is `[N, ...]` and `y` is `[N]`. The result has the shape of `x`.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError("adversarial inputs need x as one tensor of real numbers")
    model = model if isinstance(model, Model) else Model(model, Categorical())
    model.outputs(x[:2])  # Refuses probabilities in place of logits.
    x = batches.usable(x)
    y = batches.usable(as_tensor(y))
    # The default lets the steps cross the whole box, with some to spare.
    size = 2.5 * epsilon / steps if step_size is None else step_size
    results = []
    with torch.enable_grad():
        model = replica(model)
    with nullcontext() if model.is_plain else private_randomness(0, model.anchor().device):
        for rows, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
            start = moved = rows.detach().to(model.anchor())
            for _ in range(steps):
                with torch.enable_grad():
                    free = moved.detach().requires_grad_()
                    output = mean_of(model(free))
                    fit = model.likelihood.log_prob(output, labels.to(free.device)).logsumexp(0)
                    (slope,) = torch.autograd.grad(fit.sum(), free)
                moved = (moved - size * slope.sign()).clamp(start - epsilon, start + epsilon)
                moved = moved if limits is None else moved.clamp(*limits)
            results.append(moved.to(x))
    return torch.cat(results)
