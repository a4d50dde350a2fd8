import pytest
import torch
from helpers import check_against
from scipy import stats
from torch import distributions as D
from torch import nn

import dubio
from dubio import likelihoods
from dubio.nn import DistributionLambda, MCDropout
from dubio.nn.distributions import divergence

CASES = [
    (lambda t: D.Normal(t, 2.0), stats.norm(1.5, 2), 1e-6),
    (lambda t: D.Independent(D.Laplace(t, 2.0), 1), stats.laplace(1.5, 2), 1e-5),
    (lambda t: D.Gamma(t, 2.0), stats.gamma(1.5, scale=0.5), 1e-5),
    (lambda t: D.StudentT(5.0, t, 2.0), stats.t(5, 1.5, 2), 1e-5),
    (lambda t: D.Poisson(t[:, 0]), stats.poisson(1.5), 1e-6),
    (lambda t: D.NegativeBinomial(t, probs=0.75), stats.nbinom(1.5, 0.25), 1e-5),
    (lambda t: D.Beta(t, 2.0), stats.beta(1.5, 2), 0.03),
    (lambda t: D.Binomial(9, t / 4), stats.binom(9, 0.375), 0.03),
]


@pytest.mark.parametrize(("make", "reference", "tolerance"), CASES)
def test_any_distribution_gives_a_full_predictive(make, reference, tolerance):
    model = dubio.Model(DistributionLambda(make))
    check_against(model.predict(torch.full((3, 1), 1.5))[1:].as_arrays(), reference, tolerance)


def test_a_distribution_layer_trains_calibrates_and_loads(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(1, 1), DistributionLambda(lambda t: D.Exponential(t.exp())))

    x = torch.randn(4000, 1)
    y, model = D.Exponential(x[:, 0].exp()).sample(), dubio.Model(network())
    dubio.fit(model, x[:1000], y[:1000], steps=300)
    model.calibrate(x[1000:2500], y[1000:2500]).save(tmp_path / "model")
    intervals = dubio.load(tmp_path / "model", network=network).predict_interval(x[2500:])
    assert model.network[0].weight.item() == pytest.approx(1, abs=0.1)
    assert dubio.metrics.coverage(y[2500:], intervals) == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match="Exponential cannot give"):
        dubio.fit(model, x, -y)


def test_class_distributions():
    logits = torch.randn(5, 3)
    for kind in (D.Categorical, D.OneHotCategorical):
        model = dubio.Model(DistributionLambda(lambda t, kind=kind: kind(logits=t)))
        torch.testing.assert_close(model.predict(logits).probs, logits.softmax(1))
        y = torch.tensor([0, 1, 2, 0, 1])
        torch.testing.assert_close(model.loss(logits, y, 5), nn.functional.cross_entropy(logits, y))


def test_an_autoencoder_learns_probabilistic_pca():
    code = DistributionLambda(
        lambda t: D.Normal(t[:, :1], t[:, 1:].exp()), prior=D.Normal(0.0, 1.0)
    )
    network = nn.Sequential(
        nn.Linear(2, 2), code, nn.Linear(1, 2), DistributionLambda(lambda t: D.Normal(t, 0.5))
    )
    x = torch.randn(2000, 1) * torch.tensor([2.0, 1.0]) + 0.5 * torch.randn(2000, 2)
    model = dubio.Model(network)
    dubio.fit(model, x, x, steps=2000, batch_size=1000)
    assert network[2].weight.abs().flatten().tolist() == pytest.approx([2, 1], rel=0.1)
    assert isinstance(network(x), D.Normal)
    torch.testing.assert_close(model.predict(x[3:4]).members, model.predict(x[:9]).members[:, 3:4])


def test_divergence_is_sampled_where_torch_has_no_formula():
    posterior, prior = D.Normal(torch.ones(5000), 0.5), D.StudentT(1e6, torch.zeros(5000), 1.0)
    expected = D.kl_divergence(posterior, D.Normal(0.0, 1.0)).sum()
    assert divergence(posterior, prior).item() == pytest.approx(expected.item(), rel=0.1)


def test_the_dropout_layer_has_the_binomial_variance():
    total = nn.Linear(50, 1, bias=False).requires_grad_(False)
    total.weight.fill_(1)
    predictive = dubio.Model(
        nn.Sequential(MCDropout(0.2), total), likelihoods.Normal(1.0), draws=3000
    ).predict(torch.ones(2, 50))
    assert predictive.mean.tolist() == pytest.approx([50, 50], rel=0.01)
    assert predictive.epistemic.tolist() == pytest.approx([12.5, 12.5], rel=0.1)
