"""Self-tuning samplers, for several chains at once. Positions are `[chains, weights]`.

A `Gradient` gives each chain's energy (its negative log posterior) and that energy's gradient.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Gradient = Callable[[Tensor], tuple[Tensor, Tensor]]

_MAX_DENSE = 32
_ACCEPTANCE = 0.8
_TRAJECTORY = math.pi / 2
_FRICTION, _MAX_HEAT = 0.05, 1.15


def descend(gradient: Gradient, position: Tensor, steps: int) -> Tensor:
    """Adam, to bring each chain to where the posterior has its mass."""
    position = position.clone()
    optimizer = torch.optim.Adam([position], betas=(0.9, 0.99))
    peak = 0.1 if position.shape[1] <= _MAX_DENSE else 0.01
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak * min((step + 1) / 10, 1 - step / steps)
        position.grad = gradient(position)[1].nan_to_num(0, 0, 0)
        optimizer.step()
    return position.detach()


def hamiltonian(
    gradient: Gradient, position: Tensor, draws: int, warmup: int, max_leaps: int
) -> Tensor:
    """`[draws, chains, weights]` by HMC (Neal 2011). Warm-up tunes each chain's step and mass."""
    dense = position.shape[1] <= _MAX_DENSE
    energy, force = gradient(position)
    root = torch.diag_embed(torch.ones_like(position)) if dense else torch.ones_like(position)
    log_step = -force.square().sum(1).clamp(min=1).log() / 2
    window: list[tuple[Tensor, Tensor]] = []
    ends, since, kept = {int(warmup * share) for share in (0.2, 0.45, 0.8)}, 0, []

    def times(matrix: Tensor, vector: Tensor) -> Tensor:
        return (matrix @ vector[..., None])[..., 0] if dense else matrix * vector

    for iteration in range(warmup + draws):
        step = log_step.exp()[:, None] * (0.8 + 0.4 * torch.rand_like(position[:, :1]))
        length = _TRAJECTORY * (0.6 + 0.8 * float(torch.rand(())))
        leaps = min(math.ceil(length / float(log_step.median().exp())), max_leaps)
        momentum = start = torch.randn_like(position)
        moved, new_force, back = position, force, root.mT if dense else root
        for leap in range(leaps):
            momentum = momentum - (1 if leap else 0.5) * step * times(back, new_force)
            moved = moved + step * times(root, momentum)
            new_energy, new_force = gradient(moved)
        momentum = momentum - step * times(back, new_force) / 2
        gain = energy - new_energy + (start.square() - momentum.square()).sum(1) / 2
        chance = gain.nan_to_num(-math.inf).clamp(max=0).exp()
        accepted = torch.rand_like(chance) < chance
        position, force = (
            a.where(accepted[:, None], b) for a, b in [(moved, position), (new_force, force)]
        )
        energy = new_energy.where(accepted, energy)
        if iteration >= warmup:
            kept.append(position)
            continue
        since += 1
        log_step = (
            log_step
            + (chance - _ACCEPTANCE).to(log_step) * (1 + 2 * (chance > 0.98)) * 2 / since**0.6
        )
        window.append((position, force))
        if iteration in ends and len(window) > 4:
            positions, forces = map(torch.stack, zip(*window, strict=True))
            root = _mass_root(positions, forces, dense)
            log_step = torch.full_like(log_step, math.log(0.5 if dense else 0.03))
            window, since = [], 0
    return torch.stack(kept)


def _mass_root(positions: Tensor, forces: Tensor, dense: bool) -> Tensor:
    """A root of the geometric mean of cov(position) and cov(force)^-1.

    For a Gaussian that is the exact covariance, however little the chains have moved.
    """
    moves, pushes = (part.double() - part.double().mean(0) for part in (positions, forces))
    if not dense:
        ratio = moves.square().mean(0) / pushes.square().mean(0).clamp(min=1e-300)
        return ratio.clamp(1e-24, 1e4).pow(0.25).to(positions)

    def power(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return (
            vectors * values.clamp(min=1e-12 * float(values[-1]) + 1e-150) ** exponent @ vectors.T
        )

    spread, push = (part.flatten(0, 1).T @ part.flatten(0, 1) for part in (moves, pushes))
    half, inverse = power(push, 0.5), power(push, -0.5)
    root = power(inverse @ power(half @ spread @ half, 0.5) @ inverse, 0.5)
    return root.to(positions).expand(positions.shape[1], -1, -1)


def stochastic(gradient: Gradient, position: Tensor, draws: int, warmup: int, thin: int) -> Tensor:
    """`[draws, chains, weights]` by stochastic-gradient HMC (Chen et al. 2014).

    Warm-up scales each weight by its gradient's size (Springenberg et al. 2016), and shortens the
    step until the noise of minibatches no longer heats the chain.
    """
    velocity, squares = torch.randn_like(position), gradient(position)[1].square() + 1
    step, heat, kept = position.new_tensor(0.02), position.new_ones(()), []
    for iteration in range((warmup + draws) * thin):
        force = gradient(position)[1].nan_to_num(0, 0, 0)
        if iteration < warmup * thin:
            squares.lerp_(force.square() + 1e-2, max(0.01, 1 / (iteration + 2)))
            scale = squares.rsqrt()
            heat = heat.lerp(velocity.square().mean().clamp(max=4), 0.05)
            step = (step * (0.01 * (_MAX_HEAT - heat).sign()).exp()).clamp(max=0.15)
        noise = torch.randn_like(velocity) * math.sqrt(_FRICTION * (2 - _FRICTION))
        velocity = (1 - _FRICTION) * velocity - step * (scale * force).clamp(-20, 20) + noise
        position = position + step * scale * velocity
        if iteration >= warmup * thin and (iteration + 1) % thin == 0:
            kept.append(position)
    return torch.stack(kept)


def diagnose(values: Tensor) -> tuple[Tensor, Tensor]:
    """Split R-hat and effective sample size (Vehtari et al. 2021) of `[draws, chains, ...]`."""
    half = len(values) // 2
    chains = torch.cat([values[:half], values[-half:]], 1).double().flatten(2)
    centred = chains - chains.mean(0)
    spectrum = torch.fft.rfft(centred, 2 * half, 0).abs().square()
    autocovariance = torch.fft.irfft(spectrum, 2 * half, 0)[:half].mean(1) / half
    within = autocovariance[0] * half / (half - 1)
    total = autocovariance[0] + chains.mean(0).var(0)
    correlation = (1 - (within - autocovariance) / total).nan_to_num(0)
    correlation[0] = 1
    pairs = correlation[: half // 2 * 2].unflatten(0, (-1, 2)).sum(1).cummin(0).values.clamp(min=0)
    size = half * chains.shape[1]
    return (total / within).nan_to_num(1).sqrt(), size / (2 * pairs.sum(0) - 1).clamp(
        min=1 / math.log10(size)
    )
