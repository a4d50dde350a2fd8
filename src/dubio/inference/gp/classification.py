"""GP classification as a model."""

import math

import torch
from torch import Tensor, nn

from dubio import likelihoods
from dubio._base.arrays import TensorLike
from dubio._base.checks import check_choice
from dubio._base.randomness import private_randomness
from dubio.gp import classes
from dubio.gp.posterior import Posterior, check_exact_size
from dubio.gp.prior import Prior
from dubio.gp.search import search, spread_of
from dubio.inference.gp.network import GaussianProcess
from dubio.inference.gp.rows import training_rows
from dubio.kernels import Kernel
from dubio.model import Model
from dubio.predictive.classification import check_positions

_CLASS_VARIANCE = 4.0  # The kernel's start. More allows sharper probabilities.
# More chains lessen the sampling error, and more sweeps the bias from their start. Both cost time.
_CHAINS = 512
_SWEEPS = 60
# MCMC starts from EP's approximation.
_APPROXIMATIONS = {"laplace": classes.laplace, "ep": classes.propagate, "mcmc": classes.propagate}


def gaussian_process_classifier(
    x: TensorLike,
    y: TensorLike,
    kernel: Kernel | None = None,
    *,
    inference: str = "ep",
    link: str = "probit",
    optimize: bool = True,
    seed: int | None = 0,
) -> Model:
    """Exact GP classification of positions 0..K-1. Past two classes, each is set against the rest.

    `x` is `[N, inputs]`, or `[N]` for one input, and `y` is `[N]`.

    Args:
        inference: "laplace", "ep" or "mcmc". MCMC takes its hyperparameters from EP.
        link: "probit" or "logit".
    """
    check_choice("inference", inference, _APPROXIMATIONS)
    likelihood = likelihoods.OneAgainstRest(link)
    x, y = training_rows(x, y)
    check_positions(y, len(y) + 1)
    signs = signs_of(y.long(), max(int(y.max()) + 1, 2))
    check_exact_size(len(x), len(signs))
    with private_randomness(seed, x.device), torch.no_grad():
        prior = class_prior(x, signs, kernel, link, inference, optimize)
        fitted = classify(prior, x, signs, link, inference)
        return Model(GaussianProcess(*fitted, classifies=True), likelihood)


def signs_of(positions: Tensor, n_classes: int) -> Tensor:
    signs = 2.0 * nn.functional.one_hot(positions, n_classes).T.double() - 1
    return signs[1:] if n_classes == 2 else signs


def class_prior(
    x: Tensor,
    signs: Tensor,
    kernel: Kernel | None,
    link: str,
    inference: str,
    optimize: bool = True,
    prior_precision: float = 0.0,
    deadline: float = math.inf,
) -> Prior:
    prior = Prior(x, signs[0], kernel, "zero", noise=1.0)
    last = None

    def evidence(rows: Tensor) -> float:
        nonlocal last
        last = _APPROXIMATIONS[inference](prior.covariance(x[rows]), signs[:, rows], link, last)
        prior.backward(x[rows], last.gradient)
        return last.log_evidence

    if optimize:
        search(prior, evidence, x, _CLASS_VARIANCE, prior_precision, deadline, fine=False)
    else:
        prior.kernel.adapt(spread_of(x), _CLASS_VARIANCE)
    return prior


def classify(
    prior: Prior, x: Tensor, signs: Tensor, link: str, inference: str
) -> tuple[Posterior, float]:
    covariance = prior.covariance(x)
    sites = _APPROXIMATIONS[inference](covariance, signs, link)
    weights, precisions = sites.weights[None], sites.precisions
    if inference == "mcmc":
        draws = classes.slice_sample(covariance, signs, link, sites, _CHAINS, _SWEEPS)
        weights, precisions = classes.sampled_weights(covariance, draws)
    return Posterior(prior, x, weights, precisions), sites.log_evidence
