"""How fast the loss rises as the weights move (Foret et al. 2020)."""

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value, vmap

from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.checks import as_tensor
from dubio._base.linalg import at_least_float32
from dubio._base.replicas import replica
from dubio.inference.curvature import check_plain
from dubio.inference.probing import can_vectorise
from dubio.model import Model
from dubio.predictive import ClassPredictive, RegressionPredictive

_WEIGHTS_PER_PASS = 1 << 23  # Each row has its own copy: more are quicker, and take more memory.


@torch.inference_mode(False)
def sharpness(
    model: Model,
    x: Inputs,
    y: TensorLike | None = None,
    *,
    rho: float = 0.05,
    overall: bool = False,
) -> Tensor:
    """The rise in each row's loss when the weights move a distance `rho` up its gradient, `[N]`.

    Without `y`, the loss is at the predicted target. A regression's gradient is zero there, so it
    is taken one standard deviation away. `overall` gives one number, for the mean loss.
    """
    check_plain(model, "sharpness")
    x = batches.moved(x, model.anchor())
    if not batches.count(x):
        if overall:
            raise ValueError("the overall sharpness needs at least one row; x has none")
        return model.anchor().new_empty(0)
    if y is None:
        predictive = model.predict(x)
        if isinstance(predictive, ClassPredictive):
            y = predictive.likeliest
        else:
            assert isinstance(predictive, RegressionPredictive)
            y = predictive.mean + predictive.std
    else:
        model.outputs(batches.take(x, slice(2)))  # Refuses probabilities in place of logits.
    y = batches.usable(as_tensor(y).to(model.anchor().device))
    model = replica(model)
    weights = {f"network.{name}": p.detach() for name, p in model.network.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Inputs, y: Tensor) -> Tensor:
        return -model.likelihood.log_prob(functional_call(model, weights, (x,)), y).mean()

    def rise(x: Inputs, y: Tensor) -> Tensor:
        grads, before = grad_and_value(loss)(weights, x, y)
        length = torch.stack([at_least_float32(grad).norm() for grad in grads.values()]).norm()
        step = rho / length.clamp(min=1e-30)
        uphill = {name: (w + step * grads[name]).to(w.dtype) for name, w in weights.items()}
        return loss(uphill, x, y) - before

    size = max(_WEIGHTS_PER_PASS // sum(w.numel() for w in weights.values()), 1)
    with torch.no_grad():
        if overall:
            return rise(x, y)
        if not can_vectorise(model):
            rows = (slice(row, row + 1) for row in range(len(y)))
            return torch.stack([rise(batches.take(x, row), y[row]) for row in rows])
        return vmap(rise, chunk_size=size)(batches.each(x, lambda part: part[:, None]), y[:, None])
