import numpy as np
import pytest
import statsmodels.api as sm
import torch
from helpers import in_batches
from torch import nn

import dubio
from dubio.likelihoods import Bernoulli, Categorical, Normal, Poisson, StudentT


def linear(weights):
    network = nn.Linear(len(weights) - 1, 1).double()
    network.weight.data = torch.tensor(weights[None, :-1])
    network.bias.data = torch.tensor(weights[-1:])
    return network


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_standard_errors_match_statsmodels(family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) * [1, 100]
    design, rate = sm.add_constant(x, prepend=False), np.exp(x[:, 0] / 2)
    if family == "linear":
        peer = sm.OLS(y := x[:, 0] + rng.normal(size=200), design).fit()
        likelihood, expected = Normal(float(np.std(peer.resid))), peer.bse * (197 / 200) ** 0.5
    else:
        y = rng.poisson(rate) if family == "poisson" else rng.binomial(1, rate / (1 + rate))
        peer = (sm.Poisson if family == "poisson" else sm.Logit)(y, design).fit(disp=0)
        likelihood, expected = Poisson() if family == "poisson" else Bernoulli(), peer.bse
    model = dubio.Model(linear(peer.params), likelihood)
    loader = in_batches(torch.tensor(x), torch.tensor(y))
    fisher = dubio.fisher_information(model, loader)
    assert fisher.standard_errors.numpy() == pytest.approx(expected, rel=1e-5)
    if family != "linear":
        scores = peer.model.score_obs(peer.params)
        empirical = dubio.fisher_information(model, loader, kind="empirical", structure="diagonal")
        assert fisher.confidence_intervals().numpy() == pytest.approx(peer.conf_int(), rel=1e-5)
        assert empirical.matrix.diagonal().numpy() == pytest.approx((scores**2).sum(0))


@pytest.mark.parametrize(
    "likelihood", [Normal("predicted"), StudentT("predicted", df=6), Categorical()]
)
def test_information_is_the_variance_of_the_score(likelihood):
    output = torch.tensor([[0.3, -0.4]]).double()
    y = likelihood.predictive(output[None]).sample(100_000, seed=0)[:, 0]
    many = output.repeat(100_000, 1).requires_grad_()
    (scores,) = torch.autograd.grad(likelihood.log_prob(many[None], y).sum(), many)
    root = likelihood.information(output).root()[0]
    assert (root @ root.T).numpy() == pytest.approx(scores.T.cov().numpy(), rel=0.03, abs=0.03)


def test_a_singular_fisher_names_what_is_unidentified():
    x = torch.randn(50, 2).double()[:, [0, 0, 1]]
    fisher = dubio.fisher_information(dubio.Model(linear(np.ones(4)), Normal(1.0)), [(x, x[:, 0])])
    assert fisher.unidentified == ["weight[0, 0]", "weight[0, 1]"]
    assert fisher.standard_errors[2:].isfinite().all()
    with pytest.raises(ValueError, match="singular"):
        _ = fisher.covariance
