"""Layers with uncertain weights (Blundell et al. 2015). `fit` weighs their KL divergence."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio.nn import context
from dubio.nn.roles import RandomLayer
from dubio.nn.weights import Factory, Gaussian, WeightPrior, is_wide, posterior_from

# These read their children's weights directly, and so would bypass a variational layer.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class _Variational(RandomLayer):
    def __init__(
        self, start: Tensor, prior: str | float | Factory, posterior: str | Factory
    ) -> None:
        super().__init__()
        self.posterior = posterior_from(posterior, start, limited=prior == "auto")
        limited = prior == "auto" and is_wide(start.shape, Gaussian.max_narrow_weights)
        self.prior = WeightPrior(1.0 if limited else prior, start.numel())

    def kl(self) -> Tensor:
        return self.prior.divergence_of(self.posterior)

    def draw(self, count: int) -> Tensor:
        posterior = self.posterior
        return (
            posterior.even_draws(count)
            if isinstance(posterior, Gaussian)
            else posterior.draw(count)
        )

    def _weights(self) -> Tensor:
        """One draw, shared by all rows."""
        draws = context.current().draws
        return self.posterior.draw(1)[0] if draws is None else draws.own[self]

    def _noted(self, output: Tensor) -> Tensor:
        if (draws := context.current().draws) is not None:
            draws.note_size(output)
        return output


class DenseVariational(_Variational):
    """A linear layer whose weights and biases have a posterior distribution.

    Args:
        prior: "learned" fits one variance for the layer (empirical Bayes), and a number is a fixed
            standard deviation. A factory takes the count of weights, biases last, and returns
            layers that end in a `DistributionLambda`. "auto" is "learned", but a wide layer gets
            1.0 and a limit on its posterior's noise, so that deep stacks do not underfit.
        posterior: "mean_field", "low_rank", "full" or a factory. "auto" is "full" up to 64 weights.
        members: Stack this many mean-field layers, for input `[members, N, n_in]`.
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        *,
        prior: str | float | Factory = "auto",
        posterior: str | Factory = "auto",
        bias: bool = True,
        members: int | None = None,
    ) -> None:
        shape = [*([] if members is None else [members]), n_in + bias, n_out]
        # Small layers start near zero: a large random slope on raw inputs is slow to unlearn.
        bound = n_in**-0.5 * (0.1 if n_out <= 2 else 1)
        super().__init__(torch.empty(shape).uniform_(-bound, bound), prior, posterior)
        self.n_in, self.n_out, self.has_bias = n_in, n_out, bias

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.n_in:
            raise ValueError(f"the layer takes rows of {self.n_in} inputs; got {list(x.shape)}")
        if self.training:
            return self.posterior.times(functional.pad(x, (0, int(self.has_bias)), value=1))
        weights = self._weights()
        output = x @ weights[..., : self.n_in, :]
        return self._noted(output + weights[..., -1:, :] if self.has_bias else output)

    def extra_repr(self) -> str:
        return f"{self.n_in}, {self.n_out}"


class Conv2dVariational(_Variational):
    """`nn.Conv2d` with a posterior over its weights. Other options are that layer's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        *,
        prior: str | float | Factory = "auto",
        posterior: str | Factory = "mean_field",
        **options: Any,
    ) -> None:
        plain = nn.Conv2d(in_channels, out_channels, kernel_size, **options)
        super().__init__(_as_matrix(plain), prior, posterior)
        self.kernel_shape, self.has_bias = plain.weight.shape, plain.bias is not None
        self._pad = None
        if plain.padding_mode != "zeros":
            self._pad = partial(functional.pad, pad=_margins(plain), mode=plain.padding_mode)
        padding = plain.padding if self._pad is None else 0
        geometry = {name: getattr(plain, name) for name in ("stride", "dilation", "groups")}
        self._convolve = partial(functional.conv2d, padding=padding, **geometry)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and type(self.posterior) is Gaussian):
            return self._noted(self._with(x, self._weights()))
        mean = self._with(x, self.posterior.mean)
        variance = self._with(x.square(), self.posterior.variances)
        return torch.addcmul(
            mean, variance.clamp(min=1e-16).sqrt(), context.row_noise(mean.shape, mean)
        )

    def _with(self, x: Tensor, matrix: Tensor) -> Tensor:
        kernel = matrix[: self.kernel_shape[1:].numel()].T.reshape(self.kernel_shape)
        x = x if self._pad is None else self._pad(x)
        return self._convolve(x, kernel, matrix[-1] if self.has_bias else None)


def _margins(layer: nn.Conv2d) -> list[int]:
    """The padding on each side, in the order that `functional.pad` takes."""
    if isinstance(layer.padding, str):
        spans = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
        height, width = spans if layer.padding == "same" else (0, 0)
    else:
        height, width = (2 * side for side in layer.padding)
    return [width // 2, width - width // 2, height // 2, height - height // 2]


def variational(
    network: nn.Module, *, prior: str | float | Factory = "auto", posterior: str = "mean_field"
) -> nn.Module:
    """A copy of `network` whose linear and convolution layers are variational, from its weights."""
    holder = nn.Sequential(copy.deepcopy(network))
    partly_frozen = any(parameter.requires_grad for parameter in network.parameters())
    twins: dict[nn.Module, _Variational] = {}
    for path, layer in list(holder.named_modules(remove_duplicate=False)):
        if type(layer) is not nn.Linear and type(layer) is not nn.Conv2d:
            continue
        parent = holder.get_submodule(path.rpartition(".")[0])
        if isinstance(parent, _READ_WEIGHTS) or (partly_frozen and not layer.weight.requires_grad):
            continue
        if layer not in twins:
            twins[layer] = _twin(layer, prior=prior, posterior=posterior)
        holder.set_submodule(path, twins[layer])
    if not twins:
        raise ValueError("the network has no nn.Linear or nn.Conv2d layer to make variational")
    return holder[0]


def _twin(layer: Any, **options: Any) -> _Variational:
    options["bias"] = layer.bias is not None
    twin: _Variational
    with torch.random.fork_rng([]):
        if isinstance(layer, nn.Linear):
            twin = DenseVariational(layer.in_features, layer.out_features, **options)
        else:
            names = ("stride", "padding", "dilation", "groups", "padding_mode")
            options |= {name: getattr(layer, name) for name in names}
            twin = Conv2dVariational(
                layer.in_channels, layer.out_channels, layer.kernel_size, **options
            )
    assert isinstance(twin.posterior, Gaussian)
    twin.to(layer.weight).train(layer.training)
    twin.posterior.mean.data.copy_(_as_matrix(layer))
    return twin


def _as_matrix(layer: Any) -> Tensor:
    bias = [] if layer.bias is None else [layer.bias[None]]
    return torch.cat([layer.weight.flatten(1).T, *bias]).detach()
