"""One reference checks them all: Bayesian linear regression."""

import pytest
import torch
from torch import distributions, nn

import dubio
from dubio import kernels
from dubio.inference.samplers import diagnose
from dubio.likelihoods import Categorical, Normal
from dubio.nn import (
    Conv2dVariational,
    DenseVariational,
    DistributionLambda,
    VariableLayer,
    variational,
)

NOISE, PRIOR = 0.5, 2.0


class Line:
    def __init__(self):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(64, 2, generator=generator) @ torch.tensor([[1, 0.6], [0, 0.8]]) + 1
        self.y = (
            self.x @ torch.tensor([1.0, -2.0]) + 0.5 + NOISE * torch.randn(64, generator=generator)
        )
        self.new = 3 * torch.randn(6, 2, generator=generator)
        design, self.new_design = (
            nn.functional.pad(x, (0, 1), value=1) for x in (self.x, self.new)
        )
        self.precision = design.T @ design / NOISE**2 + torch.eye(3) / PRIOR**2
        self.weights = self.precision.inverse() @ design.T @ self.y / NOISE**2
        covariance = PRIOR**2 * design @ design.T + NOISE**2 * torch.eye(64)
        self.log_evidence = distributions.MultivariateNormal(torch.zeros(64), covariance).log_prob(
            self.y
        )

    def check(self, model, tolerance, covariance=None):
        covariance = self.precision.inverse() if covariance is None else covariance
        std = (self.new_design @ covariance @ self.new_design.T).diagonal().sqrt()
        predictive = model.predict(self.new)
        assert (
            (predictive.mean - self.new_design @ self.weights).abs() < 2 * tolerance * std
        ).all()
        assert predictive.epistemic_std.tolist() == pytest.approx(std.tolist(), rel=tolerance)
        assert predictive.aleatoric_std.tolist() == pytest.approx([NOISE] * 6)

    def at_the_mode(self):
        network = nn.Linear(2, 1)
        network.weight.data, network.bias.data = self.weights[None, :2], self.weights[2:]
        return network


LINE = Line()


def mean_field(n):
    return nn.Sequential(
        VariableLayer(2 * n),
        DistributionLambda(
            lambda t: distributions.Normal(t[:n], nn.functional.softplus(t[n:] - 2))
        ),
    )


def fixed_prior(n):
    return nn.Sequential(
        VariableLayer(n, trainable=False),
        DistributionLambda(lambda t: distributions.Normal(t, PRIOR)),
    )


@pytest.mark.parametrize(
    ("posterior", "prior", "batch_size"),
    [
        ("full", PRIOR, 64),
        ("full", fixed_prior, 16),
        ("low_rank", PRIOR, 64),
        ("mean_field", PRIOR, 16),
        (mean_field, PRIOR, 64),
    ],
)
def test_variational_layers_reach_their_optimum(posterior, prior, batch_size):
    layer = DenseVariational(2, 1, prior=prior, posterior=posterior)
    model = dubio.Model(layer, Normal(NOISE), draws=4000)
    dubio.fit(model, LINE.x, LINE.y, steps=2000, batch_size=batch_size)
    correlated = posterior in ("full", "low_rank")
    LINE.check(model, 0.1, None if correlated else (1 / LINE.precision.diagonal()).diag())
    if isinstance(posterior, str):
        elbo = model.likelihood.log_prob(model.outputs(LINE.x), LINE.y).sum(1).mean() - layer.kl()
        assert LINE.log_evidence - (0.1 if correlated else 2) < elbo <= LINE.log_evidence + 1e-3


@pytest.mark.parametrize(("sampler", "tolerance"), [("hmc", 0.1), ("sghmc", 0.15)])
def test_mcmc_matches(sampler, tolerance):
    start = dubio.Model(nn.Linear(2, 1), Normal(NOISE))
    model = dubio.sample_posterior(
        start, LINE.x, LINE.y, prior_std=PRIOR, sampler=sampler, chains=16, draws=200
    )
    LINE.check(model, tolerance)


