import numpy as np
import pytest
import scoringrules
import torch
from scipy import stats

import dubio
from dubio import metrics
from dubio.predictive import ClassPredictive, RegressionPredictive, families
from dubio.predictive.joining import pooled
from dubio.predictive.mixture import Mixture
from dubio.tabular import pool
from dubio.tabular.members import FAMILIES, Family
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Head, Problem


def normal(mean, std, n_rows=1, n_opinions=1):
    ones = torch.ones(n_opinions, n_rows, dtype=torch.float64)
    return RegressionPredictive(Mixture.of(families.Normal(mean * ones, std * ones)))


def test_weighted_opinions_are_the_mixture_of_their_members():
    belief = pooled([normal(0, 1, n_opinions=3), normal(4, 2)], [0.25, 0.75]).as_arrays()
    parts, weights = stats.norm([0, 4], [1, 2]), np.array([0.25, 0.75])
    assert belief.weights == pytest.approx([1 / 12] * 3 + [0.75])
    assert (belief.mean, belief.aleatoric, belief.epistemic) == pytest.approx((3, 3.25, 3))
    assert belief.log_prob([1.0]) == pytest.approx(np.log(weights @ parts.pdf(1)))
    assert belief.cdf(1.0) == pytest.approx(weights @ parts.cdf(1))
    assert weights @ parts.cdf(belief.quantile(0.3)) == pytest.approx(0.3)
    assert belief.sample(40_000, seed=0).mean() == pytest.approx(3, abs=0.05)
    exact = scoringrules.crps_mixnorm(1.0, np.array([0.0, 4]), np.array([1.0, 2]), weights)
    assert metrics.crps([1.0], belief) == pytest.approx(exact, rel=1e-3)


def test_weighted_opinions_of_classes():
    probs, weights = np.array([[0.9, 0.1], [0.2, 0.8]]), [0.3, 0.7]
    belief = pooled([ClassPredictive(torch.tensor(p).log()[None, None]) for p in probs], weights)
    mixed, noise = weights @ probs, weights @ stats.entropy(probs, axis=1)
    assert belief.probs[0].numpy() == pytest.approx(mixed)
    assert belief.log_prob([1]).item() == pytest.approx(np.log(mixed[1]))
    assert belief.epistemic.item() == pytest.approx(stats.entropy(mixed) - noise)


def test_the_rule_finds_the_true_mixture_and_drops_the_useless():
    y = (torch.randn(3000) + 5 * (torch.rand(3000) < 0.7)).double()
    head = Head.of(dubio.likelihoods.Normal("predicted"), 1, 2)
    problem = Problem(y[:, None], y, None, torch.ones(3000), None, head, None, None)
    candidates = [Candidate(str(m), None, normal(m, 1, 3000)) for m in (0, 5, 20)]
    members = pool.trained(problem, torch.arange(3000), candidates).members
    assert [member.weight for member in members] == pytest.approx([0.3, 0.7, 0], abs=0.03)
    assert members[1].score == pytest.approx(scoringrules.crps_normal(y.numpy(), 5, 1).mean(), 0.02)


@pytest.mark.parametrize(
    ("signal", "best"),
    [(lambda x: (x > 0.3).sum(1) ** 2, "trees"), (lambda x: 3 * np.sin(x.sum(1)), "networks")],
)
def test_the_family_that_suits_the_table_weighs_most(signal, best):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 5))
    weights = dubio.Regressor().fit(X, rng.normal(signal(X), 0.3)).members_.weight
    assert weights.sum() == pytest.approx(1)
    assert weights.filter(like=best).sum() > 0.7


def test_a_family_is_one_row(monkeypatch):
    class Threshold:
        def predict(self, rows):
            return ClassPredictive(rows.x[None, :, :1].sign() * torch.tensor([-20.0, 20]))

    def train(problem):
        member = Threshold()
        return [Candidate("rule", member, member.predict(problem.rows(problem.folds.rows)))]

    monkeypatch.setitem(FAMILIES, "rule", Family(train, time_share=1))
    X = np.linspace(-1, 1, 60)[:, None]
    assert dubio.Classifier().fit(X, X[:, 0] > 0).members_.weight.idxmax() == "rule"
