import numpy as np
import pytest
import torch
from torch import nn

import dubio
from dubio.metrics import auroc


def test_one_feature_in_other_units_hides_nothing():
    x, usual, strange = torch.randn(2000, 20), torch.randn(1000, 20), torch.randn(1000, 20) + 1.5
    units = torch.tensor([1e4] + [1.0] * 19)
    detector = dubio.Mahalanobis().fit(x * units)
    assert auroc(detector.score(usual * units), detector.score(strange * units)) > 0.996


def test_shrinkage_moves_each_correlation_toward_zero():
    y = np.arange(400) % 2
    x = (torch.randn(400, 4) @ torch.randn(4, 4)).double().numpy() + 3 * y[:, None]
    means = np.stack([x[y == label].mean(0) for label in (0, 1)])
    within, overall = np.cov((x - means[y]).T, bias=True), np.cov(x.T, bias=True)

    def distance(mean, covariance):
        shrunk = 0.7 * covariance + 0.3 * np.diag(np.diag(within))
        return ((x - mean) @ np.linalg.inv(shrunk) * (x - mean)).sum(1)

    nearest = np.min([distance(mean, within) for mean in means], 0)
    for relative, expected in [(False, nearest), (True, nearest - distance(x.mean(0), overall))]:
        scores = dubio.Mahalanobis(shrinkage=0.3, relative=relative).fit(x, y).score(x)
        assert scores.numpy() == pytest.approx(expected, abs=1e-8)


def test_the_relative_distance_with_about_as_many_features_as_rows():
    """Two automatic shrinkages put this below chance. A quarter of 2,048 features, for speed."""
    means, y = 0.5 * torch.randn(10, 512), torch.arange(625) % 10
    x, usual = (means[y] + torch.randn(625, 512) for _ in range(2))
    strange = 0.8 * means[y] + 1.05 * torch.randn(625, 512)

    def separation(shrinkage):
        detector = dubio.Mahalanobis(relative=True, shrinkage=shrinkage).fit(x, y)
        return auroc(detector.score(usual), detector.score(strange))

    assert separation(None) > max(separation(0.1), separation(0.5), 0.8) - 0.01


def test_the_default_finds_short_features_and_still_finds_long_ones():
    means, y = 2 * torch.randn(5, 64).relu(), torch.arange(1500) % 5
    x, usual = (means[y] + torch.randn(1500, 64) for _ in range(2))
    short = 0.5 * (means[y] + 1.3 * torch.randn(1500, 64))
    head = nn.Linear(64, 5)
    default = dubio.Mahalanobis(head).fit(x, y)
    plain = dubio.Mahalanobis(head, relative=False).fit(x, y)
    assert auroc(plain.score(usual), plain.score(short)) < 0.5
    assert auroc(default.score(usual), default.score(short)) > 0.95
    assert auroc(default.score(usual), default.score(3 * usual)) > 0.99


@pytest.mark.parametrize("kind", [dubio.Mahalanobis, dubio.Detector])
def test_half_precision_with_large_activations(kind):
    network = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    )
    x = 2000 * torch.randn(300, 1, 6, 6)
    expected = kind(network).fit(x, torch.arange(300) % 2).score(x)
    found = kind(network.half()).fit(x, torch.arange(300) % 2).score(x)
    assert (found - expected).abs().median() < 0.02


def test_the_relative_distance_needs_classes():
    with pytest.raises(ValueError, match="needs labels"):
        dubio.Mahalanobis(relative=True).fit(torch.randn(50, 3))
