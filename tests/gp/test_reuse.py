"""What a fitted GP offers: its kernel, more rows, gradients and the joint covariance."""

import numpy as np
import pytest
import torch
from sklearn import gaussian_process as reference
from sklearn.gaussian_process import kernels as theirs
from torch import nn

import dubio
from dubio.gp import posterior
from dubio.kernels import RBF, Linear, Matern, Periodic, RationalQuadratic
from dubio.likelihoods import Bernoulli
from dubio.nn import VariationalGaussianProcess

FIXED = {"mean": "zero", "optimize": False}
UNFITTED = [Matern, lambda: RBF() + Linear(), lambda: RationalQuadratic() * Periodic(3.0) + RBF()]


def rows(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 2))
    return torch.tensor(x), torch.tensor(np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=n))


def values(kernel):
    return torch.cat([parameter.detach().flatten() for parameter in kernel.parameters()])


def reloaded(model, folder, network=None):
    model.save(folder / "gp")
    return dubio.load(folder / "gp", network=network)


def peer(x, y, stds):
    kernel = 2.0 * theirs.Matern(1.2, nu=2.5)
    model = reference.GaussianProcessRegressor(kernel, alpha=np.square(stds), optimizer=None)
    return model.fit(x.numpy(), y.numpy())


@pytest.mark.parametrize("kernel", UNFITTED)
@pytest.mark.parametrize("classes", [False, True])
def test_a_fitted_kernel_keeps_its_values(kernel, classes, tmp_path):
    def fit(x, y, *arguments, **options):
        if classes:
            return dubio.gaussian_process_classifier(x, y > 0, *arguments, **options)
        return dubio.gaussian_process(x, y, *arguments, **options)

    model = fit(*rows(20), kernel())
    for source in (model, reloaded(model, tmp_path, kernel())):
        again = fit(*rows(30, seed=1), source.network.kernel, optimize=False)
        assert values(again.network.kernel).equal(values(model.network.kernel))


def test_a_kernel_that_was_only_started_keeps_its_values_beside_a_new_term():
    x, y = rows(20)
    kernel = dubio.gaussian_process(x, y, optimize=False).network.kernel
    both = dubio.gaussian_process(9 * x, y, kernel + RBF(), optimize=False).network.kernel
    assert values(both.first).equal(values(kernel))
    assert both.second.lengthscale.numpy() == pytest.approx(3 * kernel.lengthscale.numpy())


def test_a_trained_layers_kernel_keeps_its_values():
    x, y = rows(30)
    layer = VariationalGaussianProcess(2, inducing=4)
    dubio.fit(dubio.Model(layer, Bernoulli()), x.float(), y > 0, steps=5)
    model = dubio.gaussian_process(x, y, layer.kernel, optimize=False)
    assert values(model.network.kernel).equal(values(layer.kernel))


def test_a_fitted_kernel_is_searched_again_but_for_what_the_user_fixed():
    kernel = RBF(variance=1.0) + Linear()
    kernel.first.log_variance.requires_grad_(False)
    x, y = rows(40)
    fitted = dubio.gaussian_process(x, y, kernel).network.kernel.first
    before = fitted.lengthscale[0].item()
    again = dubio.gaussian_process(2 * x, y, fitted).network.kernel
    assert again.lengthscale[0].item() == pytest.approx(2 * before, rel=0.2)
    assert (again.variance.item(), fitted.lengthscale[0].item()) == (1, before)


@pytest.mark.parametrize("inducing", [None, 25])
def test_each_row_can_have_its_own_noise(inducing, tmp_path):
    x, y = rows(25)
    new, stds = rows(6, seed=1)[0], np.geomspace(0.05, 2, 25)
    model = dubio.gaussian_process(x, y, Matern(1.2, 2.0), noise=stds, inducing=inducing, **FIXED)
    expected = peer(x, y, stds)
    mean, std = expected.predict(new.numpy(), return_std=True)
    predictive = reloaded(model, tmp_path).predict(new).as_arrays()
    close = {"abs": 1e-6 if inducing is None else 5e-3}
    assert predictive.mean == pytest.approx(mean, **close)
    assert predictive.epistemic_std == pytest.approx(std, **close)
    assert predictive.aleatoric == pytest.approx(np.mean(stds**2))
    evidence = model.network.log_evidence.item()
    assert evidence == pytest.approx(expected.log_marginal_likelihood(), **close)


def test_the_search_discounts_noisy_rows():
    x, y = rows(60)
    stds = torch.tensor([0.1, 30.0]).repeat(30)
    model = dubio.gaussian_process(x, y + (stds > 1) * 30 * torch.randn(60), noise=stds[:, None])
    assert (model.predict(x).mean - (2 * x[:, 0]).sin()).square().mean().sqrt() < 0.15


@pytest.mark.parametrize(
    ("noise", "cause"),
    [
        ([0.1, 0.2], "each of the 3 rows"),
        ([0.1, 0.0, 0.1], "positive"),
        ([0.1, np.nan, 0.1], "positive"),
        (-1, "positive"),
        (np.inf, "finite"),
        (None, "standard deviations"),
    ],
)
def test_an_impossible_noise_is_refused(noise, cause):
    with pytest.raises(ValueError, match=cause):
        dubio.gaussian_process(*rows(3), noise=noise)


