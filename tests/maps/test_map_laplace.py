"""Laplace's method on convolution heads and per-token linear heads."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import dubio
from dubio.likelihoods import Bernoulli, Categorical, Normal


def as_rows(images):
    return images.movedim(1, -1).flatten(0, -2)


def twin_heads(n_in, n_out):
    convolution, linear = nn.Conv2d(n_in, n_out, 1), nn.Linear(n_in, n_out)
    convolution.weight.data = 3 * convolution.weight.data
    linear.weight.data, linear.bias.data = convolution.weight.data[..., 0, 0], convolution.bias.data
    return convolution, linear


def drawn(logits):
    return torch.distributions.Categorical(logits=logits.movedim(1, -1)).sample()


@pytest.mark.parametrize("weights", ["last_layer", "all"])
def test_a_per_token_head_is_bayesian_linear_regression(weights):
    x, head = torch.randn(40, 7, 3).double(), nn.Linear(3, 1).double()
    y = head(x)[..., 0].detach() + 0.5 * torch.randn(40, 7)
    y[:, 5:] = torch.nan
    model = dubio.laplace(head, Normal(0.5), [(x, y)], weights=weights, prior_precision=2.0)
    features = functional.pad(x, (0, 1), value=1)
    known = features[:, :5].flatten(0, 1)
    covariance = (known.T @ known / 0.25 + 2 * torch.eye(4)).inverse()
    expected = (features @ covariance * features).sum(-1)
    torch.testing.assert_close(model.predict(x).epistemic, expected)


@pytest.mark.parametrize("structure", ["full", "kron", "diagonal"])
@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli()], ids=["classes", "labels"])
def test_a_1x1_convolution_is_the_linear_layer_on_its_pixels(structure, likelihood):
    convolution, linear = twin_heads(4, 3)
    x, new = torch.randn(40, 4, 4, 4), 2 * torch.randn(5, 4, 6, 3)
    with torch.no_grad():
        is_label = isinstance(likelihood, Bernoulli)
        y = convolution(x).sigmoid().bernoulli() if is_label else drawn(convolution(x))
    rows = [(as_rows(x), as_rows(y) if is_label else y.flatten())]
    maps = dubio.laplace(convolution, likelihood, [(x, y)], structure=structure).predict(new)
    plain = dubio.laplace(linear, likelihood, rows, structure=structure).predict(as_rows(new))
    torch.testing.assert_close(as_rows(maps.probs), plain.probs, atol=1e-5, rtol=0)
    epistemic = as_rows(maps.epistemic) if is_label else maps.epistemic.flatten()
    # One is a closed form and the other a mean of draws.
    assert (epistemic / plain.epistemic).median() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("shape", [(40, 3, 6, 6), (40, 7, 3)])
@pytest.mark.parametrize("structure", ["full", "kron", "diagonal"])
def test_all_weights_of_a_lone_head_give_a_softmax_at_each_position(shape, structure):
    head, axis = (nn.Conv2d(3, 3, 1), 1) if len(shape) == 4 else (nn.Linear(3, 3), -1)
    x = torch.randn(shape)
    loader = [(x, drawn(head(x).detach().movedim(axis, 1)))]
    every, last = (
        dubio.laplace(head, Categorical(), loader, weights=own, structure=structure).predict(x)
        for own in ("all", "last_layer")
    )
    assert every.probs.shape == shape
    torch.testing.assert_close(every.probs, last.probs, atol=0.01, rtol=0)
    tolerance = 0.25 if structure == "kron" else 1e-3
    torch.testing.assert_close(every.epistemic, last.epistemic, rtol=tolerance, atol=1e-6)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        return x - 3 * self.noise(x)


HEADS = {
    "residual": (Denoiser, (2, 5, 5)),
    "3x3": (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), (2, 5, 5)),
    "strided": (lambda: nn.Conv2d(2, 1, 2, stride=2, bias=False), (2, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 2, 2, stride=2), (2, 3, 3)),
    "volume": (lambda: nn.Conv3d(2, 2, 1), (2, 3, 3, 3)),
    "signal": (lambda: nn.Conv1d(2, 2, 3, padding="same"), (2, 9)),
    "enlarged": (lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=2)), (2, 3, 3)),
}


@pytest.mark.parametrize(("build", "shape"), HEADS.values(), ids=HEADS)
def test_each_kind_of_head_matches_its_jacobian(build, shape):
    head, x = build().double(), torch.randn(30, *shape).double()
    y = head(x).detach() + torch.randn_like(head(x))
    last = dubio.laplace(head, Normal(1.0), [(x, y)], structure="full")
    every = dubio.laplace(head, Normal(1.0, axis=1), [(x, y)], weights="all")
    torch.testing.assert_close(last.predict(x).mean, head(x))
    torch.testing.assert_close(last.predict(x).epistemic, every.predict(x).epistemic)
    draws = last.sample_functions(x[:2], 2000, seed=0)
    torch.testing.assert_close(draws.var(0), last.predict(x[:2]).epistemic, rtol=0.15, atol=0)


class WithAuxiliaryHead(nn.Module):
    """Shaped as torchvision's segmentation networks are."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.other = (nn.Conv2d(3, 3, 1, stride) for stride in (2, 1, 1))

    def forward(self, x):
        features = self.body(x).relu()
        logits = functional.interpolate(self.head(features), x.shape[2:], mode="bilinear")
        return {"out": logits, "aux": self.other(features)}


