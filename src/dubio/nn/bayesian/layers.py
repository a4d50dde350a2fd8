"""Layers with uncertain weights (Blundell et al. 2015). `fit` weighs their KL divergence."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio._base.randomness import private_randomness
from dubio.nn import context
from dubio.nn.bayesian.units import Units
from dubio.nn.bayesian.weights import USUAL_WIDTH, Factory, Gaussian, WeightPrior, posterior_from
from dubio.nn.roles import AdaptsToPlace, OutputUnits, RandomLayer

PriorChoice = str | float | Factory

_NARROW_START = 0.1  # Small layers start near zero, since a large random slope is slow to unlearn.
# Left free, a hidden layer's independent noise grows until it drowns the signal (Coker et al.
# 2022). This is the most that it may add to a unit, if the layer is not narrow: more widens the
# posterior, and blurs the fit. A limit narrows the family of posteriors, so the loss stays a bound.
_MAX_NOISE = 0.2
_TWIN_NOISE = 0.01  # So little that a copy of a trained network starts with its answers.
_MAX_NARROW_WEIGHTS = 64  # Until a model tells a layer its place, a larger one is taken as hidden.
# These read their children's weights directly, and so would bypass a variational layer.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_GEOMETRY = ("stride", "dilation", "groups")
_CONV_OPTIONS = ("in_channels", "out_channels", "kernel_size", "padding", "padding_mode")


class _Variational(RandomLayer, AdaptsToPlace):
    def __init__(
        self,
        start: Tensor,
        prior: PriorChoice,
        posterior: str | Factory,
        has_bias: bool,
        units: Units | None,
    ) -> None:
        super().__init__()
        self.has_bias = has_bias
        self.adapts = prior == "auto"
        self.posterior = posterior_from(posterior, start, limited=self.adapts)
        self.prior = WeightPrior(prior, start, has_bias)
        self.units = units if self.adapts else None
        self.take_place(is_output=start.shape[-2:].numel() <= _MAX_NARROW_WEIGHTS)

    @property
    def needs_units(self) -> bool:
        return self.units is not None and not self.units.is_settled

    def take_inputs(self, rows: Tensor, is_raw: Tensor) -> None:
        if self.units is not None and self.needs_units:
            self.units.fit_inputs(rows, is_raw, centred=self.has_bias)

    def take_place(self, is_output: bool, classifies: bool = False) -> None:
        n_out = self.posterior.shape[-1]
        # A head that is followed by a function is told from a hidden layer by its few outputs.
        self.prior.is_hidden = not is_output and n_out > 2
        self.prior.classifies = classifies
        if isinstance(self.posterior, Gaussian) and self.adapts:
            noise = _MAX_NOISE * max(USUAL_WIDTH / n_out, 1) ** 0.5
            self.posterior.limit_noise(noise if self.prior.is_hidden else math.inf)

    def take_units(self, units: OutputUnits) -> None:
        assert self.units is not None
        self.units.fit_outputs(units)

    def forward(self, x: Tensor) -> Tensor:
        if self.units is None:
            return self._apply_weights(x)
        return self.units.restored(self._apply_weights(self.units.standardised(x)))

    @abstractmethod
    def _apply_weights(self, x: Tensor) -> Tensor: ...

    def rebuild_for(self, saved: dict[str, Tensor]) -> None:
        """A file, and not today's default, says which parts the layer has."""
        if "units.gain" not in saved:
            self.units = None
        if "prior.centre" not in saved:
            self.prior.centre = None
        if isinstance(self.posterior, Gaussian):
            start = self.posterior.mean.detach()
            kinds = {"posterior.lower": "full", "posterior.directions": "low_rank"}
            kind = next((kinds[name] for name in saved if name in kinds), "mean_field")
            with private_randomness(None):
                self.posterior = posterior_from(kind, start, self.posterior.limited)

    def kl(self) -> Tensor:
        return self.prior.divergence_of(self.posterior)

    def draw(self, count: int) -> Tensor:
        return self.posterior.even_draws(count)

    def _weights(self) -> Tensor:
        """One draw, shared by all rows."""
        draws = context.current().draws
        return self.posterior.draw(1)[0] if draws is None else draws.own[self]

    def _noted(self, output: Tensor) -> Tensor:
        draws = context.current().draws
        if draws is not None:
            draws.note_size(output)
        return output


