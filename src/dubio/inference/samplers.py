"""Self-tuning samplers, for several chains at once. Positions are `[chains, weights]`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy

_MAX_DENSE = 32  # Weights. A dense mass undoes correlations, but needs more warm-up to estimate.
_DENSE_LR, _DIAGONAL_LR = 0.1, 0.01  # Few weights may have far to go; a network's would overshoot.

_ACCEPTANCE = 0.8  # Higher takes shorter steps, and so more of them.
_TRAJECTORY = math.pi / 2  # A quarter of a Gaussian's period, after which a draw is independent.
_STEP_JITTER, _LENGTH_JITTER = 0.2, 0.4  # Enough to break up orbits that return to their start.
_MASS_UPDATES = (0.2, 0.45, 0.8)  # Shares of warm-up. The rest tunes the step to the last mass.
_DENSE_STEP, _DIAGONAL_STEP = 0.5, 0.03  # After a new mass. A diagonal one leaves stiff directions.
_GAIN, _GAIN_DECAY = 2, 0.6  # Of the step's tuning: more gain is quicker, more decay is steadier.
_SURE_ACCEPTANCE, _SURE_BOOST = 0.98, 3  # Such a step is far too short, so it grows faster.

_FRICTION = 0.05  # More absorbs the noise of minibatches, and explores more slowly.
_MAX_HEAT = 1.15  # The mean squared velocity, ideally one. More allows longer steps, and more bias.
_START_STEP, _MAX_STEP, _STEP_CHANGE = 0.02, 0.15, 0.01  # Longer mixes faster, until unstable.
_HEAT_RATE, _SCALE_RATE = 0.05, 0.01  # Of running means: higher follows sooner, with more noise.
_HEAT_CLIP, _GRADIENT_CLIP = 4, 20  # So that one wild batch cannot derail a chain.


class Point(NamedTuple):
    """Each chain's position, its energy (the negative log posterior) and that energy's gradient."""

    position: Tensor
    energy: Tensor
    gradient: Tensor


Target = Callable[[Tensor], Point]


def descend(target: Target, position: Tensor, steps: int) -> Tensor:
    """Adam, to bring each chain to where the posterior has its mass."""
    position = position.clone()
    optimizer = torch.optim.Adam([position], betas=(0.9, 0.99))
    peak = _DENSE_LR if position.shape[1] <= _MAX_DENSE else _DIAGONAL_LR
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak * min((step + 1) / 10, 1 - step / steps)
        position.grad = target(position).gradient.nan_to_num(0, 0, 0)
        optimizer.step()
    return position.detach()


def hamiltonian(target: Target, start: Tensor, draws: int, warmup: int, max_leaps: int) -> Tensor:
    """`[draws, chains, weights]` by HMC (Neal 2011). Warm-up tunes each chain's step and mass."""
    dense = start.shape[1] <= _MAX_DENSE
    point = target(start)
    root = torch.diag_embed(torch.ones_like(start)) if dense else torch.ones_like(start)
    log_step = -point.gradient.square().sum(1).clamp(min=1).log() / 2
    mass_updates = {int(warmup * share) for share in _MASS_UPDATES}
    window: list[Point] = []
    kept = []
    for iteration in range(warmup + draws):
        jitter = 1 - _STEP_JITTER + 2 * _STEP_JITTER * torch.rand_like(start[:, :1])
        length = _TRAJECTORY * (1 - _LENGTH_JITTER + 2 * _LENGTH_JITTER * float(torch.rand(())))
        leaps = min(math.ceil(length / float(log_step.median().exp())), max_leaps)
        step = log_step.exp()[:, None] * jitter
        if iteration >= warmup:
            # Whole leaps can overshoot to half a period, which mirrors a draw and keeps its size.
            step = step.clamp(max=length / leaps)
        point, chance = _transition(target, point, root, step, leaps)
        if iteration >= warmup:
            kept.append(point.position)
            continue
        window.append(point)
        error = (chance - _ACCEPTANCE).to(log_step)
        error = torch.where(chance > _SURE_ACCEPTANCE, error * _SURE_BOOST, error)
        log_step = log_step + error * _GAIN / len(window) ** _GAIN_DECAY
        if iteration in mass_updates and len(window) > 4:
            root = _mass_root(window, dense)
            log_step = torch.full_like(log_step, math.log(_DENSE_STEP if dense else _DIAGONAL_STEP))
            window = []
    return torch.stack(kept)


def _transition(
    target: Target, old: Point, root: Tensor, step: Tensor, leaps: int
) -> tuple[Point, Tensor]:
    """Leapfrog steps and a Metropolis test: where each chain ends, and its chance of moving."""
    dense = root.ndim == 3
    transposed = root.mT if dense else root

    def times(matrix: Tensor, vector: Tensor) -> Tensor:
        return (matrix @ vector[..., None])[..., 0] if dense else matrix * vector

    momentum = initial = torch.randn_like(old.position)
    new = old
    for leap in range(leaps):
        momentum = momentum - (1 if leap else 0.5) * step * times(transposed, new.gradient)
        new = target(new.position + step * times(root, momentum))
    momentum = momentum - step * times(transposed, new.gradient) / 2
    log_ratio = old.energy - new.energy + (initial.square() - momentum.square()).sum(1) / 2
    chance = log_ratio.nan_to_num(-math.inf).clamp(max=0).exp()
    accepted = torch.rand_like(chance) < chance
    position = new.position.where(accepted[:, None], old.position)
    gradient = new.gradient.where(accepted[:, None], old.gradient)
    return Point(position, new.energy.where(accepted, old.energy), gradient), chance