def test_the_head_is_found_behind_upsampling_and_before_another(tmp_path):
    network, x = WithAuxiliaryHead(), torch.randn(30, 3, 8, 8)
    y = torch.randint(3, (30, 8, 8))
    y[:, 0] = 255
    model = dubio.laplace(network, Categorical(ignore_index=255), [(x, y)]).calibrate(x, y)
    assert model.network.layer == "head"
    assert model.predict(x).likeliest.equal(network(x)["out"].argmax(1))
    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", network=network)
    assert loaded.predict(x).log_prob(y).equal(model.predict(x).log_prob(y))
    assert loaded.predict_set(x).equal(model.predict_set(x))


def test_ignored_tokens_add_no_curvature():
    head, x, y = nn.Linear(3, 4), torch.randn(30, 8, 3), torch.randint(4, (30, 8))
    short = dubio.laplace(head, Categorical(), [(x[:, :5], y[:, :5])])
    y[:, 5:] = -100
    padded = dubio.laplace(head, Categorical(), [(x, y)])
    torch.testing.assert_close(padded.predict(x).epistemic, short.predict(x).epistemic)


def test_more_pixels_of_the_same_scene_are_not_more_evidence():
    head, x = twin_heads(4, 3)[0], torch.randn(100, 4, 4, 4)
    y = drawn(head(x).detach())
    large = [tuple(own.repeat_interleave(8, -1).repeat_interleave(8, -2) for own in (x, y))]
    small, large = (dubio.laplace(head, Categorical(), own) for own in ([(x, y)], large))
    ratio = large.predict(x).epistemic.mean() / small.predict(x).epistemic.mean()
    assert ratio == pytest.approx(1, abs=0.3)


def test_a_learned_noise_is_fitted_for_each_channel():
    network = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1))
    x, noise = torch.randn(50, 2, 8, 8), torch.tensor([0.1, 2.0])
    y = network(x).detach() + noise[:, None, None] * torch.randn(50, 2, 8, 8)
    belief = dubio.laplace(network, Normal("learned"), [(x, y)]).predict(x)
    torch.testing.assert_close(belief.aleatoric_std.mean((0, 2, 3)), noise, rtol=0.05, atol=0)


def test_a_network_that_memorised_its_few_tokens_is_widened():
    x, y = torch.randn(40, 3, 4), torch.randn(40, 3)
    network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(300):
        optimiser.zero_grad()
        functional.mse_loss(network(x)[..., 0], y).backward()
        optimiser.step()
    assert (network(x)[..., 0] - y).std() < 0.4
    belief = dubio.laplace(copy.deepcopy(network), Normal("learned"), [(x, y)]).predict(x)
    assert belief.std.mean() > 0.9
