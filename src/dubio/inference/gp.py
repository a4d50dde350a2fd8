"""Gaussian processes as models."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from dubio import likelihoods
from dubio._base.arrays import TensorLike
from dubio._base.checks import as_matrix, as_tensor, check_choice, check_finite, match_targets
from dubio._base.randomness import private_randomness
from dubio.gp import classes, exact, sparse
from dubio.gp.posterior import Posterior, check_exact_size
from dubio.gp.prior import Prior
from dubio.gp.search import search, spread_of
from dubio.kernels import RBF, Kernel
from dubio.likelihoods.base import MIN_STD, raw_scale
from dubio.model import Model
from dubio.nn.roles import Wrapper
from dubio.predictive.classification import check_positions
from dubio.predictive.latent import Latent
from dubio.storage import storable

_NOISE_ROUNDS = 3  # Each refits both GPs, and gains less than the last.
_NOISE_POINTS = 32  # More inducing points follow finer changes of the noise, and more of its luck.
_CLASS_VARIANCE = 4.0  # The kernel's start. More allows sharper probabilities.
# More chains lessen the sampling error, and more sweeps the bias from their start. Both cost time.
_CHAINS = 512
_SWEEPS = 60
# MCMC starts from EP's approximation.
_APPROXIMATIONS = {"laplace": classes.laplace, "ep": classes.propagate, "mcmc": classes.propagate}


@storable("wrapper.gp")
class GaussianProcess(Wrapper):
    """The network of a GP model. With `log_noise`, its second output is the noise's raw scale."""

    log_evidence: Tensor
    needs_network = False
    min_std = MIN_STD
    saved_settings = ("min_std",)

    def __init__(
        self, posterior: Posterior, log_evidence: float, log_noise: Posterior | None = None
    ) -> None:
        super().__init__()
        self.posterior = posterior
        self.log_noise = log_noise
        self.register_buffer("log_evidence", torch.tensor(log_evidence, dtype=torch.float64))
        self.requires_grad_(False)

    @property
    def kernel(self) -> Kernel:
        return self.posterior.prior.kernel

    @property
    def options(self) -> dict[str, object]:
        return {"varying_noise": self.log_noise is not None}

    @classmethod
    def around(cls, network: object, varying_noise: bool = False) -> Self:
        """`network` is the kernel, or the kernel and the mean network, if they were given."""
        kernel, mean = network if isinstance(network, tuple) else (network, None)
        blank = torch.zeros(1, 1, dtype=torch.float64)

        def empty(kernel: Kernel | None) -> Posterior:
            prior = Prior(blank, blank[0], kernel, "zero")
            return Posterior(prior, blank.clone(), blank.clone(), blank.clone())

        built = cls(empty(kernel), 0.0, empty(RBF()) if varying_noise else None)
        if mean is not None:
            built.posterior.prior.trend = mean.double()
        return built

    def forward(self, x: Tensor) -> Latent:
        latent: Latent = self.posterior(x)
        if self.log_noise is None:
            return latent
        variance = self.posterior.prior.noise_variance * self.log_noise(x).mean.exp()
        raw = raw_scale(variance.sqrt(), self.min_std)
        draw = latent.sample_joint
        assert draw is not None
        return Latent(
            torch.cat([latent.mean, raw], -1),
            nn.functional.pad(latent.std, (0, 1)),
            sample_joint=lambda n: torch.cat([draw(n), raw.expand(n, -1, -1)], -1),
        )


