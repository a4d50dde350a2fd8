"""Laplace's method on a trained network, linearised (MacKay 1992; Immer et al. 2021)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.checks import check_choice, check_finite, match_targets
from dubio._base.distributed import summed
from dubio._base.linalg import cholesky, for_statistics, in_float64
from dubio._base.randomness import new_generator
from dubio.inference import curvature
from dubio.inference.curvature import Block, LastLayerSums, Loader, Sums
from dubio.inference.noise import with_fitted_scale
from dubio.inference.optimism import repair_optimism
from dubio.inference.probing import last_layer_reader, last_linear, run, watch
from dubio.likelihoods import Categorical, Likelihood, Normal
from dubio.model import Model
from dubio.nn.roles import Options, Wrapper
from dubio.predictive.latent import Latent
from dubio.storage import storable

# The most rows that set how far probabilities soften. More are steadier, and Jacobians are slow.
_SAMPLE_ROWS, _JACOBIAN_ROWS = 2048, 1024
_MAX_LEVERAGE = 0.9  # Approximate curvature can claim more than one, which no row has.
_ROWS_PER_PRODUCT = 1024  # Small batches wait and are joined, because one large product is quicker.


@storable("wrapper.laplace")
class Linearised(Wrapper):
    """A network whose weights, those of `layer` or else all, have a Gaussian posterior."""

    prior_precision: Tensor

    def __init__(self, network: nn.Module, layer: str | None, blocks: list[Block]) -> None:
        super().__init__()
        self.network = network
        self.layer = layer
        self.blocks = nn.ModuleList(blocks)
        self.curvatures = blocks  # The same blocks: a ModuleList forgets their type.
        self.register_buffer("prior_precision", torch.ones((), dtype=torch.float64))

    @property
    def options(self) -> Options:
        return {"layer": self.layer, "n_blocks": len(self.blocks)}

    @classmethod
    def around(cls, network: nn.Module, layer: str | None = None, n_blocks: int = 1) -> Self:
        n_blocks = min(n_blocks, len(list(network.modules())))  # A file may claim any number.
        return cls(network, layer, [Block() for _ in range(n_blocks)])

    def forward(self, x: batches.Inputs) -> Latent:
        if self.layer is not None:
            features, output = last_layer_reader(self.network, self.layer)(x)
            return last_layer_belief(self.curvatures[0], self.prior_precision, features, output)
        parts = [_belief(out, self._whitened(j)) for out, j in curvature.jacobians(self.network, x)]
        joined = Latent.cat(parts)

        def sample_joint(n: int) -> Tensor:
            noise = None
            moves = []
            for _, jacobian in curvature.jacobians(self.network, x):
                root = self._whitened(jacobian)
                noise = torch.randn(root.shape[-1], n).to(root) if noise is None else noise
                moves.append(root @ noise)
            return joined.mean + torch.cat(moves).movedim(-1, 0).to(joined.mean)

        return Latent(joined.mean, joined.std, joined.mixing, sample_joint)

    def _whitened(self, jacobian: Tensor) -> Tensor:
        scales = {b: (b.values + self.prior_precision).rsqrt() for b in self.curvatures}
        parts = [block.rotated(jacobian) * scale.to(jacobian) for block, scale in scales.items()]
        return torch.cat([part.flatten(2) for part in parts], -1)


def last_layer_belief(block: Block, precision: Tensor, features: Tensor, output: Tensor) -> Latent:
    scales = (block.values + precision).rsqrt().to(features)
    left, right = block.left.to(features), block.right.to(features)
    if right.numel() and not left.numel():
        basis = (right * scales).view(output.shape[1], features.shape[1], -1)
        return _belief(output, (features @ basis).transpose(0, 1))
    features = features @ right if right.numel() else features
    mixing = left if left.numel() else None

    def sample_joint(n: int) -> Tensor:
        moves = torch.stack([features @ (scales * torch.randn_like(scales)).T for _ in range(n)])
        return output + (moves if mixing is None else moves @ mixing.T)

    return Latent(output, (features.square() @ scales.square().T).sqrt(), mixing, sample_joint)


def _belief(output: Tensor, root: Tensor) -> Latent:
    """From `root` (`[N, P, R]`), whose product with its transpose is each row's covariance."""

    def sample_joint(n: int) -> Tensor:
        return output + (root @ torch.randn(root.shape[-1], n).to(root)).movedim(-1, 0)

    mixing = cholesky(root.double() @ root.double().mT).to(output)
    return Latent(output, torch.ones_like(output), mixing, sample_joint)


