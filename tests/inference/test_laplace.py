import pytest
import torch
from helpers import in_batches
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dubio
from dubio.likelihoods import Bernoulli, Categorical, Normal, StudentT
from dubio.likelihoods.moderation import with_mean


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


def trained_head(n_classes, n_features, n_rows, epochs):
    """A linear head trained by AdamW on Gaussian classes, its rows, and new rows."""
    centres = torch.randn(n_classes, n_features) * (20 / n_features) ** 0.5
    y = torch.randint(n_classes, (n_rows + 1000,))
    x = centres[y] * (0.4 if n_classes == 2 else 1) + torch.randn(len(y), n_features)
    network = nn.Linear(n_features, n_classes)
    optimizer = torch.optim.AdamW(network.parameters(), 0.003)
    loader = in_batches(x[:n_rows], y[:n_rows], 128)
    for rows, labels in loader * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(rows), labels).backward()
        optimizer.step()
    return network.requires_grad_(False), loader, x[n_rows:], y[n_rows:]


@pytest.mark.parametrize(
    "sizes", [(100, 256, 3000, 30), (100, 256, 3000, 3), (2, 300, 200, 8), (1000, 32, 2000, 10)]
)
def test_the_default_does_no_harm(sizes):
    network, loader, x, y = trained_head(*sizes)
    predictive = dubio.laplace(network, Categorical(), loader).predict(x[:500])
    logits, y = network(x[:500]), y[:500]
    assert predictive.probs.argmax(1).equal(logits.argmax(1))
    assert dubio.metrics.nll(y, predictive) < 1.02 * nn.functional.cross_entropy(logits, y)
    assert predictive.epistemic.mean() > 0.05 * predictive.total.mean()


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_a_given_prior_gives_the_gaussian_average_of_two_classes(link):
    network, x = nn.Linear(2, 1), 3 * torch.randn(6, 2)
    likelihood = Bernoulli(link)
    loader = [(torch.randn(12, 2), torch.arange(12) % 2)]
    model = dubio.laplace(network, likelihood, loader, prior_precision=1.0)
    exact = likelihood.predictive(model.outputs(x).draws(20_000))
    predictive = model.predict(x)
    torch.testing.assert_close(predictive.probs, exact.probs, atol=0.012, rtol=0)
    torch.testing.assert_close(predictive.epistemic, exact.epistemic, atol=0.005, rtol=0.05)


def test_confidence_stays_bounded_far_from_the_data():
    network, loader, x, _ = trained_head(2, 20, 300, 30)
    model = dubio.laplace(network, Categorical(), loader)
    far = model.predict(1000 * x)
    assert network(1000 * x).softmax(1).amax(1).mean() > 0.999
    assert far.probs.amax(1).mean() < 0.97
    assert far.epistemic.mean() > 3 * model.predict(x).epistemic.mean()


@given(st.integers(2, 40), st.floats(0, 30), st.integers(0, 5))
def test_opinions_average_exactly_to_the_probabilities(n_classes, spread, sweeps):
    log_probs = (10 * torch.randn(7, n_classes)).log_softmax(1)
    opinions = with_mean(spread * torch.randn(16, 7, n_classes), log_probs, sweeps)
    torch.testing.assert_close(opinions.softmax(-1).mean(0), log_probs.exp(), atol=1e-6, rtol=1e-4)


def test_fresh_rows_repair_an_overconfident_network_and_keep_its_classes():
    network, loader, x, y = trained_head(2, 300, 200, 8)
    network.weight *= 10
    network.bias *= 10
    model = dubio.laplace(network, Categorical(), loader)
    once = model.calibrate(x[:600], y[:600], temperature=True).predict(x[600:])
    logits = network(x[600:])
    assert once.probs.argmax(1).equal(logits.argmax(1))
    assert dubio.metrics.nll(y[600:], once) < 0.6 * nn.functional.cross_entropy(logits, y[600:])
    twice = model.calibrate(x[:600], y[:600], temperature=True).predict(x[600:])
    assert twice.probs.equal(once.probs)