def gaussian_process(
    x: TensorLike,
    y: TensorLike,
    kernel: Kernel | None = None,
    *,
    mean: str | nn.Module = "constant",
    noise: str | float = "learned",
    inducing: int | None = None,
    optimize: bool = True,
    seed: int | None = 0,
) -> Model:
    """GP regression of one target. `model.network` has the fitted `kernel` and `log_evidence`.

    Args:
        kernel: The default is a Matern 5/2 with one length scale for each input. It is copied.
        mean: "zero", "constant", "linear" or a network.
        noise: "learned", "predicted" to depend on the input, or a standard deviation.
        inducing: The number of inducing points of a sparse GP. The default is exact.
        optimize: Whether to maximise the marginal likelihood, or keep the values given.
    """
    x, y = _rows(x, y)
    if isinstance(noise, str):
        check_choice("noise, unless it is a number,", noise, ("learned", "predicted"))
    elif not noise > 0:
        raise ValueError(f"a fixed noise must be a positive standard deviation; got {noise!r}")
    # Equal targets show no scale, and the evidence would shrink it to certainty everywhere.
    optimize = optimize and bool((y != y[0]).any())
    if inducing is None:
        check_exact_size(len(x))
    with private_randomness(seed, x.device), torch.no_grad():
        prior = Prior(x, y, kernel, mean, None if isinstance(noise, str) else noise)
        ones = torch.ones_like(y)
        posterior, value = regress(prior, x, y, ones, inducing, optimize)
        log_noise = None
        for _ in range(_NOISE_ROUNDS if noise == "predicted" else 0):
            # A second GP smooths the expected squared errors (Kersting et al. 2007).
            latent = posterior.at(x)
            logs = ((y - latent.mean.flatten()).square() + latent.variance.flatten()).log()
            logs = logs - prior.noise_variance.log()
            smooth = Prior(x, logs, RBF(), "constant")
            n_points = min(inducing or _NOISE_POINTS, _NOISE_POINTS)
            log_noise = regress(smooth, x, logs, ones, n_points)[0]
            noise_factors = log_noise(x).mean.flatten().exp()
            posterior, value = regress(prior, x, y, noise_factors, inducing, optimize)
        std = float(prior.noise_variance.sqrt())
    likelihood = likelihoods.Normal(std if log_noise is None else "predicted")
    return Model(GaussianProcess(posterior, value, log_noise), likelihood)


def regress(
    prior: Prior,
    x: Tensor,
    y: Tensor,
    noise_factors: Tensor,
    inducing: int | None,
    optimize: bool = True,
    prior_precision: float = 0.0,
    deadline: float = math.inf,
) -> tuple[Posterior, float]:
    """The posterior and the log evidence, or its bound. `noise_factors` scale each row's noise."""

    def evidence(rows: Tensor) -> float:
        return exact.evidence(prior, x[rows], y[rows], noise_factors[rows])

    if not optimize:
        prior.kernel.adapt(spread_of(x), float(prior.scale))
    elif inducing is None:
        search(prior, evidence, x, float(prior.scale), prior_precision, deadline)
    else:
        sparse.fit_prior(prior, x, y, noise_factors, inducing, prior_precision, deadline)
    if inducing is None:
        return exact.condition(prior, x, y, noise_factors)
    points = sparse.inducing_points(x, inducing, getattr(prior.kernel, "lengthscale", None))
    return sparse.condition(prior, points, x, y, noise_factors)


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

    Args:
        inference: "laplace", "ep" or "mcmc". MCMC takes its hyperparameters from EP.
        link: "probit" or "logit".
    """
    check_choice("inference", inference, _APPROXIMATIONS)
    likelihood = likelihoods.OneAgainstRest(link)
    x, y = _rows(x, y)
    check_positions(y, len(y) + 1)
    signs = signs_of(y.long(), max(int(y.max()) + 1, 2))
    check_exact_size(len(x), len(signs))
    with private_randomness(seed, x.device), torch.no_grad():
        prior = class_prior(x, signs, kernel, link, inference, optimize)
        return Model(GaussianProcess(*classify(prior, x, signs, link, inference)), likelihood)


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


def _rows(x: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor]:
    x = as_matrix(x).detach().double().clone()
    y = as_tensor(y, like=x).detach()
    if y.shape[1:].numel() > 1:
        raise ValueError(
            f"a GP takes one target, and y has shape {list(y.shape)}; fit one for each"
        )
    y = match_targets(y, [len(x)])
    if len(x) < 2:
        raise ValueError(f"a GP needs at least 2 rows; got {len(x)}")
    check_finite("x", x)
    check_finite("y", y)
    return x, y
