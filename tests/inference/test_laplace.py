import pytest
import torch
from torch import nn

import dubio
from dubio.likelihoods import Categorical, Normal, StudentT


def test_last_layer_laplace_is_all_weights_on_one_layer():
    network, (x, y) = nn.Linear(4, 3), (torch.randn(50, 4), torch.arange(50) % 3)
    for structure in ("full", "diagonal"):
        last, whole = (
            dubio.laplace(network, Categorical(), [(x, y)], weights=w, structure=structure)
            for w in ("last_layer", "all")
        )
        torch.testing.assert_close(
            last.outputs(x).variance, whole.outputs(x).variance, rtol=1e-3, atol=0
        )


def test_the_prior_and_noise_maximise_the_evidence():
    from sklearn.linear_model import BayesianRidge

    x = torch.randn(40, 5).double()
    y = x @ torch.randn(5).double() + torch.randn(40)
    peer = BayesianRidge(fit_intercept=False, tol=1e-9).fit(x.numpy(), y.numpy())
    network = nn.Linear(5, 1, bias=False).double()
    network.weight.data = torch.tensor(peer.coef_[None])
    model = dubio.laplace(network, Normal("learned"), [(x, y)])
    assert model.network.prior_precision.item() == pytest.approx(peer.lambda_, rel=1e-3)
    assert model.predict(x).std.numpy() == pytest.approx(
        peer.predict(x.numpy(), return_std=True)[1], rel=1e-3
    )


def test_laplace_refuses_a_network_that_ends_in_a_softmax():
    with pytest.raises(ValueError, match="softmax"):
        dubio.laplace(
            nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)),
            Categorical(),
            [(torch.randn(5, 2), torch.zeros(5))],
        )


@pytest.mark.parametrize("kind", [Normal, StudentT])
def test_laplace_finds_each_targets_noise(kind):
    network, x = nn.Linear(3, 2), torch.randn(2000, 3)
    y = network(x).detach() + torch.randn(2000, 2) * torch.tensor([0.1, 5.0])
    noise = dubio.laplace(network, kind("learned"), [(x, y)]).predict(x).aleatoric_std[0]
    assert noise.tolist() == pytest.approx([0.1, 5], rel=0.06 if kind is Normal else 0.25)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.memory(x)[0][:, -1])


def test_all_of_a_recurrent_networks_weights_add_doubt():
    network, x, y = Recurrent(), torch.randn(10, 4, 2), torch.randn(10)
    last, whole = (
        dubio.laplace(network, Normal(1.0), [(x, y)], weights=w, prior_precision=1).predict(x)
        for w in ("last_layer", "all")
    )
    assert (whole.epistemic >= last.epistemic).all()


def test_laplace_over_all_weights_keeps_the_row_axis_of_no_rows():
    x, y = torch.randn(20, 2), torch.arange(20) % 3
    model = dubio.laplace(nn.Linear(2, 3), Categorical(), [(x, y)], weights="all")
    assert model.predict(x[:0]).probs.shape == (0, 3)
