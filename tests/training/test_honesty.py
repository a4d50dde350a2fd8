"""What `fit` makes of few rows, and what it says when it fails."""

import warnings

import pytest
import scipy
import torch
from sklearn.datasets import load_digits
from torch import distributions, nn
from torch.utils.data import DataLoader, TensorDataset

import dubio
from dubio.likelihoods import Categorical, Laplace, LogNormal, Normal
from dubio.nn import DenseVariational, DistributionLambda, StackedLinear


def plain(n_inputs=3):
    return nn.Sequential(nn.Linear(n_inputs, 50), nn.ReLU(), nn.Linear(50, 2))


def variational(*widths):
    layers = []
    for n_in, n_out in zip(widths, (*widths[1:], 2), strict=True):
        layers += [DenseVariational(n_in, n_out), nn.SiLU()]
    return dubio.Model(nn.Sequential(*layers[:-1]), Normal("predicted"))


def scores(model, n_inputs, through_loader=False):
    """From 100 rows: how often the truth is within two epistemic stds, the coverage, the error."""
    x = torch.randn(1100, n_inputs)
    truth = x @ nn.functional.normalize(torch.randn(n_inputs), dim=0)
    y = truth + 0.3 * torch.randn(1100)
    rows = [x[:100], y[:100]]
    dubio.fit(model, *([DataLoader(TensorDataset(*rows), 50)] if through_loader else rows))
    predictive = model.predict(x[100:])
    errors = predictive.mean - truth[100:]
    holds = (errors.abs() < 2 * predictive.epistemic_std).float().mean()
    coverage = dubio.metrics.coverage(y[100:], predictive.credible_interval())
    return torch.tensor([holds, coverage, errors.square().mean().sqrt()])


@pytest.mark.parametrize("widths", [(5, 40), (5, 64, 64)])
def test_a_variational_perceptron_holds_the_truth(widths):
    holds, coverage, error = sum(scores(variational(*widths), 5) for _ in range(3)) / 3
    assert 0.8 < holds < 0.99
    assert 0.85 < coverage < 0.96
    assert error < 0.2


@pytest.mark.parametrize(("through_loader", "fits"), [(False, 10), (True, 4)])
def test_an_ensemble_on_100_rows_holds_the_truth(through_loader, fits):
    models = (dubio.ensemble(plain, Normal("predicted")) for _ in range(fits))
    holds, coverage, error = sum(scores(model, 3, through_loader) for model in models) / fits
    assert 0.8 < holds < 0.99
    assert 0.85 < coverage < 0.96
    assert error < 0.15


def test_a_repaired_noise_is_saved_and_ends_with_its_weights(tmp_path):
    x, y = torch.randn(60, 3), torch.randn(60)
    model = dubio.ensemble(plain, Normal("predicted"))
    dubio.fit(model, x, y)
    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", network=plain())
    assert loaded.predict(x).epistemic.equal(model.predict(x).epistemic)
    assert loaded.noise_repair is not None
    dubio.fit(loaded, x, y, steps=5)
    assert loaded.noise_repair is None


def test_a_stated_noise_is_not_repaired():
    x, y = torch.randn(60, 3), torch.randn(60, 2)
    model = dubio.ensemble(plain, Normal(0.25))
    dubio.fit(model, x, y)
    torch.testing.assert_close(model.predict(x).aleatoric_std, torch.full_like(y, 0.25))


@pytest.mark.parametrize("stacked", [False, True])
def test_a_normal_prior_gives_ridge_regression(stacked):
    x = torch.randn(30, 3)
    x = x - x.mean(0)
    y = x.sum(1) + torch.randn(30)
    layer = StackedLinear(3, 1, members=2) if stacked else nn.Linear(3, 1)
    model = dubio.Model(layer, Normal(1.0), prior_std=0.2)
    dubio.fit(model, x, y, steps=500)
    ridge = torch.linalg.solve(x.T @ x + torch.eye(3) / 0.2**2, x.T @ y)
    torch.testing.assert_close(model.predict(x).mean, x @ ridge + y.mean(), atol=1e-3, rtol=0)


