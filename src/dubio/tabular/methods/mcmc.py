"""MCMC over the weights of a small network. Each fold has a chain, from a trained start."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.func import functional_call

from dubio.inference.mcmc import Diagnostics, Flat, sample
from dubio.tabular.methods.ensemble import Ensemble, flexible_recipe
from dubio.tabular.networks.crossfit import cross_fit
from dubio.tabular.networks.extrapolation import Edges
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.problem import Problem, Trained

_WIDTH, _DRAWS, _WARMUP, _LEAPS, _THIN = 24, 40, 40, 12, 4
_MAX_HMC_ROWS = 1000


def train(problem: Problem) -> Trained:
    recipe, folds, head = flexible_recipe(problem), problem.folds, problem.head
    width = max(_WIDTH, 2 * head.size)
    recipe = replace(recipe, width=width, waves=min(recipe.waves, 2), frequency=0.3, per_fold=1)
    start = cross_fit(problem.hurried(0.4), recipe)
    scoring = _chains(
        problem.hurried(0.5 if folds.ordered else 1), start.scoring, start.scoring_folds
    )
    final = _chains(problem, start.network, start.folds) if folds.ordered else scoring
    outputs = [
        scoring(problem.x[folds.scored(fold)].double())[fold :: folds.count]
        for fold in range(folds.count)
    ]
    # Chains see different rows, so each is compared only with itself.
    means = head.likelihood().predictive(final(problem.x[:32].double())).members
    traces = means.unflatten(0, (-1, len(start.folds))).flatten(1)[:, None]
    complaint = Diagnostics.of(traces).complaint
    held_out = head.likelihood().predictive(torch.cat(outputs, 1))
    core = Ensemble(head, [final], None, edges=Edges.fit(problem, start.network))
    return Trained(core, start.rows, held_out, [complaint] if complaint else [])


def _chains(problem: Problem, start: FrozenNetwork, member_folds: Tensor) -> FrozenNetwork:
    """A network whose members are draws, with the chains varying fastest."""
    network = start.thawed().to(problem.device)
    flat, (likelihood, y) = Flat(network, lead=1), problem.objective()
    shares = (problem.folds.trains(member_folds) * problem.weight[:, None]).T.to(problem.device)
    x, y = problem.x.to(problem.device), y.to(problem.device)
    x = x.where(~x.isnan(), network.stand_ins[0])

    def log_likelihood(position: Tensor, rows: Tensor) -> Tensor:
        output = functional_call(network, flat.named(position), (x[rows],))
        return likelihood.log_prob(output, y[rows]) * shares[:, rows]

    # Each tensor's prior has the spread that training gave it, which sets the scale of the waves.
    spreads = (
        w.detach().square().mean().sqrt().nan_to_num().clamp(min=0.1) for w in flat.weights.values()
    )
    stds = torch.cat(
        [s.expand(shape.numel()) for s, shape in zip(spreads, flat.shapes, strict=True)]
    )
    small = len(x) <= _MAX_HMC_ROWS
    sampler, stretch = ("hmc", 1) if small else ("sghmc", 2)
    draws = sample(
        log_likelihood,
        flat.vector(),
        stds,
        len(x),
        sampler,
        _DRAWS * stretch,
        _WARMUP * stretch,
        descent=0,
        max_leaps=_LEAPS,
        time_limit=problem.time_left(),
    )[:: _THIN * stretch]
    state = {name: value.cpu().clone() for name, value in flat.named(draws.flatten(0, 1)).items()}
    state["stand_ins"] = start.state["stand_ins"].repeat(len(draws), 1, 1)
    return replace(start, shape=replace(start.shape, members=draws.shape[:2].numel()), state=state)