def _mass_root(window: list[Point], dense: bool) -> Tensor:
    """A root of the geometric mean of cov(position) and cov(gradient)^-1.

    For a Gaussian that is the exact covariance, however little the chains have moved.
    """
    like = window[0].position
    positions, _, gradients = (torch.stack(part).double() for part in zip(*window, strict=True))
    positions, gradients = positions - positions.mean(0), gradients - gradients.mean(0)
    if not dense:
        ratio = positions.square().mean(0) / gradients.square().mean(0).clamp(min=1e-300)
        return ratio.clamp(1e-24, 1e4).pow(0.25).to(like)

    def power(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        floor = 1e-12 * float(values[-1]) + 1e-150
        return vectors * values.clamp(min=floor) ** exponent @ vectors.T

    covariance, precision = (v.flatten(0, 1).T @ v.flatten(0, 1) for v in (positions, gradients))
    half, inverse = power(precision, 0.5), power(precision, -0.5)
    root = power(inverse @ power(half @ covariance @ half, 0.5) @ inverse, 0.5)
    return root.to(like).expand(len(like), -1, -1)


def stochastic(target: Target, position: Tensor, draws: int, warmup: int, thin: int) -> Tensor:
    """`[draws, chains, weights]` by stochastic-gradient HMC (Chen et al. 2014).

    Warm-up scales each weight by its gradient's size (Springenberg et al. 2016), and shortens the
    step until the noise of minibatches no longer heats the chain.
    """
    velocity = torch.randn_like(position)
    squares = target(position).gradient.square() + 1
    step = position.new_tensor(_START_STEP)
    heat = position.new_ones(())
    kept = []
    for iteration in range((warmup + draws) * thin):
        gradient = target(position).gradient.nan_to_num(0, 0, 0)
        if iteration < warmup * thin:
            squares.lerp_(gradient.square() + 1e-2, max(_SCALE_RATE, 1 / (iteration + 2)))
            scale = squares.rsqrt()
            heat = heat.lerp(velocity.square().mean().clamp(max=_HEAT_CLIP), _HEAT_RATE)
            step = (step * (_STEP_CHANGE * (_MAX_HEAT - heat).sign()).exp()).clamp(max=_MAX_STEP)
        noise = torch.randn_like(velocity) * math.sqrt(_FRICTION * (2 - _FRICTION))
        scaled = (scale * gradient).clamp(-_GRADIENT_CLIP, _GRADIENT_CLIP)
        velocity = (1 - _FRICTION) * velocity - step * scaled + noise
        position = position + step * scale * velocity
        if iteration >= warmup * thin and (iteration + 1) % thin == 0:
            kept.append(position)
    return torch.stack(kept)


def diagnose(values: Tensor) -> tuple[Tensor, Tensor]:
    """R-hat and the bulk effective sample size (Vehtari et al. 2021) of `[draws, chains, ...]`.

    R-hat is the larger of two, on split chains. That of the ranks finds chains in different places,
    and that of the folded ranks finds chains of different widths.
    """
    half = len(values) // 2
    chains = torch.cat([values[:half], values[-half:]], 1).detach().cpu().double()
    chains = chains.reshape(half, chains.shape[1], -1)
    median = chains.flatten(0, 1).quantile(0.5, 0)
    bulk = _rank_normalised(chains)
    folded = _rank_normalised((chains - median).abs())
    return _r_hat(bulk).maximum(_r_hat(folded)), _effective_size(bulk)


def _rank_normalised(chains: Tensor) -> Tensor:
    """The normal scores of the draws' ranks among all chains. Tied draws share their mean rank."""
    pooled = chains.flatten(0, 1)
    ranks = torch.tensor(scipy.stats.rankdata(pooled.numpy(), axis=0), dtype=torch.float64)
    scores = torch.special.ndtri((ranks - 3 / 8) / (len(pooled) + 1 / 4))
    return scores.reshape(chains.shape)


def _variances(chains: Tensor) -> tuple[Tensor, Tensor]:
    """The variance within a chain, and the estimate of the posterior's that counts all chains."""
    means = chains.mean(0)
    spread = (chains - means).square().mean((0, 1))
    return spread * len(chains) / (len(chains) - 1), spread + means.var(0)


def _r_hat(chains: Tensor) -> Tensor:
    within, total = _variances(chains)
    # Chains that all hold one value agree.
    return (total / within).sqrt().where(total != 0, 1)


def _effective_size(chains: Tensor) -> Tensor:
    """Autocorrelations are summed in pairs, while those stay positive and fall (Geyer 1992)."""
    length = len(chains)
    within, total = _variances(chains)
    spectrum = torch.fft.rfft(chains - chains.mean(0), 2 * length, 0).abs().square()
    autocovariance = torch.fft.irfft(spectrum, 2 * length, 0)[:length].mean(1) / length
    correlation = (1 - (within - autocovariance) / total).where(total != 0, 0)
    correlation[0] = 1
    pairs = correlation[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    pairs = pairs.cummin(0).values.clamp(min=0)
    size = length * chains.shape[1]
    correlation_time = (2 * pairs.sum(0) - 1).clamp(min=1 / math.log10(size))
    return size / correlation_time
