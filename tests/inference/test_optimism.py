import pytest
import torch
from torch import nn

import dubio
from dubio.likelihoods import LogNormal, Normal


def noisy_rows(n_rows):
    x = torch.randn(n_rows, 8)
    return x, x[:, 0] + x[:, 1].sin() + 0.5 * torch.randn(n_rows)


def trained(x, y, steps):
    network = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.02), nn.Linear(64, 1))
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        (network(x)[:, 0] - y).square().mean().backward()
        optimiser.step()
    return network


def with_dropout(network, likelihood, loader):
    return dubio.mc_dropout(network, likelihood, loader=loader)


def coverage(wrap, kind, steps):
    (x, y), (new_x, new_y) = noisy_rows(200), noisy_rows(2000)
    network = trained(x, y, steps)
    before = [weight.clone() for weight in network.parameters()]
    if kind is LogNormal:
        y, new_y = y.exp(), new_y.exp()
    low, high = wrap(network, kind("learned"), [(x, y)]).predict(new_x).credible_interval(0.9).T
    assert all(map(torch.equal, before, network.parameters()))
    return ((low < new_y) & (new_y < high)).float().mean()


@pytest.mark.parametrize(
    ("wrap", "kind", "steps"),
    [
        (dubio.laplace, Normal, 30),
        (dubio.laplace, Normal, 400),
        (dubio.laplace, LogNormal, 400),
        (with_dropout, Normal, 400),
    ],
)
def test_intervals_cover_new_rows_however_closely_the_network_fits(wrap, kind, steps):
    # One sample of 200 rows moves the coverage by a few points.
    assert 0.85 < sum(coverage(wrap, kind, steps) for _ in range(3)) / 3 < 0.95


def test_a_network_that_is_too_large_to_test_is_named():
    layers = nn.Conv2d(1, 64, 3), nn.Conv2d(64, 128, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(128, 1))
    with pytest.warns(UserWarning, match="memorised"):
        dubio.laplace(network, Normal("learned"), [(torch.randn(30, 1, 64, 64), torch.randn(30))])
