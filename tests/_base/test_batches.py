import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubio
from dubio.likelihoods import Categorical, Normal


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.drop, self.head = nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 3)

    def forward(self, ids, mask):
        return self.head(self.drop((self.words(ids) * mask[..., None]).sum(1)))


class Paired(Masked):
    def forward(self, pair, verbose=False):
        return super().forward(*pair)


def tokens():
    return torch.randint(9, (40, 5)), torch.randint(2, (40, 5)), torch.randint(3, (40,))


@pytest.mark.parametrize("kind", [Masked, Paired])
@pytest.mark.parametrize("nested", [False, True])
def test_the_last_item_is_the_target_and_the_rest_are_arguments(kind, nested):
    network, (ids, mask, y) = kind(), tokens()
    rows = TensorDataset(ids, mask, y)
    loader = DataLoader([((a, b), c) for a, b, c in rows] if nested else rows, 16)
    model = dubio.Model(network, Categorical())
    dubio.fit(model, loader, epochs=2)
    expected = Masked.forward(network.eval(), ids, mask).softmax(1)
    for x in (loader, (ids, mask)):
        torch.testing.assert_close(model.predict(x).probs, expected)
    for build in (
        lambda data: dubio.laplace(network, Categorical(), data),
        lambda data: dubio.laplace(network, Categorical(), data, weights="all"),
        lambda data: dubio.mc_dropout(network, Categorical()),
    ):
        whole = build([((ids, mask), y)]).predict((ids, mask)).epistemic
        torch.testing.assert_close(
            build(loader).predict(loader).epistemic, whole, atol=1e-3, rtol=0
        )


def test_a_loader_has_no_targets_if_the_network_needs_every_item():
    network, (ids, mask, _) = Masked(), tokens()
    loader = DataLoader(TensorDataset(ids, mask), 16)
    for model in (dubio.mc_dropout(network, Categorical()), dubio.ensemble(Masked, Categorical())):
        expected = model.predict((ids, mask)).probs
        torch.testing.assert_close(model.predict(loader).probs, expected)
        torch.testing.assert_close(model.predict([ids, mask]).probs, expected)
    detector = dubio.Mahalanobis(network).fit(loader)
    torch.testing.assert_close(detector.score(loader), detector.score((ids, mask)))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.counts, self.head = nn.Embedding(9, 4), nn.Linear(5, 4), nn.Linear(4, 3)

    def forward(self, ids, counts):
        return self.head(self.words(ids).sum(1) + self.counts(counts))


def test_integer_features_become_floats_and_tokens_do_not():
    ids, counts, y = tokens()
    plain = nn.Sequential(nn.Dropout(), nn.LayerNorm(5), nn.Linear(5, 3))
    for network, whole, real in [
        (Mixed(), (ids, counts), (ids, counts.float())),
        (plain, ids, ids.float()),
    ]:
        dubio.fit(dubio.Model(network, Categorical()), whole, y, steps=2)
        for weights in ("last_layer", "all"):
            model = dubio.laplace(network, Categorical(), [(whole, y)], weights=weights)
            torch.testing.assert_close(model.predict(whole).probs, model.predict(real).probs)
    model = dubio.mc_dropout(plain, Categorical())
    torch.testing.assert_close(model.predict(ids).probs, model.predict(ids.float()).probs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_bounds_are_not_rounded_inward(dtype):
    line = nn.Linear(1, 1)
    line.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([300.0])})
    x = torch.randn(8000, 1)
    y = 300 + x[:, 0] + 0.3 * torch.randn(8000)
    model = dubio.Model(line.to(dtype), Normal(0.3)).calibrate(x[:4000], y[:4000])
    lower, upper = model.predict_interval(x[4000:], 0.9).T
    assert ((lower <= y[4000:]) & (y[4000:] <= upper)).float().mean() == pytest.approx(
        0.9, abs=0.02
    )
    widths = model.predict(x).credible_interval(0.9).diff()
    assert widths.numpy() == pytest.approx(2 * 1.6449 * 0.3, abs=1e-3)


@pytest.mark.parametrize("structure", ["full", "kron", "diagonal"])
@pytest.mark.parametrize("weights", ["last_layer", "all"])
def test_large_half_precision_activations_do_not_overflow(weights, structure):
    half = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)).half()
    x, y = (1000 * torch.randn(200, 3)).half(), torch.randn(200)
    options = {"weights": weights, "structure": structure, "prior_precision": 1e4}
    found, expected = (
        dubio.laplace(network, Normal(100.0), [(x, y)], **options).predict(x).epistemic_std
        for network in (half, copy.deepcopy(half).float())
    )
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.01)


def test_half_precision_channels_are_pooled_without_overflow():
    half = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(8, 2)
    ).half()
    x = (1000 * torch.randn(200, 1, 2, 2)).half()
    assert dubio.Mahalanobis(half).fit(x).score(x).isfinite().all()


def test_an_empty_loader_is_named():
    network = nn.Sequential(nn.Dropout(), nn.Linear(2, 1))
    model = dubio.Model(network, Normal("learned"))
    empty = DataLoader(TensorDataset(torch.empty(0, 2), torch.empty(0)))
    for use in (
        model.predict,
        model.calibrate,
        lambda loader: dubio.fit(model, loader),
        lambda loader: dubio.fisher_information(model, loader),
        lambda loader: dubio.laplace(network, Normal(1.0), loader, weights="all"),
        lambda loader: dubio.mc_dropout(network, Normal("learned"), loader=loader),
        dubio.Mahalanobis(network).fit,
        dubio.NearestNeighbours(network).fit,
        dubio.Energy(network).score,
    ):
        with pytest.raises(ValueError, match="the loader gives no batches"):
            use(empty)
    assert dubio.sharpness(model, torch.empty(0, 2)).shape == (0,)
