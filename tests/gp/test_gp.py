import numpy as np
import pytest
import torch
from sklearn import gaussian_process as reference
from sklearn.gaussian_process import kernels as theirs
from torch import nn

import dubio
from dubio import kernels
from dubio.gp import classes, exact
from dubio.gp.prior import Prior
from dubio.likelihoods import Bernoulli, Categorical, Normal
from dubio.nn import VariationalGaussianProcess

KERNELS = [
    (kernels.RBF([0.7, 2.0], 1.5), 1.5 * theirs.RBF([0.7, 2.0])),
    *[(kernels.Matern(1.2, 2.0, nu=nu), 2.0 * theirs.Matern(1.2, nu=nu)) for nu in (0.5, 1.5, 2.5)],
    (kernels.RationalQuadratic(0.8, 1.0, alpha=3), theirs.RationalQuadratic(0.8, 3)),
    (
        kernels.Linear(variance=0.5) * kernels.RBF(3.0, 1.0) + kernels.RBF(0.5, 0.1),
        0.5 * theirs.DotProduct(1e-9) * theirs.RBF(3.0) + 0.1 * theirs.RBF(0.5),
    ),
    (kernels.Periodic(2.0, 0.9, 1.0), theirs.ExpSineSquared(0.9, 2.0)),
]


def wavy(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-20, 60, (150, 1))
    mean = 0.125 * x[:, 0] * (1 + np.sin(x[:, 0])) + 5
    std = 3 * (0.25 + ((x[:, 0] + 20) / 80) ** 2)
    return (
        torch.tensor(v, dtype=torch.float32) for v in (x, mean + std * rng.normal(size=150), mean)
    )


@pytest.mark.parametrize(("kernel", "twin"), KERNELS)
@pytest.mark.parametrize("inducing", [None, 40])
def test_regression_matches_scikit_learn(kernel, twin, inducing):
    size = 1 if isinstance(kernel, kernels.Periodic) else 2
    x = torch.randn(40, size).double()
    y = torch.randn(40).double()
    new = torch.randn(9, size).double()
    model = dubio.gaussian_process(
        x, y, kernel, mean="zero", noise=0.3, inducing=inducing, optimize=False
    )
    peer = reference.GaussianProcessRegressor(twin, alpha=0.09, optimizer=None).fit(
        x.numpy(), y.numpy()
    )
    mean, std = peer.predict(new.numpy(), return_std=True)
    predictive, close = model.predict(new).as_arrays(), {"abs": 1e-6 if inducing is None else 5e-3}
    assert predictive.mean == pytest.approx(mean, **close)
    assert predictive.epistemic == pytest.approx(std**2, **close)
    assert predictive.aleatoric == pytest.approx(0.09)
    assert model.network.log_evidence.item() == pytest.approx(
        peer.log_marginal_likelihood(), **close
    )


@pytest.mark.parametrize("inference", ["exact", "laplace", "propagate"])
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_closed_form_gradients_match_finite_differences(inference, link):
    x, signs = torch.randn(30, 2).double(), torch.randn(2, 30).sign().double()
    prior = Prior(x, signs[0], kernels.Matern(1.0, 3.0), "linear")

    def evidence():
        if inference == "exact":
            return exact.evidence(prior, x, signs[0], torch.ones(30).double())
        sites = getattr(classes, inference)(prior.covariance(x), signs, link)
        prior.backward(x, sites.gradient)
        return sites.log_evidence

    before = evidence()
    moved = [p for p in prior.parameters() if p.grad is not None]
    slope = sum(p.grad.sum().item() for p in moved)
    for parameter in moved:
        parameter.data += 1e-5
    assert (evidence() - before) / 1e-5 == pytest.approx(slope, rel=5e-3)


def test_leaving_one_out_needs_no_refit():
    x = torch.randn(12, 1).double()
    y = torch.randn(12).double()
    options = {"mean": "zero", "noise": 0.5, "optimize": False}
    posterior = dubio.gaussian_process(x, y, kernels.RBF(1.0, 1.0), **options).network.posterior
    mean, variance = exact.held_out(posterior, y, torch.arange(12))
    refit = dubio.gaussian_process(x[1:], y[1:], kernels.RBF(1.0, 1.0), **options).predict(x[:1])
    assert (mean[0], variance[0]) == pytest.approx((refit.mean.item(), refit.epistemic.item()))


def test_laplace_classification_matches_scikit_learn():
    x = torch.randn(50, 2).double()
    y = (x[:, 0] + torch.randn(50) > 0).long()
    options = {"inference": "laplace", "link": "logit", "optimize": False}
    model = dubio.gaussian_process_classifier(x, y, kernels.RBF(1.5, 4.0), **options)
    peer = reference.GaussianProcessClassifier(4.0 * theirs.RBF(1.5), optimizer=None).fit(
        x.numpy(), y.numpy()
    )
    mean, variance = peer.latent_mean_and_variance(x.numpy())
    assert model.network.log_evidence.item() == pytest.approx(
        peer.log_marginal_likelihood(), abs=1e-6
    )
    assert model.network(x).mean.flatten().numpy() == pytest.approx(mean, abs=1e-6)
    assert model.network(x).variance.flatten().numpy() == pytest.approx(variance, abs=1e-6)
    assert model.predict(x).probs.numpy() == pytest.approx(peer.predict_proba(x.numpy()), abs=2e-3)


