"""Gaussian processes for tables: exact on few rows, sparse on many."""

from dataclasses import dataclass
from functools import cached_property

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
from dubio.nn.state import adopt
from dubio.predictive import Predictive, RegressionPredictive, families
from dubio.predictive.latent import Latent
from dubio.predictive.mixture import Mixture
from dubio.storage import storable
from dubio.tabular.features.encoder import Layout
from dubio.tabular.problem import Problem, Trained
from dubio.training import fit

MAX_EXACT_ROWS = 4000
_INDUCING = 768
_SEARCH_SHARE = 0.5
_EXACT_CLASS_WORK = 2 * 1500**3
_CLASS_SEARCH_WORK = 500**3


@storable
@dataclass(frozen=True, eq=False)
class Processes:
    """One posterior for each target, or one for all classes, read through `link`."""

    layout: Layout
    states: list[dict[str, Tensor]]
    link: str | None

    @cached_property
    def posteriors(self) -> list[Posterior]:
        built = [gp.GaussianProcess.around(None).posterior for _ in self.states]
        for posterior, state in zip(built, self.states, strict=True):
            adopt(posterior, state)
        return built

    def predict(self, x: Tensor) -> Predictive:
        with torch.no_grad():
            latents = [self._belief(posterior, x) for posterior in self.posteriors]
            return _predictive(self.posteriors, latents, self.link)

    def _belief(self, posterior: Posterior, x: Tensor) -> Latent:
        """Where a value is unknown, the beliefs under each of its stand-ins are pooled."""
        unknown = x.isnan().any(1)
        latent = posterior.at(self.layout.places(x).nan_to_num())
        if unknown.any():
            filled = torch.where(x[unknown].isnan(), self.layout.stand_ins[:, None], x[unknown])
            each = posterior.at(self.layout.places(filled.flatten(0, 1)))
            means, variances = (
                t[0].unflatten(0, filled.shape[:2]) for t in (each.mean, each.variance)
            )
            latent.mean[0, unknown] = means.mean(0)
            latent.std[0, unknown] = (variances.mean(0) + means.var(0, correction=0)).sqrt()
        return latent


def train(problem: Problem) -> Trained:
    x = problem.layout.places(problem.x).nan_to_num().to(problem.device, torch.float64)
    if problem.head.classifies:
        if not (problem.weight == problem.weight[0]).all():
            return _variational_classes(problem, x)
        signs = gp.signs_of(problem.y, problem.head.size).to(x)
        small = len(signs) * len(x) ** 3 <= _EXACT_CLASS_WORK
        return _exact_classes(problem, x, signs) if small else _variational_classes(problem, x)
    if problem.head.kind == "student_t":
        raise ValueError("method='gp' has Normal noise; leave out likelihood='student_t'")
    targets = problem.y.reshape(len(x), -1).T.to(x)
    each = (
        _regression(problem.hurried(1 / (len(targets) - done)), x, y)
        for done, y in enumerate(targets)
    )
    fitted, latents, scored = zip(*each, strict=True)
    return _trained(problem, list(fitted), scored[0], list(latents), None)


def _regression(problem: Problem, x: Tensor, y: Tensor) -> tuple[Posterior, Latent, Tensor]:
    folds, shape = problem.folds, 1 / problem.weight.to(x)
    prior = Prior(x, y, None, "constant")
    prior.scale.fill_(1)  # The target is standardised, unless it is constant.
    prior.log_noise.data.fill_(-2)
    is_exact = len(x) <= MAX_EXACT_ROWS
    inducing, deadline = None if is_exact else _INDUCING, problem.hurried(_SEARCH_SHARE).deadline
    posterior = gp.regress(prior, x, y, shape, inducing, pull=0.1, deadline=deadline)[0]
    if is_exact and not folds.ordered:
        mean, variance = exact.held_out(posterior, y, folds.slices.to(x.device))
        return (
            posterior,
            Latent(mean[None, :, None], variance.sqrt()[None, :, None]),
            torch.arange(len(x)),
        )
    latents = []
    # Many rows need only one fold to calibrate on, and each fold costs another pass.
    chosen = range(folds.count if is_exact or folds.ordered else 1)
    for fold in chosen:
        rows = folds.trained(fold)
        data = x[rows], y[rows], shape[rows]
        own = (
            exact.condition(prior, *data)
            if is_exact
            else sparse.condition(prior, posterior.points, *data)
        )
        latents.append(own[0].at(x[folds.scored(fold)]))
    return posterior, Latent.cat(latents), torch.cat([folds.scored(fold) for fold in chosen])


def _exact_classes(problem: Problem, x: Tensor, signs: Tensor) -> Trained:
    folds, latents = problem.folds, []
    some = torch.randperm(len(x))[: int((_CLASS_SEARCH_WORK / len(signs)) ** (1 / 3))]
    data, deadline = (x[some], signs[:, some]), problem.hurried(_SEARCH_SHARE).deadline
    prior = gp.class_prior(*data, None, "probit", "laplace", pull=0.1, deadline=deadline)
    for fold in range(folds.count):
        rows = folds.trained(fold)
        own = gp.classify(prior, x[rows], signs[:, rows], "probit", "ep")[0]
        latents.append(own.at(x[folds.scored(fold)]))
    scored = torch.cat([folds.scored(fold) for fold in range(folds.count)])
    posterior = gp.classify(prior, x, signs, "probit", "ep")[0]
    return _trained(problem, [posterior], scored, [Latent.cat(latents)], "probit")


def _variational_classes(problem: Problem, x: Tensor) -> Trained:
    """The first fold is held out for calibration, and the GP does not train on it."""
    size = 1 if problem.head.size == 2 else problem.head.size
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
    return _trained(problem, [posterior], scored, [posterior.at(x[scored])], "softmax")


def _trained(
    problem: Problem,
    posteriors: list[Posterior],
    rows: Tensor,
    latents: list[Latent],
    link: str | None,
) -> Trained:
    posteriors = [posterior.cpu() for posterior in posteriors]
    latents = [Latent(latent.mean.cpu(), latent.std.cpu()) for latent in latents]
    core = Processes(problem.layout, [dict(p.state_dict()) for p in posteriors], link)
    return Trained(core, rows, _predictive(posteriors, latents, link))


def _predictive(posteriors: list[Posterior], latents: list[Latent], link: str | None) -> Predictive:
    if link is not None:
        likelihood = (
            likelihoods.Categorical() if link == "softmax" else likelihoods.OneAgainstRest(link)
        )
        return likelihood.latent_predictive(latents[0])
    mean = torch.cat([latent.mean for latent in latents], -1).squeeze(-1)
    doubt = torch.cat([latent.variance for latent in latents], -1).squeeze(-1)
    variance = doubt + torch.stack([p.prior.noise_variance for p in posteriors]).detach()
    mixture = Mixture.of(families.Normal(mean, variance.sqrt()))
    return RegressionPredictive(mixture, latent_share=(doubt / variance)[0])