@torch.inference_mode(False)
def laplace(
    network: nn.Module,
    likelihood: Likelihood,
    loader: Loader,
    *,
    weights: str = "last_layer",
    structure: str = "auto",
    prior_precision: float | None = None,
) -> Model:
    """A Gaussian posterior around a trained network's weights, from one pass over its rows.

    The network is shared, not copied. Its weights, buffers and modes stay as they are. Under
    `Normal("learned")` the noise is refitted by marginal likelihood, and widened if the network
    has memorised its rows. A number is kept as given.

    Args:
        weights: "last_layer" or "all".
        structure: "full", "kron", "diagonal", or "auto" for the richest that is quick.
        prior_precision: Of each weight's zero-mean prior. The default maximises the evidence, and
            then softens a classifier's probabilities only as far as the training rows allow.
    """
    check_choice("weights", weights, ("last_layer", "all"))
    check_choice("structure", structure, curvature.STRUCTURES)
    if prior_precision is not None and not prior_precision > 0:
        raise ValueError(f"prior_precision must be positive; got {prior_precision!r}")
    plain = with_fitted_scale(Model(network, likelihood), loader, "laplace")
    errors = _Errors(plain.likelihood)
    sample = _Sample(_SAMPLE_ROWS if weights == "last_layer" else _JACOBIAN_ROWS)
    with torch.no_grad():
        linearise = _last_layer if weights == "last_layer" else _all_weights
        wrapper = linearise(plain, loader, structure, errors, sample)
        chosen = network.get_submodule(wrapper.layer or "").parameters()
        squared_norm = sum(float(in_float64(parameter).square().sum()) for parameter in chosen)
        values = torch.cat([block.values.flatten() for block in wrapper.curvatures])
        check_finite("the curvature (look for NaN in x)", values)
        precision, noise_factor = evidence_optimum(
            values, squared_norm, prior_precision, errors.totals()
        )
        wrapper.prior_precision = values.new_tensor(precision)
        if noise_factor != 1:
            plain.likelihood.get_parameter("log_std").add_(math.log(noise_factor) / 2)
            for block in wrapper.curvatures:
                block.values /= noise_factor
        if isinstance(plain.likelihood, Categorical):
            plain.likelihood.absorbed_variance = 0.0
            if prior_precision is None:
                plain.likelihood.moderate(*sample.as_if_new(wrapper))
    model = Model(wrapper, plain.likelihood)
    repair_optimism(model, network, loader)
    return model


def evidence_optimum(
    values: Tensor,
    squared_norm: float,
    precision: float | None,
    errors: tuple[float, float] | None = None,
) -> tuple[float, float]:
    """The prior precision, and the factor on the noise variance, by MacKay's (1992) fixed point.

    `squared_norm` is the weights'. `errors` counts and sums the squared standardised errors.
    With g effective parameters, precision = g / squared_norm and factor = sum / (count - g).
    """
    found = precision or 1.0
    factor = 1.0
    for _ in range(200):
        effective_parameters = float((values / (values + found * factor)).sum())
        last_found, last_factor = found, factor
        found = precision or min(max(effective_parameters / max(squared_norm, 1e-12), 1e-12), 1e8)
        if errors is not None:
            count, squares = errors
            factor = max(squares / max(count - effective_parameters, 1), 1e-12)
        if abs(math.log(found / last_found)) + abs(math.log(factor / last_factor)) < 1e-6:
            break
    return found, factor


