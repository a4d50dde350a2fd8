import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dubio import ClassPredictive, RegressionPredictive, likelihoods
from dubio.predictive import families
from dubio.predictive.mixture import Mixture
from dubio.predictive.target_map import TargetMap

MAPS = [
    {},
    {"shift": 1e9, "scale": 3.0},
    {"lower": 0.0, "upper": 1.5},
    {"scale": 2.0, "whole": 1, "lower": 0.0},
    {"scale": 30.0, "whole": 1},
    {"scale": 0.5, "warp_start": -1.0, "warp_stop": 3.0},
]


def normal(mean, std, **target):
    family = families.Normal(*(torch.tensor(v, dtype=torch.float64) for v in (mean, std)))
    return RegressionPredictive(Mixture.of(family), TargetMap.build(**target)).as_arrays()


def random_mixture(seed, **target):
    output = torch.randn(4, 6, 9, generator=torch.Generator().manual_seed(seed)).double()
    mixture = likelihoods.NormalMixture(3).mixture(output)
    return RegressionPredictive(mixture, TargetMap.build(**target)).as_arrays()


def test_the_split_follows_the_law_of_total_variance():
    predictive = normal([[1.0], [3.0]], [[1.0], [2.0]])
    assert (predictive.mean, predictive.aleatoric, predictive.epistemic) == (2, 2.5, 1)
    assert predictive.std == pytest.approx(3.5**0.5)


def test_small_disagreement_survives_a_large_offset():
    means = 10_000 + torch.tensor([[[-0.125]], [[0.125]]])
    assert likelihoods.Normal(1.0).predictive(means).epistemic.item() == 0.125**2


@pytest.mark.parametrize(
    ("likelihood", "reference", "y"),
    [
        (likelihoods.Normal(2.0), stats.norm(1.5, 2), 0.3),
        (likelihoods.StudentT(2.0, df=5), stats.t(5, 1.5, 2 * 0.6**0.5), -4.0),
        (likelihoods.Poisson(), stats.poisson(math.exp(1.5)), 3.0),
    ],
)
def test_one_opinion_matches_scipy(likelihood, reference, y):
    predictive = likelihood.predictive(torch.tensor([[[1.5]]]).double()).as_arrays()
    density = reference.logpdf if hasattr(reference.dist, "pdf") else reference.logpmf
    levels = [0.001, 0.3, 0.95]
    assert predictive.log_prob([y]) == pytest.approx(density(y))
    assert predictive.cdf(y) == pytest.approx(reference.cdf(y))
    assert predictive.quantile(levels)[0] == pytest.approx(reference.ppf(levels))
    assert (predictive.mean, predictive.std) == pytest.approx((reference.mean(), reference.std()))


@given(st.integers(0, 999), st.floats(1e-4, 1 - 1e-4))
def test_quantile_inverts_cdf(seed, level):
    predictive = random_mixture(seed, **MAPS[-1])
    assert predictive.cdf(predictive.quantile(level)) == pytest.approx(level, abs=1e-8)


@pytest.mark.parametrize("target", MAPS)
def test_moments_and_cdf_match_draws(target):
    predictive = random_mixture(0, **target)
    draws = predictive.sample(40_000, seed=0)
    assert (abs(draws.mean(0) - predictive.mean) < 0.03 * predictive.std).all()
    assert draws.std(0) == pytest.approx(predictive.std, rel=0.04)
    assert (draws <= draws[0]).mean(0) == pytest.approx(predictive.cdf(draws[0]), abs=0.012)


def test_probabilities_of_whole_numbers_sum_to_one():
    predictive = random_mixture(1, scale=2.0, whole=1, lower=0.0)
    assert sum(np.exp(predictive.log_prob(k)) for k in range(60)) == pytest.approx(1)
    assert (predictive.log_prob(0.5) == -np.inf).all()


def test_a_bent_density_is_the_slope_of_the_cdf():
    predictive = random_mixture(2, **MAPS[-1])
    for y in (-3.0, 0.4, 12.0):
        slope = (predictive.cdf(y + 1e-5) - predictive.cdf(y - 1e-5)) / 2e-5
        assert np.exp(predictive.log_prob(y)) == pytest.approx(slope, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("rows", [2, -1, [4, 0], slice(None, None, -2), np.arange(6) > 3, []])
def test_rows_keep_their_axis_and_values(rows):
    predictive = random_mixture(3)
    assert predictive[rows].std == pytest.approx(np.atleast_1d(predictive.std[rows]))


def test_targets_never_broadcast():
    predictive, y = random_mixture(0), np.arange(6.0)
    assert (predictive.log_prob(y) == predictive.log_prob(y[:, None])).all()
    with pytest.raises(ValueError, match=r"shape \[3\]"):
        predictive.log_prob(y[:3])


@pytest.mark.parametrize(("low", "expected"), [(0.1, 0.3681), (0.0, math.log(2))])
def test_mutual_information_of_two_opposed_members(low, expected):
    predictive = ClassPredictive(torch.tensor([[[low, 1 - low]], [[1 - low, low]]]).log())
    assert predictive.epistemic.item() == pytest.approx(expected, abs=1e-4)
    assert predictive.total.item() == pytest.approx(math.log(2))


def test_class_draws_follow_the_probabilities():
    predictive = ClassPredictive(torch.randn(3, 2, 3), np.array(["a", "b", "c"])).as_arrays()
    shares = (predictive.sample(20_000, seed=0) == "b").mean(0)
    assert shares == pytest.approx(predictive.probs[:, 1], abs=0.015)
    assert predictive.log_prob(["b", "b"]) == pytest.approx(np.log(predictive.probs[:, 1]))
