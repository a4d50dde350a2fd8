"""Laplace's method on a trained network, linearised (MacKay 1992; Immer et al. 2021)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from dubio._base import batches
from dubio._base.checks import check_choice, check_finite, match_targets
from dubio._base.chunks import chunk_slices
from dubio._base.distributed import summed
from dubio._base.grid import Grid
from dubio._base.linalg import for_statistics, in_float64
from dubio._base.sampling import Sample
from dubio.inference import curvature
from dubio.inference.curvature import Block, LastLayerSums, Loader, Sums
from dubio.inference.dependence import Dependence
from dubio.inference.heads import Head, HeadReader, find_head
from dubio.inference.linearised import Linearised, last_layer_belief
from dubio.inference.noise import with_fitted_scale
from dubio.inference.optimism import repair_optimism
from dubio.inference.probing import run
from dubio.likelihoods import Categorical, Likelihood, Normal
from dubio.model import Model
from dubio.predictive.classification import check_one_class_each
from dubio.predictive.latent import Latent

# The most rows that set how far probabilities soften. More are steadier, and Jacobians are slow.
_SAMPLE_ROWS, _JACOBIAN_ROWS = 2048, 1024
_SAMPLE_POSITIONS = 32_768  # Of maps, in which few positions are wrong.
_MIN_MAPS = 16
_POSITIONS_PER_PRODUCT = 16_384
_MAX_LEVERAGE = 0.9  # Approximate curvature can claim more than one, which no row has.
_ROWS_PER_PRODUCT = 1024  # Small batches wait and are joined, because one large product is quicker.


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

    The result is a `Model`, whose `predict` takes inputs `[N, ...]` as the network does.

    The network is shared, not copied. Its weights, buffers and modes stay as they are. Under
    `Normal("learned")` the noise is refitted by marginal likelihood, and widened if the network
    has memorised its rows. A number is kept as given. The pixels or tokens of a map count for
    less the more that those of one row err together.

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
    seen = _Seen(plain.likelihood)
    with torch.no_grad():
        linearise = _last_layer if weights == "last_layer" else _all_weights
        wrapper = linearise(plain, loader, structure, seen)
        design_effect = seen.dependence.design_effect()
        for block in wrapper.curvatures:
            block.values /= design_effect
        chosen = network.get_submodule(wrapper.layer or "").parameters()
        squared_norm = sum(float(in_float64(parameter).square().sum()) for parameter in chosen)
        values = torch.cat([block.values.flatten() for block in wrapper.curvatures])
        check_finite("the curvature (look for NaN in x)", values)
        precision, noise_factor = evidence_optimum(
            values, squared_norm, prior_precision, seen.error_totals(design_effect)
        )
        wrapper.prior_precision = values.new_tensor(precision)
        if noise_factor != 1:
            plain.likelihood.get_parameter("log_std").add_(math.log(noise_factor) / 2)
            for block in wrapper.curvatures:
                block.values /= noise_factor
        if isinstance(plain.likelihood, Categorical):
            plain.likelihood.absorbed_variance = 0.0
            if prior_precision is None:
                plain.likelihood.moderate(
                    *seen.as_if_new(wrapper, design_effect), of_maps=design_effect > 1
                )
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


class _Seen:
    """What the pass over the training rows keeps, beside the curvature.

    For a last layer, each row of the `sample` is a position's features and output.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.refits_noise = isinstance(likelihood, Normal) and likelihood.scale == "learned"
        self.dependence = Dependence(likelihood)
        self.sample: Sample[batches.Inputs] = Sample(_SAMPLE_ROWS, batches.take)
        self._sums = Sums()
        self._n_outcomes = 0

    def add(self, grid: Grid, output: Tensor, y: Tensor) -> tuple[Tensor | slice, Tensor]:
        """`output` has a row for each position. Returns those that count, and their outcomes."""
        y, is_counted = self.likelihood.counted(grid, y.to(output.device))
        counted = is_counted.nonzero()[:, 0]
        rows = slice(None) if len(counted) == len(y) else counted
        output, y = output[rows], y[rows]
        self._n_outcomes += len(y)
        if grid.is_map or y.shape == output.shape:
            self._check(output, y, grid)
        self.dependence.add(grid, counted, output, y)
        if self.refits_noise and len(y):
            errors = output.double() - match_targets(y, output.shape)
            squares = errors.square() * self.likelihood.information(output).diagonal
            self._sums.add(count=torch.ones_like(squares).sum(), squares=squares.sum())
        return rows, y

    def _check(self, output: Tensor, y: Tensor, grid: Grid) -> None:
        """A plain row's class may be soft, since only the softening reads it."""
        if grid.is_map:
            self.likelihood.check_targets(y, output.shape[1])
        elif type(self.likelihood) is Categorical and output.shape[1] > 1:
            check_one_class_each(y)

    def error_totals(self, design_effect: float) -> tuple[float, float] | None:
        if not self.refits_noise:
            return None
        count, squares = (float(self._sums.total(name)) for name in ("count", "squares"))
        return count / design_effect, squares / design_effect

    def as_if_new(self, wrapper: Linearised, design_effect: float) -> tuple[Latent, Tensor]:
        """Beliefs about the sample, as wide as they would be had it not been trained on."""
        if not self.sample.parts:
            raise ValueError("the loader has no outcome that counts; every label is ignored")
        latents, targets = zip(*self._beliefs(wrapper), strict=True)
        latent = Latent.cat(latents).with_opinion_axis()
        values = torch.cat([block.values.flatten() for block in wrapper.curvatures])
        effective_parameters = float((values / (values + wrapper.prior_precision)).sum())
        n_outcomes = int(summed(torch.tensor(self._n_outcomes))) / design_effect
        n_outcomes *= max(latent.mean.shape[-1] - 1, 1)
        # Leaving a row out divides its variance by one minus its leverage.
        leverage = min(effective_parameters / n_outcomes, _MAX_LEVERAGE)
        return replace(latent, std=latent.std / math.sqrt(1 - leverage)), torch.cat(targets)

    def _beliefs(self, wrapper: Linearised) -> Iterator[tuple[Latent, Tensor]]:
        if wrapper.layer is None:
            for x, y in self.sample.parts:
                latent = wrapper(x)
                y, counted = self.likelihood.counted(latent.grid or Grid((len(y),)), y)
                yield latent[counted], y[counted]
            return
        pairs = (x for x, _ in self.sample.parts if isinstance(x, tuple))
        features, output = (torch.cat(own) for own in zip(*pairs, strict=True))
        y = torch.cat([y for _, y in self.sample.parts])
        yield last_layer_belief(wrapper.curvatures[0], wrapper.prior_precision, features, output), y


