"""How fast the loss rises as the weights move (Foret et al. 2020)."""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value, vmap

from dubio._base import batches
from dubio._base.checks import as_tensor
from dubio.inference.curvature import check_plain
from dubio.model import Model
from dubio.nn.modes import in_mode
from dubio.predictive import ClassPredictive

_WEIGHTS_PER_PASS = 1 << 23


def sharpness(
    model: Model, x: batches.Inputs, y: Any = None, *, rho: float = 0.05, overall: bool = False
) -> Tensor:
    """The rise in each row's loss when the weights move a distance `rho` up its gradient, `[N]`.

    Without `y`, the loss is at the predicted target. A regression's gradient is zero there, so it
    is taken one standard deviation away. `overall` gives one number, for the mean loss.
    """
    check_plain(model, "sharpness")
    x = batches.moved(x, model.anchor())
    if y is None:
        belief: Any = model.predict(x)
        classes = isinstance(belief, ClassPredictive)
        y = belief.probs.argmax(belief.class_axis) if classes else belief.mean + belief.std
    y = as_tensor(y).to(model.anchor().device)
    weights = {f"network.{name}": p.detach() for name, p in model.network.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Any, y: Tensor) -> Tensor:
        return -model.likelihood.log_prob(functional_call(model, weights, (x,)), y).mean()

    def rise(x: Any, y: Tensor) -> Tensor:
        slopes, before = grad_and_value(loss)(weights, x, y)
        length = torch.stack([slope.square().sum() for slope in slopes.values()]).sum().sqrt()
        step = rho / length.clamp(min=1e-30)
        return loss({name: w + step * slopes[name] for name, w in weights.items()}, x, y) - before

    def of_row(x: Any, y: Tensor) -> Tensor:
        return rise(batches.each(x, lambda part: part[None]), y[None])

    size = max(_WEIGHTS_PER_PASS // sum(w.numel() for w in weights.values()), 1)
    with in_mode(model, training=False), torch.no_grad():
        if overall:
            return rise(x, y)
        parts = zip(batches.chunks(x, size), y.split(size), strict=True)
        return torch.cat([vmap(of_row)(rows, targets) for rows, targets in parts])
