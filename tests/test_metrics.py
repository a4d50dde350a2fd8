import numpy as np
import pytest
import scoringrules
import torch
from helpers import houses
from scipy import stats
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dubio import ClassPredictive, likelihoods, metrics


def test_crps_of_a_mixture_matches_scoringrules():
    output, y = 2 * torch.randn(5, 40, 2).double(), 4 * torch.randn(40).double()
    predictive = likelihoods.Normal("predicted").predictive(output)
    parts = predictive.mixture.components
    expected = scoringrules.crps_mixnorm(
        y.numpy(), parts.mean[:, 0].T.numpy(), parts.std[:, 0].T.numpy()
    )
    assert metrics.crps(y, predictive) == pytest.approx(expected.mean(), rel=1e-3)


@pytest.mark.parametrize("rate", [0.3, 5.0, 200.0])
def test_crps_of_counts_is_a_sum(rate):
    y, counts = np.round([0, rate, 2 * rate + 9]), np.arange(1000)[:, None]
    predictive = likelihoods.Poisson().predictive(torch.full((1, 3, 1), rate).double().log())
    expected = ((stats.poisson(rate).cdf(counts) - (y <= counts)) ** 2).sum(0).mean()
    assert metrics.crps(y, predictive) == pytest.approx(expected, rel=2e-3)


def test_interval_scores():
    y, intervals = np.array([0.0, 5.0, -3.0]), np.array([[-1.0, 1.0], [0.0, 4.0], [-1.0, 2.0]])
    expected = scoringrules.interval_score(y, *intervals.T, 0.2).mean()
    assert metrics.interval_score(y[:, None], intervals, 0.8) == pytest.approx(expected)
    assert (metrics.coverage(y, intervals), metrics.width(intervals)) == pytest.approx((1 / 3, 3))


def test_pinball_at_the_median_is_half_the_error():
    predictive = likelihoods.Normal(1.0).predictive(torch.zeros(1, 2, 1))
    assert metrics.pinball([1.0, -3.0], predictive) == pytest.approx(1)


def test_class_scores():
    predictive, y = ClassPredictive(torch.randn(3, 30, 4)), np.arange(30) % 4
    probs = predictive.probs.numpy()
    assert metrics.nll(y, predictive) == pytest.approx(log_loss(y, probs))
    assert metrics.brier(y, predictive) == pytest.approx(
        ((probs - np.eye(4)[y]) ** 2).sum(1).mean()
    )


def test_calibration_error_counts_full_confidence():
    assert metrics.calibration_error([1, 0], [[0.08, 0.92], [0.0, 1.0]]) == pytest.approx(0.46)


@pytest.mark.parametrize("probs", [[0.8] * 5, [[0.8]] * 5, [[0.2, 0.8]] * 5])
@pytest.mark.parametrize("y", [np.zeros(5), np.zeros((5, 1))])
def test_one_column_is_the_probability_of_class_one(y, probs):
    assert metrics.calibration_error(y, probs) == pytest.approx(0.8)
    assert metrics.brier(y, probs) == pytest.approx(0.64)


@pytest.mark.parametrize("metric", [metrics.calibration_error, metrics.brier])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([[2.5, -1.0], [0.0, 1.0]], "logits"),
        ([[2.5], [0.3]], "logits"),
        ([-0.1, 0.3], "logits"),
        (np.log([[0.2, 0.8], [0.5, 0.5]]), "logits"),
        ([[0.5, 0.5], [0.9, 0.8]], "row 1 sums to 1.7"),
        ([0.5, np.nan], "NaN"),
        (np.full((2, 2, 2), 0.5), "shape"),
    ],
)
def test_what_is_not_probabilities_is_refused(metric, values, cause):
    with pytest.raises(ValueError, match=cause):
        metric([0, 1], values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounded_probabilities_are_accepted(dtype):
    probs, y = torch.randn(50, 300).softmax(1), np.arange(50)
    expected = ((probs.numpy() - np.eye(300)[y]) ** 2).sum(1).mean()
    assert metrics.brier(y, probs.to(dtype)) == pytest.approx(expected, abs=1e-3)


def test_calibration_error_of_numbers():
    predictive = likelihoods.Poisson().predictive(torch.zeros(1, 5000, 1))
    y = torch.poisson(torch.ones(5000))
    assert metrics.calibration_error(y, predictive) < 0.015
    assert metrics.calibration_error(y + 9, predictive) == pytest.approx(0.5)


def test_scorers_see_through_a_pipeline(house_model):
    table, price = houses(50, seed=1)
    pipeline = make_pipeline(FunctionTransformer(lambda t: t.assign(area=t.area / 2)), house_model)
    doubled = table.assign(area=2 * table.area)
    crps = metrics.crps(price, house_model.predict_dist(table))
    covered = metrics.coverage(price, house_model.predict_interval(table, 0.5))
    assert metrics.scorer("crps")(pipeline, doubled, price) == pytest.approx(-crps)
    assert metrics.scorer("coverage", level=0.5)(pipeline, doubled, price) == covered
