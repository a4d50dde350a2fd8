"""Laplace's method on a trained network, linearised (MacKay 1992; Immer et al. 2021)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.checks import check_choice, check_finite, match_targets
from dubio._base.distributed import summed
from dubio._base.linalg import cholesky
from dubio.inference import curvature
from dubio.inference.curvature import Block, LastLayerSums
from dubio.inference.features import features_and_output, last_linear, run, watching
from dubio.inference.noise import with_fitted_scale
from dubio.likelihoods import Categorical, Likelihood, Normal
from dubio.model import Model
from dubio.nn.roles import Wrapper
from dubio.predictive.latent import Latent
from dubio.storage import storable

_ROWS_PER_PRODUCT = 1024


@storable("wrapper.laplace")
class Linearised(Wrapper):
    """A network whose weights, those of `layer` or else all, have a Gaussian posterior."""

    prior_precision: Tensor

    def __init__(self, network: nn.Module, layer: str | None, blocks: list[Block]) -> None:
        super().__init__()
        self.network, self.layer, self.blocks = network, layer, nn.ModuleList(blocks)
        self.register_buffer("prior_precision", torch.ones((), dtype=torch.float64))

    @property
    def options(self) -> dict[str, Any]:
        return {"layer": self.layer, "n_blocks": len(self.blocks)}

    @classmethod
    def around(
        cls, network: nn.Module, layer: str | None = None, n_blocks: int = 1
    ) -> "Linearised":
        return cls(
            network, layer, [Block() for _ in range(min(n_blocks, len(list(network.modules()))))]
        )

    def forward(self, x: batches.Inputs) -> Latent:
        blocks: Any = self.blocks
        if self.layer is not None:
            features, output = features_and_output(self.network, self.layer, x)
            return last_layer_belief(blocks[0], self.prior_precision, features, output)
        parts = [_belief(out, self._whitened(j)) for out, j in curvature.jacobians(self.network, x)]
        joined = Latent.cat(parts)

        def jointly(n: int) -> Tensor:
            noise, moves = None, []
            for _, jacobian in curvature.jacobians(self.network, x):
                root = self._whitened(jacobian)
                noise = torch.randn(root.shape[-1], n).to(root) if noise is None else noise
                moves.append(root @ noise)
            return joined.mean + torch.cat(moves).movedim(-1, 0).to(joined.mean)

        return Latent(joined.mean, joined.std, joined.mixing, jointly)

    def _whitened(self, jacobian: Tensor) -> Tensor:
        blocks: Any = self.blocks
        scales = [(b.values + self.prior_precision).rsqrt().to(jacobian) for b in blocks]
        parts = [(b.rotated(jacobian) * s).flatten(2) for b, s in zip(blocks, scales, strict=True)]
        return torch.cat(parts, -1)


def last_layer_belief(block: Block, precision: Tensor, features: Tensor, output: Tensor) -> Latent:
    scales = (block.values + precision).rsqrt().to(features)
    left, right = block.left.to(features), block.right.to(features)
    if right.numel() and not left.numel():
        basis = (right * scales).view(output.shape[1], features.shape[1], -1)
        return _belief(output, (features @ basis).transpose(0, 1))
    features = features @ right if right.numel() else features
    mixing = left if left.numel() else None

    def jointly(n: int) -> Tensor:
        moves = torch.stack([features @ (scales * torch.randn_like(scales)).T for _ in range(n)])
        return output + (moves if mixing is None else moves @ mixing.T)

    return Latent(output, (features.square() @ scales.square().T).sqrt(), mixing, jointly)


def _belief(output: Tensor, root: Tensor) -> Latent:
    """From `root` (`[N, P, R]`), whose product with its transpose is each row's covariance."""

    def jointly(n: int) -> Tensor:
        return output + (root @ torch.randn(root.shape[-1], n).to(root)).movedim(-1, 0)

    mixing = cholesky(root.double() @ root.double().mT).to(output)
    return Latent(output, torch.ones_like(output), mixing, jointly)


def laplace(
    network: nn.Module,
    likelihood: Likelihood,
    loader: Iterable[Any],
    *,
    weights: str = "last_layer",
    structure: str = "auto",
    prior_precision: float | None = None,
) -> Model:
    """A Gaussian posterior around a trained network's weights, from one pass over its rows.

    The network is shared, not copied. Its weights, buffers and modes stay as they are. Under
    `Normal("learned")` the noise is refitted by marginal likelihood; a number is kept as given.

    Args:
        weights: "last_layer" or "all".
        structure: "full", "kron", "diagonal", or "auto" for the richest that is quick.
        prior_precision: Of each weight's zero-mean prior. The default maximises the evidence.
    """
    check_choice("weights", weights, ("last_layer", "all"))
    check_choice("structure", structure, curvature.STRUCTURES)
    if prior_precision is not None and not prior_precision > 0:
        raise ValueError(f"prior_precision must be positive; got {prior_precision!r}")
    curvature.check_plain(plain := Model(network, likelihood), "laplace")
    likelihood = with_fitted_scale(network, plain.likelihood, loader)
    errors = _Errors(likelihood)
    with torch.no_grad():
        if weights == "last_layer":
            wrapper = _last_layer(network, likelihood, loader, structure, errors)
            chosen = network.get_submodule(wrapper.layer or "").parameters()
        else:
            wrapper = _all_weights(network, likelihood, loader, structure, errors)
            chosen = network.parameters()
        blocks: Any = wrapper.blocks
        size = sum(float(parameter.double().square().sum()) for parameter in chosen)
        values = torch.cat([block.values.flatten() for block in blocks])
        check_finite("the curvature (look for NaN in x)", values)
        precision, growth = evidence_optimum(values, size, prior_precision, errors.totals())
        wrapper.prior_precision = values.new_tensor(precision)
        if growth != 1:
            likelihood.get_parameter("log_std").add_(math.log(growth) / 2)
            for block in blocks:
                block.values /= growth
    return Model(wrapper, likelihood)


