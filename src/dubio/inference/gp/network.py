"""The network of a GP model, and what a fitted regression offers beyond `Model.predict`."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from dubio import likelihoods
from dubio._base.arrays import TensorLike
from dubio._base.checks import check_finite
from dubio.gp import exact
from dubio.gp.posterior import Posterior, check_exact_size
from dubio.gp.prior import Prior
from dubio.inference.gp.rows import checked_rows, noise_variances
from dubio.kernels import RBF, Kernel
from dubio.likelihoods.base import MIN_STD, raw_scale
from dubio.model import Model
from dubio.nn.roles import Wrapper
from dubio.predictive.latent import Latent
from dubio.storage import storable


@storable("wrapper.gp")
class GaussianProcess(Wrapper):
    """The network of a GP model. With `log_noise`, its second output is the noise's raw scale."""

    log_evidence: Tensor
    needs_network = False
    min_std = MIN_STD
    saved_settings = ("min_std",)

    def __init__(
        self,
        posterior: Posterior,
        log_evidence: float,
        log_noise: Posterior | None = None,
        *,
        classifies: bool = False,
    ) -> None:
        super().__init__()
        self.posterior = posterior
        self.log_noise = log_noise
        self.classifies = classifies
        self.register_buffer("log_evidence", torch.tensor(log_evidence, dtype=torch.float64))
        self.kernel.freeze()
        self.requires_grad_(False)

    @property
    def kernel(self) -> Kernel:
        return self.posterior.prior.kernel

    @property
    def noise_std(self) -> float:
        """A regression's noise at a new row. If the noise is predicted, this is only its unit."""
        return float(self.posterior.prior.noise_variance.sqrt())

    @property
    def options(self) -> dict[str, object]:
        return {"varying_noise": self.log_noise is not None, "classifies": self.classifies}

    @classmethod
    def around(cls, network: object, varying_noise: bool = False, classifies: bool = False) -> Self:
        """`network` is the kernel, or the kernel and the mean network, if they were given."""
        kernel, mean = network if isinstance(network, tuple) else (network, None)
        blank = torch.zeros(1, 1, dtype=torch.float64)

        def empty(kernel: Kernel | None) -> Posterior:
            prior = Prior(blank, blank[0], kernel, "zero")
            return Posterior(prior, blank.clone(), blank.clone(), blank.clone())

        built = cls(
            empty(kernel), 0.0, empty(RBF()) if varying_noise else None, classifies=classifies
        )
        if mean is not None:
            built.posterior.prior.trend = mean.double().eval().requires_grad_(False)
        return built

    def forward(self, x: Tensor) -> Latent:
        latent: Latent = self.posterior(x)
        if self.log_noise is None:
            return latent
        raw = raw_scale(self._noise_variance(x).sqrt(), self.min_std)[None, :, None]
        draw = latent.sample_joint
        assert draw is not None
        return Latent(
            torch.cat([latent.mean, raw], -1),
            nn.functional.pad(latent.std, (0, 1)),
            sample_joint=lambda n: torch.cat([draw(n), raw.expand(n, -1, -1)], -1),
        )

    def mean_and_std(self, x: TensorLike, *, with_noise: bool = False) -> tuple[Tensor, Tensor]:
        """A regression's mean and epistemic standard deviation, each `[N]`, with gradients in `x`.

        Args:
            with_noise: Whether to add the noise, which gives the spread of a new outcome.
        """
        rows = self._regression_rows(x, "mean_and_std")
        latent = self.posterior.at(rows)
        std = latent.std.flatten()
        if with_noise:
            std = (std.square() + self._noise_variance(rows)).sqrt()
        return latent.mean.flatten(), std

    def covariance(self, x: TensorLike, *, with_noise: bool = False) -> Tensor:
        """The joint covariance `[N, N]` of a regression's function values, with gradients in `x`.

        Args:
            with_noise: Whether to add the noise, which gives the covariance of new outcomes.
        """
        rows = self._regression_rows(x, "covariance")
        covariance = self.posterior.covariance(rows)[0]
        return covariance + self._noise_variance(rows).diag() if with_noise else covariance

    @torch.no_grad()
    def with_rows(self, x: TensorLike, y: TensorLike, *, noise: TensorLike | None = None) -> Model:
        """A new model that has also seen these rows, with the same kernel, mean and noise.

        It needs an exact regression. A few rows take time quadratic in the number seen so far.

        Args:
            noise: The standard deviation of these rows' noise, or one for each. The default is
                what the model predicts for them.
        """
        x, y = checked_rows(self._regression_rows(x, "with_rows"), y)
        if self.posterior.root.numel():
            raise ValueError(
                "rows cannot be added to a sparse GP, whose inducing points would not follow them; "
                "call gaussian_process on all rows, with model.network.kernel, "
                "noise=model.network.noise_std, inducing= and optimize=False"
            )
        check_exact_size(len(self.posterior.points) + len(x))
        if noise is None:
            variances = self._noise_variance(x)
        else:
            variances = self.posterior.prior.floored(noise_variances(noise, y))
        if not len(x):
            return copy.deepcopy(self).as_model()
        posterior, gain = exact.extend(self.posterior, x, y, variances)
        log_evidence = float(self.log_evidence) + gain
        extended = GaussianProcess(posterior, log_evidence, copy.deepcopy(self.log_noise))
        extended.min_std = self.min_std
        return extended.to(x.device).as_model()

    def as_model(self) -> Model:
        """This regression, read through its Normal noise."""
        likelihood = likelihoods.Normal(self.noise_std if self.log_noise is None else "predicted")
        likelihood.min_std = self.min_std
        return Model(self, likelihood)

    def _noise_variance(self, x: Tensor) -> Tensor:
        """`[N]`, for new outcomes at these rows."""
        variance = self.posterior.prior.noise_variance
        if self.log_noise is None:
            return variance.expand(len(x))
        return variance * self.log_noise(x).mean.flatten().exp()

    def _regression_rows(self, x: TensorLike, method: str) -> Tensor:
        if self.classifies:
            raise ValueError(
                f"{method} is for GP regression, and this is a classifier. model.network(x) gives "
                "its latent mean and std. To add rows, call gaussian_process_classifier on all "
                "rows, with model.network.kernel and optimize=False"
            )
        rows = self.posterior.as_rows(x)
        check_finite("x", rows)
        return rows
