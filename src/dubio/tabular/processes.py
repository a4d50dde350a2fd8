"""Gaussian processes for tables: exact on few rows, sparse on many."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio import likelihoods
from dubio.gp import exact, sparse
from dubio.gp.posterior import Posterior
from dubio.gp.prior import Prior
from dubio.inference import gp
from dubio.kernels import Matern
from dubio.model import Model
from dubio.nn import VariationalGaussianProcess
from dubio.predictive import Predictive, RegressionPredictive, families
from dubio.predictive.latent import Latent
from dubio.predictive.mixture import Mixture
from dubio.storage import ModuleState, storable
from dubio.tabular.features.layout import Layout
from dubio.tabular.folds import Folds
from dubio.tabular.problem import Head, Problem, Trained
from dubio.training import fit

# An exact fit's time grows as the cube of the rows. Past these, inducing points lose less.
_MAX_EXACT_ROWS, _EXACT_CLASS_WORK = 4000, 2 * 1500**3
_INDUCING = 768
# Classes times rows cubed, for the search. A sample finds nearly the same hyperparameters.
_CLASS_SEARCH_WORK = 500**3
# Of a time limit. The final solve cannot be cut short, and needs the rest.
_SEARCH_SHARE = 0.5
# On log hyperparameters. It keeps a few rows from switching an input off.
_PRIOR_PRECISION = 0.1


@storable("core.gaussian_processes")
@dataclass(frozen=True, eq=False)
class GaussianProcesses:
    """One posterior for each target, or one for all classes."""

    layout: Layout
    states: list[ModuleState]
    head: Head

    @cached_property
    def posteriors(self) -> list[Posterior]:
        built = [gp.GaussianProcess.around(None).posterior for _ in self.states]
        for posterior, state in zip(built, self.states, strict=True):
            state.load_into(posterior)
        return built

    def predict(self, x: Tensor) -> Predictive:
        with torch.no_grad():
            latents = [self._belief(posterior, x) for posterior in self.posteriors]
            return _predictive(self.posteriors, latents, self.head)

    def _belief(self, posterior: Posterior, x: Tensor) -> Latent:
        """Where a value is unknown, the beliefs under each of its imputations are pooled."""
        unknown = x.isnan().any(1)
        latent = posterior.at(self.layout.coordinates(x).nan_to_num())
        if unknown.any():
            filled = torch.where(x[unknown].isnan(), self.layout.imputations[:, None], x[unknown])
            each = posterior.at(self.layout.coordinates(filled.flatten(0, 1)))
            means = each.mean[0].unflatten(0, filled.shape[:2])
            variances = each.variance[0].unflatten(0, filled.shape[:2])
            latent.mean[0, unknown] = means.mean(0)
            latent.std[0, unknown] = (variances.mean(0) + means.var(0, correction=0)).sqrt()
        return latent


def train(problem: Problem) -> Trained:
    x = problem.layout.coordinates(problem.x).nan_to_num().to(problem.device, torch.float64)
    if problem.head.classifies:
        signs = gp.signs_of(problem.y, problem.head.size).to(x)
        unweighted = (problem.weight == problem.weight[0]).all()
        if unweighted and len(signs) * len(x) ** 3 <= _EXACT_CLASS_WORK:
            return _exact_classes(problem, x, signs)
        return _variational_classes(problem, x)
    if problem.head.kind is likelihoods.StudentT:
        raise ValueError("method='gp' has Normal noise; leave out likelihood='student_t'")
    targets = problem.y.reshape(len(x), -1).T.to(x)
    each = (
        _regression(problem.with_time_share(1 / (len(targets) - done)), x, y)
        for done, y in enumerate(targets)
    )
    posteriors, latents, scored = zip(*each, strict=True)
    return _trained(problem, posteriors, scored[0], latents, problem.head)


def _regression(problem: Problem, x: Tensor, y: Tensor) -> tuple[Posterior, Latent, Tensor]:
    """The posterior, its held-out beliefs and their rows."""
    folds = problem.folds
    noise_factors = 1 / problem.weight.to(x)
    prior = Prior(x, y, None, "constant")
    prior.scale.fill_(1)  # The target is standardised, unless it is constant.
    prior.log_noise.data.fill_(-2)
    is_exact = len(x) <= _MAX_EXACT_ROWS
    inducing = None if is_exact else _INDUCING
    posterior = gp.regress(prior, x, y, noise_factors, inducing, **_search_options(problem))[0]
    if is_exact and not folds.ordered:
        mean, variance = exact.held_out(posterior, y, folds.blocks.to(x.device))
        latent = Latent(mean[None, :, None], variance.sqrt()[None, :, None])
        return posterior, latent, torch.arange(len(x))

    def conditioned(rows: Tensor) -> Posterior:
        if is_exact:
            return exact.condition(prior, x[rows], y[rows], noise_factors[rows])[0]
        return sparse.condition(prior, posterior.points, x[rows], y[rows], noise_factors[rows])[0]

    # Many rows need only one fold to calibrate on, and each fold costs another pass.
    return posterior, *_held_out(conditioned, x, folds, folds.count if folds.ordered else 1)


def _search_options(problem: Problem) -> dict[str, Any]:
    deadline = problem.with_time_share(_SEARCH_SHARE).deadline
    return {"prior_precision": _PRIOR_PRECISION, "deadline": deadline}


def _held_out(
    conditioned: Callable[[Tensor], Posterior], x: Tensor, folds: Folds, count: int
) -> tuple[Latent, Tensor]:
    """Beliefs about the first `count` folds' rows, each given its training rows; and those rows."""
    scored = [folds.scored(fold) for fold in range(count)]
    latents = [conditioned(folds.trained(fold)).at(x[rows]) for fold, rows in enumerate(scored)]
    return Latent.cat(latents), torch.cat(scored)