class _Errors:
    """Squared standardised errors, which are `needed` only if the noise is to be refitted."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.needed = isinstance(likelihood, Normal) and likelihood.scale == "learned"
        self.sums = Sums()

    def add(self, output: Tensor, y: Tensor) -> None:
        errors = output.double() - match_targets(y.to(output.device), output.shape)
        squares = errors.square() * self.likelihood.information(output).diagonal
        self.sums.add(count=torch.ones_like(squares).sum(), squares=squares.sum())

    def totals(self) -> tuple[float, float] | None:
        total = self.sums.total
        return (float(total("count")), float(total("squares"))) if self.needed else None


class _Sample:
    """A random sample of the training rows. For a last layer, a row is its features and output."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.share = 1.0
        self.parts: list[batches.Batch] = []
        self.n_rows = self.n_seen = 0
        self.generator = new_generator(0)

    def add(self, x: batches.Inputs, y: Tensor) -> None:
        self.n_seen += len(y)
        self._keep(x, y, self.share)
        while self.n_rows > self.max_rows:
            parts, self.parts, self.n_rows = self.parts, [], 0
            self.share /= 2
            for part in parts:
                self._keep(*part, 0.5)

    def _keep(self, x: batches.Inputs, y: Tensor, share: float) -> None:
        rows = (torch.rand(len(y), generator=self.generator) < share).nonzero()[:, 0]
        if len(rows):
            self.parts.append((batches.take(x, rows), y[rows]))
            self.n_rows += len(rows)

    def as_if_new(self, wrapper: Linearised) -> tuple[Latent, Tensor]:
        """Beliefs about these rows, as wide as they would be had the rows not been trained on."""
        latent = self._beliefs(wrapper).with_opinion_axis()
        values = torch.cat([block.values.flatten() for block in wrapper.curvatures])
        effective_parameters = float((values / (values + wrapper.prior_precision)).sum())
        n_outcomes = int(summed(torch.tensor(self.n_seen))) * max(latent.mean.shape[-1] - 1, 1)
        # Leaving a row out divides its variance by one minus its leverage.
        leverage = min(effective_parameters / n_outcomes, _MAX_LEVERAGE)
        y = torch.cat([y for _, y in self.parts])
        return replace(latent, std=latent.std / math.sqrt(1 - leverage)), y

    def _beliefs(self, wrapper: Linearised) -> Latent:
        if wrapper.layer is None:
            return Latent.cat([wrapper(x) for x, _ in self.parts])
        pairs = (x for x, _ in self.parts if isinstance(x, tuple))
        features, output = (torch.cat(own) for own in zip(*pairs, strict=True))
        block, precision = wrapper.curvatures[0], wrapper.prior_precision
        return last_layer_belief(block, precision, features, output)


def _last_layer(
    model: Model, loader: Loader, structure: str, errors: _Errors, sample: _Sample
) -> Linearised:
    pairs = batches.pairs(loader)
    first = next(pairs)
    name = _checked_last_layer(model, first[0])
    read = last_layer_reader(model.network, name)
    sums = None
    for features, output, y in _joined((*read(x), y) for x, y in chain([first], pairs)):
        sums = sums or LastLayerSums(structure, output.shape[1], features.shape[1])
        sums.add(features, model.likelihood.information(output))
        if errors.needed:
            errors.add(output, y)
        sample.add((features, output), y)
    assert sums is not None
    return Linearised(model.network, name, [sums.block()])


def _joined(parts: Iterable[tuple[Tensor, ...]]) -> Iterator[list[Tensor]]:
    """Small batches joined, which hides the cost of each operation on them."""
    waiting: list[tuple[Tensor, ...]] = []
    for part in parts:
        if len(waiting) * len(part[0]) >= _ROWS_PER_PRODUCT:
            yield [torch.cat(own) for own in zip(*waiting, strict=True)]
            waiting = []
        waiting.append(part)
    yield [torch.cat(own) for own in zip(*waiting, strict=True)]


def _checked_last_layer(model: Model, x: batches.Inputs) -> str:
    name = last_linear(model.network, x)
    layer = model.network.get_submodule(name)
    output, calls = watch(model.network, [layer], batches.take(x, slice(8)))
    model.check_logits(x, output)
    _, arguments = calls[-1]
    own = layer(*arguments)
    if own.ndim == 2 and own.numel() == output.numel():
        output = output.reshape(own.shape)
        if type(model.likelihood) is Categorical and own.shape[1] > 1:
            own, output = own.log_softmax(-1), output.log_softmax(-1)
        if own.allclose(output, rtol=1e-3, atol=1e-4, equal_nan=True):
            return name
    raise ValueError(
        f"the network's output is not that of its last linear layer, {name!r}, with one row "
        "for each input; remove what follows it, such as a softmax, or pass weights='all'"
    )


def _all_weights(
    model: Model, loader: Loader, structure: str, errors: _Errors, sample: _Sample
) -> Linearised:
    def counted() -> Iterator[batches.Batch]:
        for x, y in batches.pairs(loader):
            if errors.needed:
                errors.add(for_statistics(run(model.network, x)).reshape(len(y), -1), y)
            sample.add(x, y)
            yield x, y

    structure = curvature.choose_structure(structure, model.network)
    if structure == "kron":
        blocks = curvature.kronecker_blocks(model, counted())
    elif structure == "full":
        blocks = [Block.full(curvature.dense_sum(model, counted(), full=True))]
    else:
        blocks = [Block(curvature.dense_sum(model, counted(), full=False)[None])]
    return Linearised(model.network, None, blocks)
