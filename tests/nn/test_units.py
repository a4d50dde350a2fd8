"""Variational layers in the user's own units."""

import pytest
import torch
from torch import nn

import dubio
from dubio.likelihoods import Laplace, LogNormal, Normal, NormalMixture, Poisson, StudentT
from dubio.nn import Conv2dVariational, DenseVariational


def houses(n):
    centre, spread = torch.tensor([[1800, 3, 1975, 0.02, 9000], [600, 1, 25, 0.005, 4000]])
    z = torch.randn(n, 5)
    truth = 200_000 + z @ torch.tensor([50_000.0, 8000, 15_000, -12_000, 5000])
    return centre + spread * z, truth + 20_000 * torch.randn(n), truth


def deep(n_outputs):
    return nn.Sequential(DenseVariational(5, 20), nn.SiLU(), DenseVariational(20, n_outputs))


def test_a_line_on_raw_houses_is_as_good_as_least_squares():
    x, y, truth = houses(2100)
    model = dubio.Model(DenseVariational(5, 2), Normal("predicted"))
    dubio.fit(model, x[:100], y[:100])
    design = torch.cat([x, x[:, :1] ** 0], 1).double()
    best = design[100:] @ torch.linalg.pinv(design[:100]) @ y[:100].double()
    predictive = model.predict(x[100:])
    assert (predictive.mean - truth[100:]).norm() < 1.2 * (best - truth[100:]).norm()
    assert 0.85 < dubio.metrics.coverage(y[100:], predictive.credible_interval()) < 0.96


def test_a_perceptron_on_raw_houses_covers_and_loads_whole(tmp_path):
    x, y, truth = houses(2100)
    model = dubio.Model(deep(2), Normal("predicted"))
    dubio.fit(model, x[:100], y[:100])
    predictive = model.predict(x[100:])
    assert (predictive.mean - truth[100:]).square().mean().sqrt() < 12_000
    assert 0.85 < dubio.metrics.coverage(y[100:], predictive.credible_interval()) < 0.96
    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", network=deep(2))
    assert loaded.predict(x[100:]).std.equal(predictive.std)
    # More training on other rows keeps the units that the weights belong to.
    dubio.fit(loaded, x[y > 250_000], y[y > 250_000], steps=1, lr=1e-9)
    torch.testing.assert_close(loaded.predict(x[100:]).mean, predictive.mean)


@pytest.mark.parametrize(
    ("likelihood", "n_outputs"),
    [
        (lambda: Normal("predicted"), 2),
        (lambda: Normal("learned"), 1),
        (lambda: StudentT("predicted"), 2),
        (lambda: Laplace("learned"), 1),
        (lambda: NormalMixture(2), 6),
    ],
)
@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_units_change_nothing(likelihood, n_outputs, unit):
    x = torch.randn(60, 5, dtype=torch.float64)
    y = x[:, 0].sin() + 0.2 * torch.randn_like(x[:, 0])
    other_x = x * torch.tensor([1e4, 1e-4, 1, 30, 1]) + torch.tensor([0, 1, 2000, -50, 0])
    answers = []
    for inputs, scale, offset in ((x, 1, 0), (other_x, unit, 7 * unit)):
        torch.manual_seed(0)
        model = dubio.Model(deep(n_outputs), likelihood()).double()
        model(inputs)  # A look at the shapes is not training.
        dubio.fit(model, inputs, y * scale + offset, steps=60, seed=0)
        answers.append((model.predict(inputs).credible_interval() - offset) / scale)
    torch.testing.assert_close(*answers, atol=1e-3, rtol=0)


@pytest.mark.parametrize("likelihood", [Poisson(), LogNormal("learned")])
def test_logarithmic_likelihoods_start_at_the_targets_size(likelihood):
    x = torch.randn(200, 1)
    rate = 5000 * (0.3 * x[:, 0]).exp()
    model = dubio.Model(DenseVariational(1, 1), likelihood)
    dubio.fit(model, 100 * x + 500, torch.poisson(rate), steps=500)
    torch.testing.assert_close(model.predict(100 * x + 500).mean, rate, rtol=0.02, atol=0)


def test_pixels_may_run_to_255():
    images, y = torch.rand(40, 3, 4, 4), torch.randn(40)
    means = []
    for top in (1, 255):
        torch.manual_seed(0)
        layers = Conv2dVariational(3, 8, 3), nn.Tanh(), nn.Flatten(), DenseVariational(32, 2)
        model = dubio.Model(nn.Sequential(*layers), Normal("predicted"))
        dubio.fit(model, top * images, y, steps=20, seed=0)
        means.append(model.predict(top * images).mean)
    torch.testing.assert_close(*means, atol=1e-3, rtol=0)


class Branching(nn.Module):
    """An embedding beside the raw inputs, two heads, and a line added to the mean."""

    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(3, 2), DenseVariational(7, 10)
        self.mean, self.scale = DenseVariational(10, 1), DenseVariational(15, 1)
        self.line = DenseVariational(5, 1)

    def forward(self, x, kind):
        hidden = self.body(torch.cat([x, self.embedding(kind)], 1)).tanh()
        scale = self.scale(torch.cat([hidden, x], 1))
        return torch.cat([self.mean(hidden) + self.line(x), scale], 1)


def test_units_change_nothing_in_a_branching_network():
    x, y, _ = houses(80)
    x, y, kind = x.double(), y.double(), torch.arange(80) % 3
    answers = []
    for inputs, scale, offset in ((x, 1, 0), ((x - x.mean(0)) / x.std(0), 1e-5, -2)):
        torch.manual_seed(0)
        model = dubio.Model(Branching(), Normal("predicted")).double()
        dubio.fit(model, (inputs, kind), y * scale + offset, steps=150, seed=0)
        answers.append((model.predict((inputs, kind)).credible_interval() - offset) / scale)
    torch.testing.assert_close(*answers, atol=10, rtol=0)


def test_noise_does_not_collapse_onto_the_commonest_count():
    x = torch.randn(1200, 5)
    y = torch.poisson(0.2 * x[:, 0].exp())
    model = dubio.Model(deep(2), Normal("predicted"))
    dubio.fit(model, x[:200], y[:200])
    predictive = model.predict(x[200:])
    assert predictive.aleatoric_std.min() >= 12**-0.5
    assert abs(predictive.mean.mean() - y.mean()) < 0.1


def test_a_lazy_layer_before_a_variational_one_gets_its_first_weights():
    x, lazy = torch.randn(20, 5), nn.LazyLinear(4)
    model = dubio.Model(nn.Sequential(lazy, DenseVariational(4, 2)), Normal("predicted"))
    dubio.fit(model, x, x[:, 0], steps=1, lr=1e-9)
    assert 0.1 < lazy.weight.abs().median() < 5**-0.5
