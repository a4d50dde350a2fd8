import pytest
import torch

from dubio import ClassPredictive, likelihoods
from dubio.calibration import rescaling


def test_temperature_undoes_overconfidence():
    logits = torch.randn(1, 6000, 4)
    y = logits[0].softmax(1).multinomial(1)[:, 0]
    fitted = rescaling.fit_temperature(ClassPredictive(3 * logits), y, torch.ones(6000))
    assert fitted == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize("sign", [1, -1])
def test_temperature_is_finite_when_always_right_or_wrong(sign):
    y = torch.arange(50) % 2
    predictive = likelihoods.Categorical().predictive(sign * (4.0 * y - 2)[None, :, None])
    assert 0.05 < rescaling.fit_temperature(predictive, y, torch.ones(50)) <= 20


def test_noise_is_fitted_net_of_ignorance():
    means = torch.randn(200, 1, 1).double()
    predictive = likelihoods.Normal(1.0).predictive((means / means.std()).expand(-1, 3000, -1))
    y = torch.randn(3000) * (1 + 2**2) ** 0.5
    noise = rescaling.fit_noise(predictive, torch.stack([y, y], -1), torch.ones(3000))
    assert noise.item() == pytest.approx(2, rel=0.05)
