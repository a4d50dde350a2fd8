"""What every detector promises about its options, its threshold and its file."""

import copy

import pytest
import torch
from helpers import convolutional, stripes
from scipy.special import logsumexp, softmax
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubio

LEARNING = [dubio.Detector, dubio.Mahalanobis, dubio.NearestNeighbours]
OF_LOGITS = [dubio.Energy, dubio.MaxSoftmax]
ALL = LEARNING + OF_LOGITS


def test_the_temperature_is_used_and_saved(tmp_path):
    logits = torch.randn(9, 4).double().numpy()
    expected = [-2 * logsumexp(logits / 2, 1), 1 - softmax(logits / 2, 1).max(1)]
    for kind, scores in zip(OF_LOGITS, expected, strict=True):
        kind(temperature=2).save(tmp_path / "detector")
        assert dubio.load(tmp_path / "detector").score(logits).numpy() == pytest.approx(scores)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        *((kind, {"temprature": 2}, "temprature") for kind in ALL),
        *((kind, {"layers": "0"}, "layers") for kind in ALL),
        (dubio.Energy, {"temperature": 0}, "positive"),
        (dubio.NearestNeighbours, {"k": 0}, "k must be"),
        (dubio.Detector, {"max_rows": 1}, "max_rows must be"),
        (dubio.Detector, {"network": nn.Linear(2, 2), "layers": "head"}, "no layer 'head'"),
        (dubio.Detector, {"network": torch.zeros(9, 2)}, "Features go to fit"),
    ],
)
def test_an_option_that_cannot_be_used_is_refused(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(**options)


@pytest.mark.parametrize("kind", ALL)
def test_fitting_again_drops_the_threshold(kind):
    x = torch.randn(50, 3)
    detector = kind().fit(x).calibrate(x).fit(2 * x)
    with pytest.raises(RuntimeError, match="call calibrate"):
        detector.flag(x)


@pytest.mark.parametrize("kind", LEARNING)
def test_bad_data_is_named(kind):
    x = torch.randn(50, 3)
    empty = DataLoader(TensorDataset(x[:0]))
    for arguments, message in [
        ([empty], "no batches"),
        ([x[:0]], "no rows"),
        ([x, torch.zeros(49)], "50 rows, and y has 49"),
        ([x.log()], "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            kind().fit(*arguments)
    for rows, message in [(empty, "no batches"), (x[:, :2], "fitted on 3 features; got 2")]:
        with pytest.raises(ValueError, match=message):
            kind().fit(x).score(rows)


@pytest.mark.parametrize("kind", OF_LOGITS)
@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.Sigmoid()])
def test_probabilities_are_not_read_as_logits(kind, ending):
    with pytest.raises(ValueError, match=f"ends in a {type(ending).__name__.lower()}"):
        kind(nn.Sequential(nn.Linear(3, 2), ending)).score(torch.randn(5, 3))


@pytest.mark.parametrize("kind", ALL)
def test_integer_features_and_inference_mode(kind):
    x, y = torch.randint(9, (200, 40)), torch.arange(200) % 2
    expected = kind().fit(x.double(), y).score(x.double())
    with torch.inference_mode():
        torch.testing.assert_close(kind().fit(x.clone(), y.clone()).score(x), expected)


@pytest.mark.parametrize(
    "kind",
    [
        dubio.Mahalanobis,
        *OF_LOGITS,
        dubio.Detector,
        dubio.NearestNeighbours,
    ],
)
def test_a_float64_default(kind):
    x, y = torch.randn(200, 40), torch.arange(200) % 2
    expected = kind().fit(x, y).score(x)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(kind().fit(x, y).score(x), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", ALL)
def test_a_file_knows_its_network(kind, trained, tmp_path):
    x, y = stripes(100)
    detector = kind(trained).fit(x, y)
    detector.save(tmp_path / "detector")
    assert dubio.load(tmp_path / "detector", network=trained).score(x).equal(detector.score(x))
    for change in (torch.float64, torch.float16, torch.bfloat16):
        dubio.load(tmp_path / "detector", network=copy.deepcopy(trained).to(change))
    reordered = copy.deepcopy(trained).to(memory_format=torch.channels_last)
    dubio.load(tmp_path / "detector", network=reordered)
    tuned = copy.deepcopy(trained)
    tuned[-1].weight.data += 0.003
    for other in (convolutional(), tuned, nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="not the network that the detector was saved with"):
            dubio.load(tmp_path / "detector", network=other)


@pytest.mark.parametrize("kind", LEARNING)
def test_a_file_takes_its_network_with_or_without_a_wrapper(kind, trained, tmp_path):
    x, y = stripes(100)
    networks = [trained, nn.DataParallel(trained)]
    for fitted_on, loaded_with in (networks, networks[::-1]):
        detector = kind(fitted_on).fit(x, y)
        detector.save(tmp_path / "detector")
        loaded = dubio.load(tmp_path / "detector", network=loaded_with)
        torch.testing.assert_close(loaded.score(x), detector.score(x))
