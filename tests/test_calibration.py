import math

import pytest
import torch

from dubio import ClassPredictive, calibration, likelihoods, metrics
from dubio.conformal import Conformal


def standard(n, std=1.0):
    return likelihoods.Normal(std).predictive(torch.zeros(1, n, 1).double())


@pytest.mark.parametrize(("n", "bound"), [(5, math.inf), (8, math.inf), (9, 9), (19, 18)])
def test_the_conformal_rank(n, bound):
    conformal = Conformal.fit(standard(n), torch.arange(1.0, n + 1))
    assert conformal.interval(standard(1), 0.9)[0].tolist() == pytest.approx([-bound, bound])


@pytest.mark.parametrize("side", ["both", "lower", "upper"])
@pytest.mark.parametrize("std", [0.01, 1.0, 50.0])
def test_a_wrong_model_still_covers(side, std):
    y = torch.randn(2, 4000).exp()
    intervals = Conformal.fit(standard(4000, std), y[0]).interval(standard(4000, std), 0.8, side)
    assert metrics.coverage(y[1], intervals) == pytest.approx(0.8, abs=0.025)


def test_coverage_is_exact_on_average_with_few_rows():
    covered = []
    for y in torch.randn(300, 14):
        lower, upper = Conformal.fit(standard(14), y).interval(standard(1), 0.8)[0]
        covered.append(torch.special.ndtr(upper) - torch.special.ndtr(lower))
    assert torch.stack(covered).mean() == pytest.approx(12 / 15, abs=0.02)


def test_sets_cover_and_are_never_empty():
    logits = torch.randn(1, 8000, 6)
    y, predictive = logits[0].softmax(1).multinomial(1)[:, 0], ClassPredictive(3 * logits)
    conformal = Conformal.fit(predictive[:4000], y[:4000])
    sets = conformal.label_set(predictive[4000:], 0.9)
    assert metrics.coverage(y[4000:], sets) == pytest.approx(0.9, abs=0.02)
    assert conformal.label_set(predictive, 0.01).any(1).all()


def test_temperature_undoes_overconfidence():
    logits = torch.randn(1, 6000, 4)
    y = logits[0].softmax(1).multinomial(1)[:, 0]
    fitted = calibration.fit_temperature(ClassPredictive(3 * logits), y, torch.ones(6000))
    assert fitted == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize("sign", [1, -1])
def test_temperature_is_finite_when_always_right_or_wrong(sign):
    y = torch.arange(50) % 2
    predictive = likelihoods.Categorical().predictive(sign * (4.0 * y - 2)[None, :, None])
    assert 0.05 < calibration.fit_temperature(predictive, y, torch.ones(50)) <= 20


def test_noise_is_fitted_net_of_ignorance():
    means = torch.randn(200, 1, 1).double()
    predictive = likelihoods.Normal(1.0).predictive((means / means.std()).expand(-1, 3000, -1))
    y = torch.randn(3000) * (1 + 2**2) ** 0.5
    noise = calibration.fit_noise(predictive, torch.stack([y, y], -1), torch.ones(3000))
    assert noise.item() == pytest.approx(2, rel=0.05)
