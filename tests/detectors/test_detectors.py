import numpy as np
import pytest
import torch
from helpers import in_batches, stripes
from sklearn.covariance import EmpiricalCovariance
from torch import nn

import dubio
from dubio import metrics
from dubio.likelihoods import Normal


def test_mahalanobis_matches_scikit_learn():
    y = torch.arange(600) % 2
    x = (torch.randn(600, 3) @ torch.randn(3, 3) + 5 * y[:, None]).double() + 1e6
    means = torch.stack([x[y == k].mean(0) for k in (0, 1)])
    shared = EmpiricalCovariance(assume_centered=True).fit((x - means[y]).numpy())
    expected = np.min([shared.mahalanobis((x - mean).numpy()) for mean in means], 0)
    background = EmpiricalCovariance().fit(x.numpy()).mahalanobis(x.numpy())
    for relative in (False, True):
        scores = dubio.Mahalanobis(shrinkage=0, relative=relative).fit(x.numpy(), y).score(x)
        assert scores.numpy() == pytest.approx(expected - relative * background, abs=0.02)


def test_mahalanobis_with_dead_and_copied_features():
    x = torch.randn(40, 128)
    x[:, :9], x[:, 10] = 0, x[:, 11]
    detector, moved = dubio.Mahalanobis().fit(x), x.clone()
    moved[:, 0] = 15
    assert detector.score(moved).min() > detector.score(x).max()


@pytest.mark.parametrize(
    "build",
    [
        dubio.Detector,
        dubio.Mahalanobis,
        lambda network: dubio.Mahalanobis(network, layers=["2", "5"], perturbation=0.002),
        lambda network: dubio.NearestNeighbours(network, normalise=False, max_rows=100),
        dubio.Energy,
        dubio.MaxSoftmax,
    ],
)
def test_detectors_hold_their_false_alarm_rate_and_load(build, trained, tmp_path):
    detector = build(trained).fit(in_batches(*stripes(300))).calibrate(stripes(1500)[0], 0.1)
    detector.save(tmp_path / "detector")
    loaded, usual = dubio.load(tmp_path / "detector", network=trained), stripes(1500)[0]
    assert loaded.flag(usual).float().mean().item() == pytest.approx(0.1, abs=0.035)
    assert metrics.auroc(loaded.score(usual), loaded.score(torch.randn(200, 1, 6, 6))) > 0.8


def test_detection_metrics():
    assert metrics.auroc([0, 2], [1, 3]) == 0.75
    assert metrics.false_alarm_rate(np.arange(100), np.arange(50, 150)) == 0.45


def test_sharpness_of_a_line():
    model = dubio.Model(nn.Linear(3, 1, bias=False), Normal(1.0))
    x = torch.randn(6, 3)
    y = torch.randn(6)
    error, reach = (model.predict(x).mean - y).abs(), 0.1 * x.norm(dim=1)
    torch.testing.assert_close(dubio.sharpness(model, x, y, rho=0.1), error * reach + reach**2 / 2)
    torch.testing.assert_close(dubio.sharpness(model, x, rho=0.1), reach + reach**2 / 2)
    overall = dubio.sharpness(model, x[:1], y[:1], overall=True)
    torch.testing.assert_close(overall, dubio.sharpness(model, x, y)[0])