def _last_layer(model: Model, loader: Loader, structure: str, seen: _Seen) -> Linearised:
    pairs = batches.pairs(loader)
    first = next(pairs)
    head = _checked_head(model, first[0])
    read = HeadReader(model.network, head.name, model.likelihood.axis, head.gain)
    example = read(batches.take(first[0], slice(2)))
    is_map = example.grid.is_map
    sums = LastLayerSums(structure, example.output.shape[1], example.features.shape[1], is_map)
    seen.sample.max_rows = _SAMPLE_POSITIONS if is_map else _SAMPLE_ROWS

    def counted() -> Iterator[tuple[Tensor, ...]]:
        for x, y in chain([first], pairs):
            for piece, targets in batches.pieces(x, y) if is_map else [(x, y)]:
                reading = read(piece)
                rows, targets = seen.add(reading.grid, reading.output, targets)
                yield reading.features_at(rows), reading.output[rows], targets

    for features, output, y in _joined(counted()):
        for rows in chunk_slices(y, _POSITIONS_PER_PRODUCT):
            sums.add(features[rows], model.likelihood.information(output[rows]))
        seen.sample.add((features, output), y)
    return Linearised(model.network, head.name, [sums.block()], model.likelihood.axis, head.gain)


def _joined(parts: Iterable[tuple[Tensor, ...]]) -> Iterator[list[Tensor]]:
    """Small batches joined, which hides the cost of each operation on them."""
    waiting: list[tuple[Tensor, ...]] = []
    for part in parts:
        if len(waiting) * len(part[0]) >= _ROWS_PER_PRODUCT:
            yield [torch.cat(own) for own in zip(*waiting, strict=True)]
            waiting = []
        waiting.append(part)
    yield [torch.cat(own) for own in zip(*waiting, strict=True)]


def _checked_head(model: Model, x: batches.Inputs) -> Head:
    """The likelihood learns the head's axis, unless it has declared one."""
    likelihood = model.likelihood
    head, last = find_head(model.network, x, up_to_shift=type(likelihood) is Categorical)
    x = batches.take(x, slice(2))
    output = run(model.network, x)
    if head is not None and likelihood.axis is None and output.ndim > 2:
        likelihood.declare_axis(head.axis)
    model.check_logits(x, output[None])
    if head is None:
        raise ValueError(
            f"the network's output is not that of its last linear layer, {last!r}, with one row "
            "for each input or position; remove what follows it, such as a softmax, or pass "
            "weights='all', or use mc_dropout"
        )
    if likelihood.grid(output[None]) != Grid.of(output.shape, head.axis):
        raise ValueError(
            f"{likelihood!r} declares axis={likelihood.axis}, but the outputs of {head.name!r} "
            f"lie on axis {head.axis}"
        )
    return head


def _all_weights(model: Model, loader: Loader, structure: str, seen: _Seen) -> Linearised:
    def counted() -> Iterator[batches.Batch]:
        for x, y in batches.pairs(loader):
            output = for_statistics(run(model.network, x)).detach()
            output = output[:, None] if output.ndim == 1 else output
            grid = model.likelihood.grid(output[None])
            seen.add(grid, grid.flattened(output), y)
            seen.sample.max_rows = max(_JACOBIAN_ROWS // grid.n_positions, _MIN_MAPS)
            seen.sample.add(x, y)
            yield x, y

    structure = curvature.choose_structure(structure, model.network)
    if structure == "kron":
        blocks = curvature.kronecker_blocks(model, counted())
    elif structure == "full":
        blocks = [Block.full(curvature.dense_sum(model, counted(), full=True))]
    else:
        blocks = [Block(curvature.dense_sum(model, counted(), full=False)[None])]
    return Linearised(model.network, None, blocks, model.likelihood.axis)