def test_added_rows_match_scikit_learn_on_all_rows(tmp_path, monkeypatch):
    x, y = rows(20)
    new = rows(6, seed=1)[0]
    first = dubio.gaussian_process(x[:15], y[:15], Matern(1.2, 2.0), noise=0.3, **FIXED)
    first = reloaded(first, tmp_path)
    before = first.predict(new).mean
    with monkeypatch.context() as patch:
        patch.delattr(posterior, "site_factor")  # The old rows are not factorised again.
        model = first.network.with_rows(x[15:16], y[15].item())
        model = model.network.with_rows(x[:0], y[:0])
        model = model.network.with_rows(x[16:].numpy(), y[16:], noise=[0.1, 0.2, 0.5, 1.0])
        model.predict(new)
    expected = peer(x, y, [0.3] * 16 + [0.1, 0.2, 0.5, 1.0])
    mean, covariance = expected.predict(new.numpy(), return_cov=True)
    for own in (model, reloaded(model, tmp_path)):
        assert own.predict(new).mean.numpy() == pytest.approx(mean, abs=1e-7)
        assert own.predict(new).aleatoric.numpy() == pytest.approx(0.09)
        assert own.network.covariance(new).numpy() == pytest.approx(covariance, abs=1e-7)
        assert own.network.log_evidence.item() == pytest.approx(expected.log_marginal_likelihood())
    assert first.predict(new).mean.equal(before)


@pytest.mark.parametrize(
    "options", [{"mean": "linear"}, {"noise": "predicted"}, {"mean": nn.Linear(2, 1)}]
)
def test_an_added_row_follows_bayes_rule(options):
    model = dubio.gaussian_process(*rows(25), **options)
    x = torch.tensor([[2.5, 0.0]])
    old = model.predict(x)
    new = model.network.with_rows(x, [3.0]).predict(x)
    gain = old.epistemic / (old.epistemic + old.aleatoric)
    assert new.mean.item() == pytest.approx((old.mean + gain * (3 - old.mean)).item())
    assert new.epistemic.item() == pytest.approx((gain * old.aleatoric).item())
    assert new.aleatoric.item() == pytest.approx(old.aleatoric.item())


def test_noiseless_rows_can_be_added_again_and_again():
    x, y = rows(10)
    model = dubio.gaussian_process(x, y, RBF(1.0, 1.0), noise=1e-9, **FIXED)
    for _ in range(5):
        model = model.network.with_rows(x, y)
    assert model.predict(x).mean.numpy() == pytest.approx(y.numpy(), abs=1e-6)


@pytest.mark.parametrize("kernel", [Matern(), RBF()])
@pytest.mark.parametrize("power", [1, 2])
def test_noiseless_rows_can_crowd_around_an_optimum(kernel, power):
    """Such smooth targets give a kernel so wide that its rounding errors exceed the noise."""
    x, new = rows(20)[0], rows(20, seed=1)[0]
    model = dubio.gaussian_process(x, x.pow(power).sum(1), kernel, noise=1e-8)
    for step in range(40):
        near = 0.3 + torch.randn(1 + step % 3, 2).double() / 2**step
        model = model.network.with_rows(near, near.pow(power).sum(1))
    assert model.predict(new).mean.numpy() == pytest.approx(new.pow(power).sum(1).numpy(), abs=0.05)


def test_sparse_gps_and_classifiers_say_how_to_add_rows(tmp_path):
    x, y = rows(12)
    models = {
        "sparse": dubio.gaussian_process(x, y, inducing=4, optimize=False),
        "classifier": dubio.gaussian_process_classifier(x, y > 0, optimize=False),
    }
    for kind, model in models.items():
        with pytest.raises(ValueError, match=rf"{kind}.*optimize=False"):
            reloaded(model, tmp_path).network.with_rows(x, y > 0)


def test_a_regression_on_signs_is_no_classifier():
    x, y = rows(12)
    model = dubio.gaussian_process(x, y.sign(), noise=1.0, **FIXED)
    assert model.network.mean_and_std(x)[0].equal(model.predict(x).mean)


@pytest.mark.parametrize("options", [{}, {"inducing": 8}, {"noise": "predicted"}])
def test_gradients_match_finite_differences(options, tmp_path):
    x, y = rows(20)
    model = reloaded(dubio.gaussian_process(x, y, mean="linear", **options), tmp_path)
    new = torch.cat([x[:2], rows(2, seed=1)[0]])
    with torch.inference_mode():
        predictive = model.predict(new)
    network = model.network
    for with_noise, std in [(False, predictive.epistemic_std), (True, predictive.std)]:
        moments = network.mean_and_std(new, with_noise=with_noise)
        torch.testing.assert_close(moments, (predictive.mean, std))
        torch.testing.assert_close(network.covariance(new, with_noise=with_noise).diag(), std**2)
    new.requires_grad_()
    assert torch.autograd.gradcheck(network.mean_and_std, new)
    assert torch.autograd.gradcheck(lambda x: network.covariance(x, with_noise=True), new)


@pytest.mark.parametrize("kernel", [RBF(), Matern(nu=0.5), Matern(nu=1.5), Linear(), Periodic(3.0)])
def test_gradients_are_finite_where_nothing_is_uncertain(kernel):
    x, y = rows(8)
    x[0] = 0
    network = dubio.gaussian_process(x, y, kernel, noise=1e-12, **FIXED).network
    x.requires_grad_()
    for output in (*network.mean_and_std(x), network.covariance(x)):
        assert torch.autograd.grad(output.sum(), x, retain_graph=True)[0].isfinite().all()
