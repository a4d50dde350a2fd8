import pytest
import torch
from torch import nn

from dubio.nn import Members, stack


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(3, 3), nn.Linear(3, 2)

    def forward(self, x):
        return self.last(x + torch.relu(self.inner(x)))


@pytest.mark.parametrize(
    ("factory", "fused"),
    [
        (Residual, True),
        (lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), False),
        (lambda: nn.Sequential(nn.Linear(3, 4), nn.Softmax(1), nn.Linear(4, 2)), False),
    ],
)
def test_stacked_members_compute_what_each_network_does(factory, fused):
    networks, x = [factory() for _ in range(3)], torch.randn(7, 3)
    stacked = stack(networks)
    assert isinstance(stacked, Members) != fused
    torch.testing.assert_close(stacked(x), torch.stack([network(x) for network in networks]))
