"""Pixels, voxels, tokens and labels go through the same likelihoods as plain rows."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import dubio
from dubio import metrics
from dubio.likelihoods import Bernoulli, Categorical, Normal, NormalMixture, Poisson
from dubio.nn import Conv2dVariational
from dubio.predictive import joining

LAYOUTS = {
    "image": ((5, 3, 4, 6), None, 1),
    "volume": ((5, 3, 2, 4, 6), None, 1),
    "tokens": ((5, 7, 3), None, -1),
    "signal": ((5, 3, 7), 1, 1),
    "channels last": ((5, 4, 6, 3), -1, -1),
}


@pytest.mark.parametrize(("shape", "declared", "axis"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("ignored", [-100, 255])
def test_the_loss_is_torchs_cross_entropy(shape, declared, axis, ignored):
    logits = torch.randn(shape)
    y = torch.randint(3, logits.sum(axis).shape)
    y[torch.rand(y.shape) < 0.3] = ignored
    model = dubio.Model(nn.Identity(), Categorical(axis=declared, ignore_index=ignored))
    each = functional.cross_entropy(
        logits.movedim(axis, 1), y, ignore_index=ignored, reduction="none"
    )
    belief = model.predict(logits)
    torch.testing.assert_close(belief.probs, logits.softmax(axis))
    torch.testing.assert_close(belief.log_prob(y), -each.flatten(1).sum(1))
    torch.testing.assert_close(model.loss(logits, y, 5), each.sum() / 5)
    assert metrics.nll(y, belief) == pytest.approx(float(each[y != ignored].mean()), 1e-5)


def test_a_mask_may_have_a_channel_or_be_one_hot_or_bytes():
    logits, y = torch.randn(4, 3, 5, 5), torch.randint(3, (4, 5, 5))
    model = dubio.Model(nn.Identity(), Categorical())
    for same in (y[:, None], functional.one_hot(y).movedim(-1, 1), y.byte()):
        assert model.loss(logits, same, 4) == model.loss(logits, y, 4)
        assert metrics.nll(same, model.predict(logits)) == metrics.nll(y, model.predict(logits))


def test_rows_may_be_ignored_too():
    logits, y = torch.randn(200, 3), torch.randint(3, (200,))
    model = dubio.Model(nn.Identity(), Categorical())
    expected = model.calibrate(logits[:150], y[:150], temperature=True).predict_set(logits)
    y[150:] = -100
    model.temperature = 1.0
    assert model.calibrate(logits, y, temperature=True).predict_set(logits).equal(expected)


def test_an_unnamed_mask_value_and_a_wrong_axis_are_named():
    x, y = torch.randn(4, 2, 5, 5), torch.full((4, 5, 5), 255)
    with pytest.raises(ValueError, match=r"got 255.*ignore_index"):
        dubio.fit(dubio.Model(nn.Conv2d(2, 3, 1), Categorical()), x, y, steps=1)
    with pytest.raises(ValueError, match=r"got 255.*ignore_index"):
        dubio.laplace(nn.Conv2d(2, 3, 1), Categorical(), [(x, y)])
    with pytest.raises(ValueError, match="pass axis=1"):
        dubio.Model(nn.Conv1d(2, 3, 1), Categorical()).predict(torch.randn(4, 2, 9))
    with pytest.raises(ValueError, match="pass axis=1"):
        dubio.Model(nn.Identity(), Categorical()).loss(torch.randn(4, 3, 9), torch.ones(4, 9), 4)


def test_several_labels_are_refused_by_categorical_and_read_by_bernoulli():
    x, y = torch.randn(40, 2), torch.randint(2, (40, 3)).float()
    network = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=r"Bernoulli\(\)"):
        dubio.laplace(network, Categorical(), [(x, y)])
    with pytest.raises(ValueError, match=r"Bernoulli\(\)"):
        dubio.fit(dubio.Model(network, Categorical()), x, y, steps=1)
    belief = dubio.Model(network, Bernoulli()).predict(x)
    torch.testing.assert_close(belief.probs, network(x).sigmoid())
    loss = functional.binary_cross_entropy_with_logits(network(x), y).item()
    assert metrics.nll(y, belief) == pytest.approx(loss, 1e-5)
    squares = (belief.probs - y).square().mean().item()
    assert metrics.brier(y, belief) == pytest.approx(squares, 1e-5)
    assert metrics.brier(y, belief.probs) == pytest.approx(squares, 1e-5)


def perceptron():
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Dropout(0.05), nn.Linear(16, 3))


@pytest.mark.parametrize("method", ["ensemble", "dropout", "laplace", "all weights", "variational"])
def test_every_method_learns_several_labels(method):
    x = torch.randn(900, 3)
    truth = (3 * x).sigmoid()
    y = truth.bernoulli()
    if method == "ensemble":
        model = dubio.ensemble(perceptron, Bernoulli(), members=3)
    else:
        network = dubio.nn.variational(perceptron()) if method == "variational" else perceptron()
        model = dubio.Model(network, Bernoulli())
    dubio.fit(model, x[:500], y[:500], steps=120)
    if method == "dropout":
        model = dubio.mc_dropout(model.network, Bernoulli())
    elif method in ("laplace", "all weights"):
        weights = "all" if method == "all weights" else "last_layer"
        model = dubio.laplace(model.network, Bernoulli(), [(x[:500], y[:500])], weights=weights)
    belief = model.calibrate(x[500:], y[500:], temperature=True).predict(x)
    assert (belief.probs - truth).abs().mean() < 0.07
    assert belief.epistemic.shape == belief.aleatoric.shape == y.shape
    assert (belief.epistemic > 0).all()
    torch.testing.assert_close(belief.members.mean(0), belief.probs, atol=1e-4, rtol=0)
    assert metrics.coverage(y[500:], model.predict_set(x[500:])) == pytest.approx(0.9, abs=0.02)


def test_a_map_of_several_labels_keeps_the_networks_shape():
    x, y = torch.randn(30, 2, 4, 5), torch.randint(2, (30, 3, 4, 5))
    network = nn.Conv2d(2, 3, 1)
    model = dubio.laplace(network, Bernoulli(), [(x, y)]).calibrate(x, y, temperature=True)
    belief = model.predict(x)
    assert (belief.probs > 0.5).equal(network(x) > 0)
    assert belief.epistemic.shape == y.shape
    sets = model.predict_set(x)
    assert all(0.9 <= metrics.coverage(y[:, k], sets[:, k]) < 0.96 for k in range(3))


@pytest.mark.parametrize(
    ("likelihood", "width"), [(Normal("predicted"), 4), (NormalMixture(2), 12), (Poisson(), 2)]
)
def test_a_map_of_numbers_is_its_pixels_as_rows(likelihood, width):
    output, y = torch.randn(3, width, 4, 1), torch.randint(4, (3, 2, 4, 1)).float()
    model = dubio.Model(nn.Identity(), likelihood)
    maps, rows = model.predict(output), model.predict(output.movedim(1, -1).flatten(0, 2))
    for name in ("mean", "aleatoric"):
        torch.testing.assert_close(
            getattr(maps, name).movedim(1, -1).flatten(0, 2), getattr(rows, name)
        )
    assert metrics.crps(y, maps) == pytest.approx(
        metrics.crps(y.movedim(1, -1).flatten(0, 2), rows)
    )


def test_nan_marks_a_pixel_without_a_number():
    x = torch.randn(64, 1, 6, 6)
    y = 2 * x[:, 0] + 0.3 * torch.randn(64, 6, 6)
    y[torch.rand(y.shape) < 0.4] = torch.nan
    model = dubio.Model(Conv2dVariational(1, 2, 1), Normal("predicted"))
    dubio.fit(model, x, y, steps=300)
    belief = model.calibrate(x, y).predict(x)
    assert (belief.mean - 2 * x).abs().mean() < 0.05
    assert metrics.nll(y, belief) == pytest.approx(0.215, abs=0.07)
    assert metrics.calibration_error(y, belief) < 0.03
    assert 0.9 <= metrics.coverage(y, model.predict_interval(x)) < 0.93


def sentences(lengths):
    return [(torch.randn(length, 3), torch.randint(3, (length,))) for length in lengths]


def test_batches_may_differ_in_length():
    loader = DataLoader(sentences([4, 9, 6] * 30))
    model = dubio.laplace(nn.Linear(3, 3), Categorical(), loader).calibrate(
        loader, temperature=True
    )
    probs, sets = model.predict(loader).probs, model.predict_set(loader)
    x = loader.dataset[0][0][None]
    torch.testing.assert_close(probs[:1, :4], model.predict(x).probs)
    assert probs[0, 4:].isnan().all()
    assert sets[:1, :4].equal(model.predict_set(x))
    y = nn.utils.rnn.pad_sequence([y for _, y in loader.dataset], True, -100)
    assert 0.9 <= metrics.coverage(y, sets) < 0.96
    assert metrics.nll(y, model.predict(loader)) == pytest.approx(1.1, abs=0.05)


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli(), Normal("predicted")])
def test_many_maps_merge_their_opinions_and_keep_their_answers(likelihood):
    network = nn.Sequential(nn.Conv2d(1, 8, 1), nn.Dropout(0.3), nn.Conv2d(8, 4, 1))
    model, x = dubio.mc_dropout(network, likelihood), torch.randn(6, 1, 5, 5)
    whole = model.predict(x)
    with mock.patch.object(joining, "_MAX_KEPT_BYTES", 30_000):
        merged = model.predict(x, batch_size=1)
    assert (whole.n_opinions, merged.n_opinions) == (30, 1)
    for name in ("aleatoric", "epistemic", "mean" if isinstance(likelihood, Normal) else "probs"):
        torch.testing.assert_close(getattr(merged, name), getattr(whole, name))
    with pytest.raises(ValueError, match="sample_functions"):
        _ = merged.members


def test_large_images_go_through_the_network_a_few_at_a_time():
    network, sizes = nn.Conv2d(1, 2, 1), []
    network.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    x = torch.randn(12, 1, 256, 256)
    model = dubio.laplace(network, Categorical(), [(x, x[:, 0] > 0)])
    model.calibrate(x, x[:, 0] > 0).predict(x)
    assert max(sizes) == 2


def test_an_image_without_an_axis_of_rows_is_refused():
    network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Dropout(), nn.Conv2d(3, 3, 1))
    x, y = torch.randn(9, 3, 8, 8), torch.randint(3, (9, 8, 8))
    for answer in (
        dubio.mc_dropout(network, Categorical()).predict,
        dubio.laplace(network, Categorical(), [(x, y)]).predict,
        dubio.MaxSoftmax(network).score,
    ):
        with pytest.raises(ValueError, match=r"pass x\[None\]"):
            answer(x[0])
    grey = nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 3, 1))
    assert dubio.Model(grey, Categorical()).predict(x[:1, 0]).probs.shape == (1, 3, 8, 8)


def test_a_list_of_batches_serves_as_a_loader():
    batches = [(torch.randn(2, 1, n, n), torch.zeros(2, n, n)) for n in (3, 4)]
    model = dubio.Model(nn.Conv2d(1, 2, 1), Categorical())
    likeliest = model.predict(batches).likeliest
    assert likeliest[2:].equal(model.predict(batches[1][0]).likeliest)
    assert (likeliest[:2, 3] == -1).all()
