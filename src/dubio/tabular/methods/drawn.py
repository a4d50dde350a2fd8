"""Monte Carlo dropout and variational weights. Each fold's one network draws many times."""

from dubio.tabular.networks.crossfit import best_of, candidates
from dubio.tabular.networks.ensemble import Ensemble
from dubio.tabular.networks.network import Layers
from dubio.tabular.networks.recipes import flexible_recipe
from dubio.tabular.problem import Problem, Trained


def train(problem: Problem, layers: Layers, dropout: float = 0.0) -> Trained:
    fit = best_of(candidates(problem, flexible_recipe(problem, 1, layers, dropout)))
    network = fit.final.network
    held_out = problem.head.likelihood.predictive(fit.outputs.double())
    core = Ensemble(problem.head, [network], None)
    return Trained(core, fit.rows, held_out, noise_share=fit.noise_share)
