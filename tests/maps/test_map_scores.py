"""Metrics, plots, abstention and detectors, on maps."""

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn
from torch.nn import functional

import dubio
from dubio import decisions, metrics, plots
from dubio.likelihoods import Bernoulli, Categorical, Normal

matplotlib.use("agg")
FEATURE_DETECTORS = [dubio.Detector, dubio.Mahalanobis, dubio.NearestNeighbours]


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


def test_scores_of_maps_are_those_of_their_pixels():
    logits, y = 3 * torch.randn(6, 3, 16, 16), torch.randint(3, (6, 16, 16))
    y[:, :4] = -100
    model = dubio.Model(nn.Identity(), Categorical())
    maps, rows = model.predict(logits), model.predict(logits.movedim(1, -1)[y >= 0])
    for score in (metrics.nll, metrics.brier, metrics.calibration_error):
        assert score(y, maps) == pytest.approx(score(y[y >= 0], rows))
    assert metrics.brier(y, maps.probs) == pytest.approx(metrics.brier(y, maps))
    sets = maps.probs > 0.3
    assert metrics.width(sets) == pytest.approx(float(sets.sum() / (6 * 256)))
    assert metrics.coverage(y, sets) == metrics.coverage(y[y >= 0], rows.probs > 0.3)
    assert metrics.coverage(y, sets.movedim(1, -1), axis=-1) == metrics.coverage(y, sets)
    first, rest = maps.total[:2], maps.total[2:] + 0.1
    for score in (metrics.auroc, metrics.false_alarm_rate):
        assert score(first, rest) == score(first.flatten(), rest.flatten())
    drawn = [
        plots.reliability(*own).lines[1].get_xydata() for own in ((y, maps), (y[y >= 0], rows))
    ]
    assert len(drawn[0]) == 10
    np.testing.assert_allclose(*drawn)


def test_abstention_on_maps_allows_for_pixels_that_err_together():
    rng = np.random.default_rng(0)

    def images(n):
        doubt = rng.random((n, 12, 12))
        return doubt, rng.random(doubt.shape) < 0.3 * doubt * rng.gamma(2, 0.5, (n, 1, 1))

    on_maps, on_pixels = np.transpose(
        [
            [decisions.abstention_threshold(*own, 0.1) for own in (maps, map(np.ravel, maps))]
            for maps in (images(75) for _ in range(200))
        ]
    )
    safe = 2 / 3  # The risk at a threshold is 0.15 times it.
    assert (on_maps > safe).mean() <= 0.05 < (on_pixels > safe).mean()
    assert np.median(on_maps) > 0.7 * safe


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli(), Normal("predicted")])
@pytest.mark.parametrize("shape", [(3, 8, 9), (1, 8, 9), (2, 5, 8, 9)])
def test_maps_shows_the_input_the_prediction_and_both_parts(likelihood, shape):
    head = (nn.Conv2d if len(shape) == 3 else nn.Conv3d)(shape[0], 4, 1)
    x = torch.randn(2, *shape)
    belief = dubio.mc_dropout(nn.Sequential(nn.Dropout(), head), likelihood).predict(x)
    for image in (x[0], x[:1], x[0].movedim(0, -1).numpy()):
        axes = plots.maps(image, belief[0])
        assert [ax.images[0].get_array().shape[:2] for ax in axes] == [(8, 9)] * 4
    assert plots.maps(x, belief).shape == (2, 4)
    if type(likelihood) is Categorical and len(shape) == 3:
        np.testing.assert_allclose(axes[3].images[0].get_array(), belief.epistemic[0], 1e-6)
    with pytest.raises(ValueError, match="for 2 image"):
        plots.maps(x[:1], belief)


def test_a_logit_score_is_the_mean_over_positions_that_are_attended_to():
    class Tagger(nn.Module):
        def forward(self, logits, attention_mask=None):
            return logits

    images, tokens = torch.randn(4, 3, 5, 6), torch.randn(4, 7, 3)
    doubt = 1 - images.double().softmax(1).amax(1)
    torch.testing.assert_close(dubio.MaxSoftmax(Tagger()).score_map(images), doubt)
    torch.testing.assert_close(dubio.MaxSoftmax().score(images), doubt.mean((1, 2)))
    padded = {"logits": tokens, "attention_mask": (torch.arange(7) < 5).expand(4, 7)}
    energy = -tokens[:, :5].double().logsumexp(-1).mean(1)
    torch.testing.assert_close(dubio.Energy(Tagger()).score(padded), energy)


@pytest.mark.parametrize("kind", FEATURE_DETECTORS)
def test_a_feature_detector_finds_the_strange_patch_and_its_image(kind, tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 12, 1), nn.ReLU(), nn.Conv2d(12, 3, 1))
    x = torch.rand(120, 3, 10, 10)
    detector = kind(network).fit(x[:100], network(x[:100]).argmax(1))
    strange = x[100:].clone()
    strange[:, 0, 2:6, 2:6] = -3
    assert metrics.auroc(detector.score(x[100:]), detector.score(strange)) > 0.99
    scores = detector.score_map(strange)
    assert metrics.auroc(scores[:, 6:], scores[:, 2:6, 2:6]) > 0.99
    detector.save(tmp_path / "file")
    assert dubio.load(tmp_path / "file", network=network).score_map(strange).equal(scores)
    with pytest.raises(ValueError, match="each pixel or token"):
        kind().fit(torch.randn(50, 3)).score_map(torch.randn(2, 3))


@pytest.mark.parametrize("kind", FEATURE_DETECTORS)
def test_a_detector_takes_token_labels_of_any_length_and_one_hot_labels(kind):
    network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
    loader = [(torch.randn(200, n, 3), torch.randint(-1, 3, (200, n))) for n in (4, 9)]
    detector, new = kind(network).fit(loader), torch.randn(20, 6, 3)
    assert detector.score_map(new).shape == (20, 6)
    assert metrics.auroc(detector.score(new), detector.score(new + 4)) > 0.95
    x, y = torch.randn(90, 3), torch.arange(90) % 3
    one_hot, plain = (kind(network).fit(x, own) for own in (functional.one_hot(y).float(), y))
    torch.testing.assert_close(one_hot.score(x), plain.score(x))


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_a_sentences_score_does_not_follow_its_padding(padding_idx):
    network = nn.Sequential(nn.Embedding(20, 6, padding_idx), nn.Linear(6, 3))
    tokens = torch.randint(1, 20, (100, 12)) * (torch.arange(12) < torch.randint(3, 13, (100, 1)))
    labels = (tokens % 3).masked_fill(tokens == 0, -100)
    detector = dubio.Detector(network).fit([(tokens, labels) if padding_idx is None else tokens])
    torch.testing.assert_close(
        detector.score(functional.pad(tokens, (0, 20))), detector.score(tokens)
    )