class DenseVariational(_Variational):
    """A linear layer whose weights and biases have a posterior distribution.

    It maps `[N, n_in]` to `[N, n_out]`.

    Args:
        prior: "auto" suits the layer's place in the network, and any units of inputs and targets.
            A number is a fixed standard deviation, and "learned" fits one (empirical Bayes). A
            factory takes the count of weights, biases last, and returns layers that end in a
            `DistributionLambda`. Under all but "auto", the weights are in the data's own units.
        posterior: "mean_field", "low_rank", "full" or a factory. "auto" is "full" up to 64 weights.
        members: Stack this many mean-field layers, for input `[members, N, n_in]`.
    """

    feature_axis = -1

    def __init__(
        self,
        n_in: int,
        n_out: int,
        *,
        prior: PriorChoice = "auto",
        posterior: str | Factory = "auto",
        bias: bool = True,
        members: int | None = None,
    ) -> None:
        matrix = (n_in + int(bias), n_out)
        start = torch.empty(matrix if members is None else (members, *matrix))
        bound = n_in**-0.5 * (_NARROW_START if n_out <= 2 else 1)
        units = Units(n_in, n_out) if members is None else None
        super().__init__(start.uniform_(-bound, bound), prior, posterior, bias, units)
        self.n_in, self.n_out = n_in, n_out

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.n_in:
            raise ValueError(f"the layer takes rows of {self.n_in} inputs; got {list(x.shape)}")
        return super().forward(x)

    def _apply_weights(self, x: Tensor) -> Tensor:
        if self.training:
            return self.posterior.times(functional.pad(x, (0, int(self.has_bias)), value=1))
        weights = self._weights()
        output = x @ weights[..., : self.n_in, :]
        return self._noted(output + weights[..., -1:, :] if self.has_bias else output)

    def extra_repr(self) -> str:
        return f"{self.n_in}, {self.n_out}"


class Conv2dVariational(_Variational):
    """`nn.Conv2d` with a posterior over its weights. Other options are that layer's.

    It maps `[N, channels, H, W]` as that layer does.
    """

    feature_axis = -3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        prior: PriorChoice = "auto",
        posterior: str | Factory = "mean_field",
        **options: Any,
    ) -> None:
        plain = nn.Conv2d(in_channels, out_channels, kernel_size, **options)
        units = Units(in_channels, out_channels, n_spatial=2)
        super().__init__(_as_matrix(plain), prior, posterior, plain.bias is not None, units)
        self.kernel_shape = plain.weight.shape
        self._pad = None
        if plain.padding_mode != "zeros":
            self._pad = partial(functional.pad, pad=_margins(plain), mode=plain.padding_mode)
        padding = plain.padding if self._pad is None else 0
        geometry = {name: getattr(plain, name) for name in _GEOMETRY}
        self._convolve = partial(functional.conv2d, padding=padding, **geometry)

    def _apply_weights(self, x: Tensor) -> Tensor:
        if not (self.training and type(self.posterior) is Gaussian):
            return self._noted(self._with(x, self._weights()))
        mean = self._with(x, self.posterior.mean)
        std = self._with(x.square(), self.posterior.variances).clamp(min=1e-16).sqrt()
        return torch.addcmul(mean, std, context.row_noise(mean.shape, mean))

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
    network: nn.Module, *, prior: PriorChoice = "auto", posterior: str = "mean_field"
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
            twins[layer] = _twin(layer, prior, posterior)
        holder.set_submodule(path, twins[layer])
    if not twins:
        raise ValueError("the network has no nn.Linear or nn.Conv2d layer to make variational")
    return holder[0]


def _twin(layer: nn.Linear | nn.Conv2d, prior: PriorChoice, posterior: str) -> _Variational:
    build: Callable[..., _Variational]
    if isinstance(layer, nn.Linear):
        build = partial(DenseVariational, layer.in_features, layer.out_features)
    else:
        options = {name: getattr(layer, name) for name in (*_CONV_OPTIONS, *_GEOMETRY)}
        build = partial(Conv2dVariational, **options)
    with private_randomness(None):
        twin = build(prior=prior, posterior=posterior, bias=layer.bias is not None)
    assert isinstance(twin.posterior, Gaussian)
    twin.units = None  # The weights are in the data's own units already.
    twin.to(layer.weight).train(layer.training)
    twin.posterior.mean.data.copy_(_as_matrix(layer))
    twin.posterior.start_noise(_TWIN_NOISE)
    if twin.prior.centre is not None:
        twin.prior.centre.copy_(_as_matrix(layer))
    return twin


def _as_matrix(layer: nn.Linear | nn.Conv2d) -> Tensor:
    bias = [] if layer.bias is None else [layer.bias[None]]
    return torch.cat([layer.weight.flatten(1).T, *bias]).detach()
