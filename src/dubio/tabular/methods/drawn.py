"""Monte Carlo dropout and variational weights. Each fold's network draws many times."""

from dubio.tabular.methods.ensemble import Ensemble, best_single
from dubio.tabular.networks.crossfit import CrossFit
from dubio.tabular.networks.extrapolation import Edges
from dubio.tabular.problem import Problem, Trained


def dropout(problem: Problem) -> Trained:
    return _trained(problem, best_single(problem, layers="dropout", dropout=0.05))


def variational(problem: Problem) -> Trained:
    return _trained(problem, best_single(problem, layers="variational"))


def _trained(problem: Problem, fit: CrossFit) -> Trained:
    held_out = problem.head.likelihood().predictive(fit.outputs.double())
    core = Ensemble(problem.head, [fit.network], None, edges=Edges.fit(problem, fit.network))
    return Trained(core, fit.rows, held_out, noise_share=fit.noise_share)