def test_the_default_prior_is_a_students_t():
    x, y, layer = torch.randn(9, 3), torch.arange(9) % 2, nn.Linear(3, 2)
    nn.init.normal_(layer.weight, std=20)
    model = dubio.Model(layer, Categorical())
    prior = scipy.stats.multivariate_t(shape=200 * torch.eye(6), df=6)
    penalty = prior.logpdf(torch.zeros(6)) - prior.logpdf(layer.weight.detach().flatten())
    expected = nn.functional.cross_entropy(layer(x), y) + penalty / 9
    assert model.loss(x, y, 9).item() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("unit_of_x", "offset_of_y", "cause"), [(1, 200_000, "units of y"), (1e7, 0, "units of x")]
)
def test_a_fit_worse_than_a_constant_says_why(unit_of_x, offset_of_y, cause):
    x = torch.randn(100, 3)
    model = dubio.Model(plain(), Normal("predicted"))
    with pytest.warns(UserWarning, match=f"worse than a constant.*{cause}"):
        dubio.fit(model, x * unit_of_x, x.sum(1) + offset_of_y, steps=200)


@pytest.mark.parametrize("likelihood", [Normal("predicted"), Laplace("predicted"), Categorical()])
def test_a_fit_to_pure_noise_is_not_reported(likelihood):
    x, y = torch.randn(200, 3), (torch.rand(200) < 0.1).long()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        history = dubio.fit(dubio.Model(plain(), likelihood), x, y)
    assert history.steps[-1] > 100


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(TypeError, match="betta"):
        Normal("predicted", betta=0)
    with pytest.raises(ValueError, match="no beta"):
        LogNormal("predicted", beta=0.5)


def test_a_tie_with_a_constant_is_reported_if_the_units_explain_it():
    x = torch.randn(100, 3)
    model = dubio.Model(nn.Sequential(nn.Threshold(1e9, 0), nn.Linear(3, 1)), Normal("learned"))
    with pytest.warns(UserWarning, match="no better than a constant.*units of x"):
        dubio.fit(model, 1000 * x, x.sum(1), steps=200)


def test_an_ensemble_that_cannot_reach_a_large_noise_has_it_repaired(tmp_path):
    x = 1000 * torch.randn(1300, 3)
    y = 30 * x.sum(1) + 20_000 * torch.randn(1300)
    model = dubio.ensemble(plain, Normal("predicted"))
    dubio.fit(model, x[:300], y[:300])
    model.save(tmp_path / "model")
    model = dubio.load(tmp_path / "model", network=dubio.ensemble(plain, Normal("predicted")))
    assert 0.85 < dubio.metrics.coverage(y[300:], model.predict(x[300:]).credible_interval()) < 0.96


class OverTime(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis, self.layer = axis, nn.Linear(3, 2)

    def forward(self, steps):
        return self.layer(steps.mean(self.axis))


def ending_in(make):
    return dubio.Model(nn.Sequential(nn.Linear(3, 3), DistributionLambda(make)))


ODD_BATCHES = {
    "padded": lambda x, y: (
        dubio.Model(OverTime(1), Categorical()),
        [(x[:, None].expand(-1, length, -1), y) for length in (2, 5)],
    ),
    "time first": lambda x, y: (dubio.Model(OverTime(0), Categorical()), [(x[None], y)] * 2),
    "arrays": lambda x, y: (dubio.Model(plain(), Categorical()), [(x.numpy(), y.numpy())] * 2),
    "pixels": lambda x, y: (
        dubio.Model(nn.Conv2d(3, 2, 1), Categorical()),
        [(x[..., None, None].expand(-1, -1, 4, 4), y[:, None, None].expand(-1, 4, 4))],
    ),
    "one hot": lambda x, y: (
        ending_in(lambda t: distributions.OneHotCategorical(logits=t)),
        [(x, torch.eye(3)[y])],
    ),
    "no mean": lambda x, y: (ending_in(lambda t: distributions.Cauchy(t, 1.0)), [(x, x)]),
}


@pytest.mark.parametrize("name", ODD_BATCHES)
def test_a_good_fit_to_odd_batches_passes_in_silence(name):
    x = torch.randn(40, 3)
    model, loader = ODD_BATCHES[name](x, (x[:, 0] > 0).long())
    history = dubio.fit(model, loader, steps=150)
    assert history.loss[-1] < history.loss[0]


def test_ordinary_layers_before_a_variational_one_are_stopped_early():
    x, y = torch.randn(100, 3), torch.randn(100)
    mixed = nn.Sequential(nn.Linear(3, 40), nn.SiLU(), DenseVariational(40, 2))
    assert dubio.fit(dubio.Model(mixed, Normal("predicted")), x, y).validation_loss
    assert variational(3, 40).n_free_weights == 0


def test_a_variational_copy_of_an_untrained_classifier_is_not_timid():
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(pixels / 16).float()[order], torch.tensor(labels)[order]
    network = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
    model = dubio.Model(dubio.nn.variational(network), Categorical())
    dubio.fit(model, x[:600], y[:600])
    assert dubio.metrics.nll(y[600:], model.predict(x[600:])) < 0.26