@pytest.mark.parametrize(("inference", "tolerance"), [("ep", 0.005), ("mcmc", 0.025)])
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_classification_matches_numerical_integration(inference, tolerance, link):
    x = torch.tensor([[-1.0], [0.0], [1.5]]).double()
    y = torch.tensor([0, 1, 1])
    kernel = kernels.RBF(1.0, 4.0)
    axis = torch.linspace(-5, 5, 61).double()
    grid = torch.cartesian_prod(axis, axis, axis)
    f = grid @ torch.linalg.cholesky(kernel(x, x).detach()).T
    prior = (grid.square().sum(1) / -2).softmax(0)
    mass = prior * classes.log_link((2 * y - 1) * f, link).sum(1).exp()
    expected = mass @ classes.log_link(f, link).exp() / mass.sum()
    model = dubio.gaussian_process_classifier(
        x, y, kernel, inference=inference, link=link, optimize=False
    )
    assert model.predict(x).probs[:, 1].numpy() == pytest.approx(expected.numpy(), abs=tolerance)
    assert model.network.log_evidence.item() == pytest.approx(mass.sum().log().item(), abs=0.01)


def test_short_scale_structure_is_found_without_hints():
    x, y, mean = wavy()
    layer = dubio.Model(VariationalGaussianProcess(1, inducing=40), Normal("learned"))
    dubio.fit(layer, x, y, steps=200)
    for model in (dubio.gaussian_process(x, y), layer):
        assert (model.predict(x).mean - mean).square().mean().sqrt() < 1.4


def test_noise_can_depend_on_the_input(tmp_path):
    x, y, _ = wavy()
    dubio.gaussian_process(x, y, noise="predicted").save(tmp_path / "gp")
    noise = dubio.load(tmp_path / "gp").predict(torch.tensor([[-10.0], [50.0]])).aleatoric_std
    assert noise.tolist() == pytest.approx([0.8, 3.05], rel=0.45)


def test_joint_draws_have_the_posterior_covariance():
    x, y, new = torch.randn(8, 1).double(), torch.randn(8).double(), torch.randn(4, 1).double()
    kernel = kernels.RBF(1.0, 1.0)
    model = dubio.gaussian_process(x, y, kernel, mean="zero", noise=0.3, optimize=False)
    peer = reference.GaussianProcessRegressor(theirs.RBF(1.0), alpha=0.09, optimizer=None)
    for draws in (kernel.sample(new, 20_000, seed=0), model.sample_functions(new, 20_000, seed=0)):
        expected = peer.predict(new.numpy(), return_cov=True)[1]
        assert draws.T.cov().numpy() == pytest.approx(expected, abs=0.04 * expected.max())
        peer.fit(x.numpy(), y.numpy())


@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize("inducing", [None, 20])
def test_repeated_rows_with_a_large_offset(noise, inducing):
    x = torch.linspace(0, 6, 15).repeat(20)[:, None]
    y = x[:, 0].sin() + noise * torch.randn(300)
    predictive = dubio.gaussian_process(x + 1e4, y + 100, inducing=inducing).predict(x + 1e4)
    assert predictive.aleatoric_std[0].item() == pytest.approx(noise, abs=0.04)
    assert (predictive.mean - 100 - x[:, 0].sin()).abs().max() < 0.01 + noise / 2
    assert (predictive.epistemic >= 0).all()


def test_a_network_can_be_the_mean():
    x = torch.randn(60, 1)
    model = dubio.gaussian_process(x, 3 * x[:, 0] + 0.1 * torch.randn(60), mean=nn.Linear(1, 1))
    assert model.predict(torch.tensor([[20.0]])).mean.item() == pytest.approx(60, rel=0.05)


def test_too_many_rows_are_refused_with_the_memory_named():
    with pytest.raises(ValueError, match="100 GB"):
        dubio.gaussian_process(torch.zeros(50_000, 1), torch.zeros(50_000))


@pytest.mark.parametrize(
    ("n_classes", "likelihood"), [(2, Bernoulli("probit")), (3, Categorical())]
)
def test_a_deep_kernel_classifies(n_classes, likelihood, tmp_path):
    def network():
        layer = VariationalGaussianProcess(2, 1 if n_classes == 2 else 3, inducing=16)
        return nn.Sequential(nn.Linear(5, 2), layer)

    y = torch.arange(300) % n_classes
    x = torch.randn(300, 5) + 4 * torch.eye(5)[y]
    model = dubio.Model(network(), likelihood)
    dubio.fit(model, x, y, steps=200)
    model.save(tmp_path / "model")
    assert dubio.metrics.nll(y, model.predict(x)) < 0.15
    assert (
        dubio.load(tmp_path / "model", network=network)
        .predict(x)
        .probs.equal(model.predict(x).probs)
    )


def test_several_classes_by_ep():
    y = torch.arange(90) % 3
    x = torch.randn(90, 2) * 0.4 + torch.tensor([[0, 0], [3, 0], [0, 3]])[y]
    model = dubio.gaussian_process_classifier(x, y)
    assert model.predict(x).probs.argmax(1).equal(y)
    assert model.predict(torch.full((1, 2), 99.0)).epistemic > 5 * model.predict(x).epistemic.mean()
