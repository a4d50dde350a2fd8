import pytest
import torch
from torch import nn

from dubio.nn import variational


@pytest.mark.filterwarnings("ignore:Using padding=.same. with even kernel")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (1, 2)])
def test_a_convolution_without_noise_is_torchs(padding, mode):
    plain = nn.Conv2d(2, 4, (2, 3), padding=padding, padding_mode=mode, dilation=(3, 2), groups=2)
    twin, x = variational(plain).eval(), torch.randn(3, 2, 7, 8)
    twin.posterior.log_std.data.fill_(-50)
    torch.testing.assert_close(twin(x), plain(x))


def test_a_layer_used_twice_stays_one_layer():
    shared = nn.Linear(2, 2)
    first, _, second = variational(nn.Sequential(shared, nn.Tanh(), shared))
    assert first is second
    assert not isinstance(first, nn.Linear)
