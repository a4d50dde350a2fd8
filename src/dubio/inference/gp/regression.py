"""GP regression as a model."""

import math

import torch
from torch import Tensor, nn

from dubio._base.arrays import TensorLike
from dubio._base.checks import check_choice
from dubio._base.randomness import private_randomness
from dubio.gp import exact, sparse
from dubio.gp.posterior import Posterior, check_exact_size
from dubio.gp.prior import Prior
from dubio.gp.search import search, spread_of
from dubio.inference.gp.network import GaussianProcess
from dubio.inference.gp.rows import noise_variances, training_rows
from dubio.kernels import RBF, Kernel
from dubio.model import Model

_NOISE_ROUNDS = 3  # Each refits both GPs, and gains less than the last.
_NOISE_POINTS = 32  # More inducing points follow finer changes of the noise, and more of its luck.


def gaussian_process(
    x: TensorLike,
    y: TensorLike,
    kernel: Kernel | None = None,
    *,
    mean: str | nn.Module = "constant",
    noise: str | TensorLike = "learned",
    inducing: int | None = None,
    optimize: bool = True,
    seed: int | None = 0,
) -> Model:
    """GP regression of one target. `model.network` has the fitted `kernel` and `log_evidence`.

    `x` is `[N, inputs]`, or `[N]` for one input, and `y` is `[N]`.

    It also has `mean_and_std` and `covariance`, which keep gradients, and `with_rows`.

    Args:
        kernel: The default is a Matern 5/2 with one length scale for each input. It is copied.
            A fitted kernel keeps its values, or starts the search from them.
        mean: "zero", "constant", "linear" or a network.
        noise: "learned", "predicted" to depend on the input, a standard deviation, or one for
            each row. A new row's noise is then their root mean square.
        inducing: The number of inducing points of a sparse GP. The default is exact.
        optimize: Whether to maximise the marginal likelihood, or keep the values given.
    """
    x, y = training_rows(x, y)
    if isinstance(noise, str):
        check_choice("noise, unless it is a number,", noise, ("learned", "predicted"))
    variances = None if isinstance(noise, str) else noise_variances(noise, y)
    predicts_noise = isinstance(noise, str) and noise == "predicted"
    # Equal targets show no scale, and the evidence would shrink it to certainty everywhere.
    optimize = optimize and bool((y != y[0]).any())
    if inducing is None:
        check_exact_size(len(x))
    with private_randomness(seed, x.device), torch.no_grad():
        std = None if variances is None else float(variances.mean().sqrt())
        prior = Prior(x, y, kernel, mean, std)
        unfitted = prior.kernel.trainable_copy()
        noise_factors = ones = torch.ones_like(y)
        if variances is not None and (variances != variances[0]).any():
            noise_factors = prior.floored(variances) / prior.noise_variance
        posterior, value = regress(prior, x, y, noise_factors, inducing, optimize)
        log_noise = None
        for _ in range(_NOISE_ROUNDS if predicts_noise else 0):
            # A second GP smooths the expected squared errors (Kersting et al. 2007).
            latent = posterior.at(x)
            logs = ((y - latent.mean.flatten()).square() + latent.variance.flatten()).log()
            logs = logs - prior.noise_variance.log()
            smooth = Prior(x, logs, RBF(), "constant")
            n_points = min(inducing or _NOISE_POINTS, _NOISE_POINTS)
            log_noise = regress(smooth, x, logs, ones, n_points)[0]
            noise_factors = log_noise(x).mean.flatten().exp()
            # Every start is tried again, since the last search may have taken signal for noise.
            prior.kernel = unfitted.trainable_copy()
            posterior, value = regress(prior, x, y, noise_factors, inducing, optimize)
    return GaussianProcess(posterior, value, log_noise).as_model()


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