def _exact_classes(problem: Problem, x: Tensor, signs: Tensor) -> Trained:
    some = torch.randperm(len(x))[: int((_CLASS_SEARCH_WORK / len(signs)) ** (1 / 3))]
    options = _search_options(problem)
    prior = gp.class_prior(x[some], signs[:, some], None, "probit", "laplace", **options)

    def conditioned(rows: Tensor) -> Posterior:
        return gp.classify(prior, x[rows], signs[:, rows], "probit", "ep")[0]

    latent, scored = _held_out(conditioned, x, problem.folds, problem.folds.count)
    head = Head.of(likelihoods.OneAgainstRest("probit"), problem.head.size)
    return _trained(problem, [conditioned(torch.arange(len(x)))], scored, [latent], head)


def _variational_classes(problem: Problem, x: Tensor) -> Trained:
    """The first fold is held out for calibration, and the GP does not train on it."""
    size = 1 if problem.head.size == 2 else problem.head.size
    # Each output has its own covariance over the points, so many classes get fewer points.
    count = min(max(int(256 / size**0.25), 32), len(x))
    layer = VariationalGaussianProcess(x.shape[1], size, inducing=count, kernel=Matern()).to(x)
    rows, scored = problem.folds.trained(0), problem.folds.scored(0)
    fit(
        Model(layer, likelihoods.Categorical()),
        x[rows],
        problem.y[rows],
        weight=problem.weight[rows],
        steps=min(max(len(x) // 20, 300), 1500),
        batch_size=256,
        lr=0.03,
        time_limit=problem.time_left(),
        seed=int(torch.randint(2**31, ())),
    )
    # The layer's offset moves into its inducing values, as the closest function that they span.
    prior, points = Prior(x, x[:, 0], layer.kernel, "zero", 1.0), layer.inducing_points
    factor = sparse.whitener(prior.kernel, points)
    level = torch.linalg.solve_triangular(factor, torch.ones_like(points[:, :1]), upper=False).T
    means, covariances = layer.mean + layer.offset[:, None] * level, layer.factor @ layer.factor.mT
    posterior = sparse.from_whitened(prior, points, factor, means, covariances)
    return _trained(problem, [posterior], scored, [posterior.at(x[scored])], problem.head)


def _trained(
    problem: Problem,
    posteriors: Sequence[Posterior],
    rows: Tensor,
    latents: Sequence[Latent],
    head: Head,
) -> Trained:
    posteriors = [posterior.cpu() for posterior in posteriors]
    latents = [Latent(latent.mean.cpu(), latent.std.cpu()) for latent in latents]
    core = GaussianProcesses(problem.layout, [ModuleState.of(own) for own in posteriors], head)
    return Trained(core, rows, _predictive(posteriors, latents, head), holds_rows=True)


def _predictive(posteriors: list[Posterior], latents: list[Latent], head: Head) -> Predictive:
    if head.classifies:
        return head.likelihood.latent_predictive(latents[0])
    mean = torch.cat([latent.mean for latent in latents], -1).squeeze(-1)
    epistemic = torch.cat([latent.variance for latent in latents], -1).squeeze(-1)
    variance = epistemic + torch.stack([own.prior.noise_variance for own in posteriors]).detach()
    mixture = Mixture.of(families.Normal(mean, variance.sqrt()))
    return RegressionPredictive(mixture, epistemic_share=(epistemic / variance)[0])