@pytest.mark.parametrize("weights", ["last_layer", "all"])
@pytest.mark.parametrize("structure", ["full", "kron"])
def test_laplace_matches(weights, structure):
    loader = list(zip(LINE.x.split(10), LINE.y.split(10), strict=True))
    options = {"weights": weights, "structure": structure, "prior_precision": PRIOR**-2}
    model = dubio.laplace(LINE.at_the_mode(), Normal(NOISE), loader, **options)
    LINE.check(model, 1e-4)
    expected = LINE.new_design @ LINE.precision.inverse() @ LINE.new_design.T
    drawn = model.sample_functions(LINE.new, 5000, seed=0).T.cov()
    assert (drawn - expected).abs().max() < 0.07 * expected.max()


def test_a_linear_kernel_matches():
    constant = kernels.RBF(1e9, PRIOR**2)
    kernel = kernels.Linear(variance=PRIOR**2) + constant
    model = dubio.gaussian_process(LINE.x, LINE.y, kernel, mean="zero", noise=NOISE, optimize=False)
    LINE.check(model, 1e-4)
    assert model.network.log_evidence.item() == pytest.approx(LINE.log_evidence.item(), abs=0.01)


def test_mcmc_samples_the_noise_and_loads_whole(tmp_path):
    model = dubio.sample_posterior(dubio.Model(nn.Linear(2, 1), Normal("learned")), LINE.x, LINE.y)
    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", network=nn.Linear(2, 1))
    assert loaded.predict(LINE.new).std.equal(model.predict(LINE.new).std)
    assert loaded.predict(LINE.new).aleatoric_std[0].item() == pytest.approx(NOISE, rel=0.15)
    assert loaded.network.diagnostics.r_hat < 1.05


def test_poor_mixing_is_shown():
    model = dubio.Model(nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)), Normal(0.01))
    with pytest.warns(UserWarning, match="R-hat"):
        dubio.sample_posterior(model, LINE.x, LINE.y, draws=6, warmup=10, chains=2)


def test_diagnostics_of_an_autoregression():
    trace = torch.randn(2000, 64, 1)
    for step in range(1, 2000):
        trace[step] += 0.8 * trace[step - 1]
    r_hat, size = diagnose(trace)
    assert (r_hat.item(), size.item()) == pytest.approx((1, 128_000 * 0.2 / 1.8), rel=0.15)
    assert diagnose(trace + torch.arange(64.0)[:, None])[0] > 1.5


@pytest.mark.parametrize("batch_size", [16, 1600])
def test_epistemic_std_falls_with_rows_whatever_the_batch(batch_size):
    def fitted_std(n):
        x = torch.randn(n, 1)
        model = dubio.Model(DenseVariational(1, 1), Normal(0.1))
        dubio.fit(model, x, 2 * x + 1 + 0.1 * torch.randn(n, 1), batch_size=batch_size, steps=2000)
        return model.predict(torch.zeros(1, 1)).epistemic_std.item()

    # With small batches, one fit's standard deviation is off by about a seventh, either way.
    stds = [sum(fitted_std(n) for _ in range(3)) / 3 for n in (100, 1600)]
    assert stds == pytest.approx([0.01, 0.0025], rel=0.25)


def test_a_deep_stack_does_not_underfit():
    x = torch.rand(500, 1) * 6 - 3
    hidden = [part for _ in range(3) for part in (DenseVariational(50, 50), nn.ReLU())]
    network = nn.Sequential(DenseVariational(1, 50), nn.ReLU(), *hidden, DenseVariational(50, 1))
    model = dubio.Model(network, Normal("learned"))
    dubio.fit(model, x, (2 * x).sin() + 0.1 * torch.randn(500, 1))
    assert (model.predict(x).mean - (2 * x[:, 0]).sin()).std() < 0.1


def test_a_variational_copy_starts_as_the_network_and_ignores_its_batch():
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(100, 3)
    )
    x, model = torch.randn(40, 1, 5, 5), dubio.Model(variational(network), Categorical())
    assert isinstance(model.network[0], Conv2dVariational)
    torch.testing.assert_close(
        model.predict(x).probs, network.eval()(x).softmax(1), atol=5e-3, rtol=0
    )
    dubio.fit(model, x, torch.arange(40) % 3, steps=30)
    torch.testing.assert_close(model.predict(x[7:8]).members, model.predict(x).members[:, 7:8])
    assert (model.predict(x).epistemic > 0).all()