def evidence_optimum(
    values: Tensor, size: float, precision: float | None, errors: tuple[float, float] | None = None
) -> tuple[float, float]:
    """The prior precision, and the factor on the noise variance, by MacKay's fixed point.

    `size` is the weights' squared norm. `errors` counts and sums the squared standardised errors.
    """
    found, growth = precision or 1.0, 1.0
    for _ in range(200):
        pinned = float((values / (values + found * growth)).sum())
        before = found, growth
        found = precision or min(max(pinned / max(size, 1e-12), 1e-12), 1e8)
        if errors is not None:
            growth = max(errors[1] / max(errors[0] - pinned, 1), 1e-12)
        if abs(math.log(found / before[0])) + abs(math.log(growth / before[1])) < 1e-6:
            break
    return found, growth


class _Errors:
    """Squared standardised errors, gathered only if the noise is to be refitted."""

    def __init__(self, likelihood: Likelihood) -> None:
        learned = isinstance(likelihood, Normal) and likelihood.scale == "learned"
        self.likelihood = likelihood if learned else None
        self.sums: Any = 0

    def add(self, output: Tensor, y: Tensor) -> None:
        if self.likelihood is not None:
            errors = output.double() - match_targets(y.to(output.device), output.shape)
            squares = errors.square() * self.likelihood.information(output).diagonal
            self.sums += torch.stack([torch.ones_like(squares).sum(), squares.sum()])

    def totals(self) -> Any:
        return None if self.likelihood is None else summed(self.sums).tolist()


def _last_layer(
    network: nn.Module,
    likelihood: Likelihood,
    loader: Iterable[Any],
    structure: str,
    errors: _Errors,
) -> Linearised:
    name, sums = None, None
    waiting: list[tuple[Tensor, Tensor]] = []

    def flush() -> None:
        if waiting and sums is not None:
            features, output = (torch.cat(parts) for parts in zip(*waiting, strict=True))
            sums.add(features, likelihood.information(output))
            waiting.clear()

    for x, y in batches.pairs(loader):
        name = _checked_last_layer(network, likelihood, x) if name is None else name
        features, output = features_and_output(network, name, x)
        sums = sums or LastLayerSums(structure, output.shape[1], features.shape[1])
        errors.add(output, y)
        waiting.append((features, output))
        if len(waiting) * len(output) >= _ROWS_PER_PRODUCT:
            flush()
    flush()
    if sums is None:
        raise ValueError("the loader gives no batches")
    return Linearised(network, name, [sums.block()])


def _checked_last_layer(network: nn.Module, likelihood: Likelihood, x: batches.Inputs) -> str:
    name = last_linear(network, x)
    layer = network.get_submodule(name)
    with watching([layer]) as calls:
        output = run(network, batches.take(x, slice(8)))
    own = layer(calls[-1][1])
    same = own.ndim == 2 and own.numel() == output.numel()
    if same and type(likelihood) is Categorical and own.shape[1] > 1:
        own, output = own.log_softmax(-1), output.reshape(own.shape).log_softmax(-1)
    if not same or not own.allclose(
        output.reshape(own.shape), rtol=1e-3, atol=1e-4, equal_nan=True
    ):
        raise ValueError(
            f"the network's output is not that of its last linear layer, {name!r}, with one row "
            "for each input; remove what follows it, such as a softmax, or pass weights='all'"
        )
    return name


def _all_weights(
    network: nn.Module,
    likelihood: Likelihood,
    loader: Iterable[Any],
    structure: str,
    errors: _Errors,
) -> Linearised:
    def counted() -> Iterable[Any]:
        for x, y in batches.pairs(loader):
            if errors.likelihood is not None:
                errors.add(run(network, x).reshape(len(y), -1), y)
            yield x, y

    structure = curvature.choose_structure(structure, network)
    if structure == "kron":
        blocks = curvature.kronecker_blocks(network, likelihood, counted(), empirical=False)
        return Linearised(network, None, blocks)
    dense = curvature.dense_sum(
        network, likelihood, counted(), structure == "full", empirical=False
    )
    return Linearised(network, None, [Block.full(dense) if dense.ndim == 2 else Block(dense[None])])
