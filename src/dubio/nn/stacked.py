"""An ensemble's members as one module, whose output is `[M, N, ...]`."""

import copy
import inspect
import operator
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution
from torch.nn import functional

from dubio._base import batches
from dubio._base.replicas import unwrapped
from dubio.nn.modes import in_mode
from dubio.nn.roles import Options, Stacked, Wrapper
from dubio.predictive.latent import Latent
from dubio.storage import storable

# A product with fewer columns than this is several times quicker when it is transposed.
_FEW_OUTPUTS = 16


class StackedLinear(Stacked):
    """M linear layers in one product: `[N, in]` or `[M, N, in]` to `[M, N, out]`.

    >>> StackedLinear(3, 5, members=4)(torch.zeros(2, 3)).shape
    torch.Size([4, 2, 5])
    """

    def __init__(self, n_in: int, n_out: int, *, members: int) -> None:
        super().__init__()
        bound = n_in**-0.5
        self.weight = nn.Parameter(torch.empty(members, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, n_out).uniform_(-bound, bound))

    @classmethod
    def of(cls, layers: Sequence[nn.Linear]) -> Self:
        with torch.device("meta"):
            stacked = cls(layers[0].in_features, layers[0].out_features, members=len(layers))
        stacked.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))
        stacked.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))
        return stacked

    def forward(self, x: Tensor) -> Tensor:
        members, n_in, n_out = self.weight.shape
        if x.ndim not in (2, 3) or x.shape[-1] != n_in:
            raise ValueError(f"the layer takes rows of {n_in} inputs; got shape {list(x.shape)}")
        x = x.expand(members, -1, -1)
        if n_out < _FEW_OUTPUTS:
            return self.by_output(x).mT.contiguous()
        return torch.baddbmm(self.bias, x, self.weight)

    def by_output(self, x: Tensor) -> Tensor:
        """From `[M, N, inputs]` to `[M, outputs, N]`."""
        return torch.baddbmm(self.bias.mT, self.weight.mT, x.mT)

    def extra_repr(self) -> str:
        return "{1}, {2}, members={0}".format(*self.weight.shape)


class _Ensemble(Stacked, Wrapper):
    members: int

    @property
    def options(self) -> Options:
        return {"members": self.members}

    @classmethod
    def around(cls, network: nn.Module | Sequence[nn.Module], members: int = 2) -> Stacked:
        return stack([network] * members if isinstance(network, nn.Module) else network)


@storable("wrapper.members")
class Members(_Ensemble):
    """Networks of any kind, run in turn."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.members = len(networks)

    def separate_networks(self) -> Sequence[nn.Module]:
        return list(self.networks)

    def forward(self, x: batches.Inputs) -> Tensor | Latent:
        outputs = [batches.call(network, x) for network in self.networks]
        if len({isinstance(output, Distribution) for output in outputs}) > 1:
            raise ValueError(
                "only some members end in a DistributionLambda; end every member in one, or none "
                "of them and pass a likelihood"
            )
        if not isinstance(outputs[0], Latent):
            return torch.stack(outputs)
        return Latent(torch.stack([o.mean for o in outputs]), torch.stack([o.std for o in outputs]))


@storable("wrapper.fused")
class Fused(_Ensemble):
    """A perceptron's own code, over stacked weights."""

    def __init__(self, layers: nn.Module, members: int) -> None:
        super().__init__()
        self.layers = layers
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        # Every layer acts on the last axis, so any others can ride along with the rows.
        output: Tensor = self.layers(x.flatten(0, -2).expand(self.members, -1, -1))
        return output.unflatten(1, x.shape[:-1])


_ACTIVATIONS = "ELU GELU Identity LeakyReLU Mish ReLU ReLU6 SELU SiLU Sigmoid Softplus Tanh Dropout"
_ELEMENTWISE_LAYERS = {getattr(nn, name) for name in _ACTIVATIONS.split()}
_ELEMENTWISE_FUNCTIONS = {"relu", "silu", "gelu", "elu", "leaky_relu", "softplus", "tanh"}
_ELEMENTWISE_FUNCTIONS |= {"sigmoid", "sin", "cos", "exp", "add", "sub", "mul"}


def stack(networks: Sequence[nn.Module]) -> Stacked:
    """Copies of `networks` as one module. Perceptrons of one shape are fused; others take turns."""
    copies = [copy.deepcopy(network) for network in networks]
    descriptions = {_describe_perceptron(network) for network in copies}
    if len(descriptions) > 1 or None in descriptions or isinstance(copies[0], nn.Linear):
        return Members(copies)
    fused = fx.symbolic_trace(copies[0])
    for name, _ in list(fused.named_modules()):
        layers = [network.get_submodule(name) for network in copies]
        linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
        if linears:
            fused.add_submodule(name, StackedLinear.of(linears))
    return Fused(fused, len(copies))


def _describe_perceptron(network: nn.Module) -> str | None:
    """The network's code and layers, or None if an axis of members could change what it does."""
    # torch has no public way to list a layer's hooks.
    hooked = any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())
    weights = [weight for _, weight in network.named_parameters(remove_duplicate=False)]
    if hooked or len(set(weights)) < len(weights) or not all(w.requires_grad for w in weights):
        return None
    if isinstance(network, torch.jit.ScriptModule) or unwrapped(network) is not network:
        return None
    if len(inspect.signature(network.forward).parameters) != 1:
        return None
    descriptions = set()
    for training in (False, True):
        try:
            with in_mode(network, training=training):
                traced = fx.symbolic_trace(network)
        except Exception:  # Tracing runs the user's code on stand-ins, which can fail in any way.
            return None
        if not all(_ignores_leading_axes(node, traced) for node in traced.graph.nodes):
            return None
        descriptions.add(f"{traced.code}{list(traced.children())}{[w.dtype for w in weights]}")
    return descriptions.pop() if len(descriptions) == 1 else None


def _ignores_leading_axes(node: fx.Node, traced: fx.GraphModule) -> bool:
    if node.op == "call_module":
        layer = traced.get_submodule(str(node.target))
        if type(layer) is nn.Linear:
            return layer.bias is not None
        return type(layer) in _ELEMENTWISE_LAYERS
    if node.op in ("call_function", "call_method"):
        name = str(getattr(node.target, "__name__", node.target))
        known = [getattr(home, name, None) for home in (torch, functional, operator)]
        return name in _ELEMENTWISE_FUNCTIONS and (node.op == "call_method" or node.target in known)
    return node.op in ("placeholder", "output")
