import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D

import dubio
from dubio.nn import DistributionLambda


def shifted_lognormal(t):
    return D.TransformedDistribution(D.Normal(t, 1.0), [D.ExpTransform(), D.AffineTransform(2, 1)])


def predictive_of(make):
    return dubio.Model(DistributionLambda(make)).predict(torch.full((3, 1), 1.5)).as_arrays()


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """As by default. Using `torch.compile` anywhere in the process switches validation off."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


BOUNDED = [
    (lambda t: D.Gamma(t, 2.0), stats.gamma(1.5, scale=0.5)),
    (lambda t: D.Independent(D.Uniform(-t, t), 1), stats.uniform(-1.5, 3)),
    (lambda t: D.Pareto(t, 3.0), stats.pareto(3, scale=1.5)),
    (lambda t: D.Weibull(t, 2.0), stats.weibull_min(2, scale=1.5)),
    (lambda t: D.InverseGamma(3.0, t), stats.invgamma(3, scale=1.5)),
    (lambda t: D.HalfNormal(t), stats.halfnorm(scale=1.5)),
]


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda t: D.Gumbel(t, 1.0), stats.gumbel_r(1.5)),
        (shifted_lognormal, stats.lognorm(1, 2, np.exp(1.5))),
        *BOUNDED,
    ],
)
def test_the_cdf_and_quantiles_match_scipy_on_the_whole_line(make, reference):
    predictive, levels = predictive_of(make), [0.01, 0.5, 0.99]
    for y in (-100, -5, 0, 1, 3, 1e6):
        assert predictive.cdf(y) == pytest.approx(reference.cdf(y), abs=1e-6)
    assert predictive.quantile(levels)[0] == pytest.approx(reference.ppf(levels), abs=1e-3)


@pytest.mark.parametrize(("make", "reference"), BOUNDED)
def test_an_impossible_outcome_has_no_density(make, reference):
    y = [-5.0, 1.25, 2.0]
    assert predictive_of(make).log_prob(y) == pytest.approx(reference.logpdf(y), abs=1e-5)


def test_a_gumbel_network_gives_calibrated_intervals():
    x = torch.randn(2000, 1)
    y = D.Gumbel(x[:, 0], 1.0).sample()
    model = dubio.Model(DistributionLambda(lambda t: D.Gumbel(t, 1.0))).calibrate(x, y)
    interval = model.predict_interval(torch.zeros(1, 1))[0].tolist()
    assert interval == pytest.approx(stats.gumbel_r.interval(0.9), abs=0.25)
