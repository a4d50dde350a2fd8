"""MCMC over the weights of a small network. Each fold has a chain, from a trained start."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.func import functional_call

from dubio.inference.mcmc import Diagnostics, Flat, sample
from dubio.tabular.networks.crossfit import FoldMembers, cross_fit
from dubio.tabular.networks.ensemble import Ensemble
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.networks.recipes import flexible_recipe
from dubio.tabular.problem import Problem, Trained

# A small, smooth network mixes sooner, at some cost in accuracy.
_WIDTH, _FREQUENCIES, _MAX_FREQUENCY = 24, 2, 0.3
# Longer chains mix better and take longer. Every kept draw is one more member at prediction.
_DRAWS, _WARMUP, _LEAPS, _THIN = 40, 40, 12, 4
# Past this, minibatch steps are so much cheaper that twice as many still take less time.
_MAX_HMC_ROWS = 1000
# Of a time limit, for training the chains' start.
_START_SHARE = 0.4


def train(problem: Problem) -> Trained:
    folds, likelihood = problem.folds, problem.head.likelihood
    recipe = flexible_recipe(problem, members=1)
    small = replace(
        recipe.architecture,
        width=max(_WIDTH, 2 * problem.head.size),
        n_frequencies=min(recipe.architecture.n_frequencies, _FREQUENCIES),
        max_frequency=_MAX_FREQUENCY,
    )
    start = cross_fit(problem.with_time_share(_START_SHARE), replace(recipe, architecture=small))
    scoring = _chains(problem.with_time_share(0.5 if folds.ordered else 1), start.scoring)
    final = _chains(problem, start.final) if folds.ordered else scoring
    outputs = [
        scoring(problem.x[folds.scored(fold)].double())[fold :: folds.count]
        for fold in range(folds.count)
    ]
    # Chains see different rows, so each is compared only with itself.
    means = likelihood.predictive(final(problem.x[:32].double())).members
    traces = means.unflatten(0, (-1, len(start.final.folds))).flatten(1)[:, None]
    warning = Diagnostics.of(traces).warning
    held_out = likelihood.predictive(torch.cat(outputs, 1))
    core = Ensemble(problem.head, [final], None)
    return Trained(core, start.rows, held_out, [warning] if warning else [])


def _chains(problem: Problem, members: FoldMembers) -> FrozenNetwork:
    """A network whose members are draws, with the chains varying fastest."""
    start, device = members.network, problem.device
    network = start.thawed().to(device)
    flat = Flat(network, batch_axes=1)
    likelihood, y = problem.objective()
    x, y = problem.x.to(device), y.to(device)
    x = x.where(~x.isnan(), network.imputations[0])
    weights = problem.member_weights(members.folds).T.to(device)

    def log_likelihood(position: Tensor, rows: Tensor | slice) -> Tensor:
        output = functional_call(network, flat.named(position), (x[rows],))
        return likelihood.log_prob(output, y[rows]) * weights[:, rows]

    # Each tensor's prior has the spread that training gave it, which also suits the frequencies.
    spreads = [
        w.detach().square().mean().sqrt().expand(w[0].numel()) for w in flat.weights.values()
    ]
    prior_stds = torch.cat(spreads).clamp(min=0.1)
    sampler, longer = ("hmc", 1) if len(x) <= _MAX_HMC_ROWS else ("sghmc", 2)
    chains = (
        log_likelihood,
        flat.vector(),
        prior_stds,
        len(x),
        sampler,
        _DRAWS * longer,
        _WARMUP * longer,
    )
    draws = sample(*chains, descent=0, max_leaps=_LEAPS, time_limit=problem.time_left())
    draws = draws[:: _THIN * longer]
    tensors = {name: own.cpu().clone() for name, own in flat.named(draws.flatten(0, 1)).items()}
    tensors["imputations"] = start.state.tensors["imputations"].repeat(len(draws), 1, 1)
    architecture = replace(start.architecture, members=draws.shape[:2].numel())
    return FrozenNetwork(start.layout, architecture, replace(start.state, tensors=tensors))
