"""After `calibrate`, a new image misses at most its share of each class's pixels, on average."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import dubio
from dubio import metrics
from dubio.likelihoods import Bernoulli, Categorical, Normal


def scenes(n, size=6):
    """A rare class, and images that differ in how hard they are."""
    y = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), n * size**2, True).view(n, size, size)
    ease = 3 * torch.rand(n, 1, 1, 1)
    return ease * functional.one_hot(y, 3).movedim(-1, 1) + torch.randn(n, 3, size, size), y


def missed_shares(sets, y):
    is_class = functional.one_hot(y, 3).movedim(-1, 1).bool()
    return ((is_class & ~sets).sum((2, 3)) / is_class.sum((2, 3))).nanmean(0)


def classifier():
    return dubio.Model(nn.Identity(), Categorical())


def test_each_class_is_missed_at_most_its_share_over_many_calibrations():
    new, y = scenes(1000)
    found = [
        missed_shares(classifier().calibrate(*scenes(40)).predict_set(new), y) for _ in range(100)
    ]
    assert ((torch.stack(found).mean(0) > 0.06) & (torch.stack(found).mean(0) < 0.1)).all()


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
def test_the_threshold_is_the_least_that_the_bound_allows(level):
    logits, y = scenes(60)
    sets, probs = classifier().calibrate(logits, y).predict_set(logits, level), logits.softmax(1)
    for label in range(3):
        own = [p[mask] for p, mask in zip(probs[:, label], y == label, strict=True) if mask.any()]
        limits = torch.cat(own)
        losses = sum((pixels[:, None] < limits).double().mean(0) for pixels in own)
        exact = limits[(losses + 1) / (len(own) + 1) <= 1 - level + 1e-9].max()
        assert sets[:, label][probs[:, label] >= exact].all()
        assert not sets[:, label][probs[:, label] < exact**1.01].any()


def test_one_threshold_serves_every_position_and_size():
    model = classifier().calibrate([scenes(40, 6), scenes(35, 9)])
    new, y = scenes(500, 13)
    assert (missed_shares(model.predict_set(new), y) < 0.12).all()
    assert model.predict_set(new[..., 3:5, :2]).equal(model.predict_set(new)[..., 3:5, :2])


def test_too_few_images_for_a_level_are_reported():
    logits, y = scenes(75, 12)
    model = classifier().calibrate(logits + 3 * functional.one_hot(y).movedim(-1, 1), y)
    with pytest.warns(UserWarning, match="needs 99 calibration inputs.*0.987 is guaranteed"):
        assert metrics.width(model.predict_set(logits, 0.99)) < 2.5
    model.calibrate(logits, y.clamp(max=1))
    with pytest.warns(
        UserWarning, match="class 2 there were as few as 0, so nothing can be ruled out"
    ):
        assert model.predict_set(logits)[:, 2].all()


@pytest.mark.parametrize("sharpness", [1, 2])
def test_temperature_counts_pixels(sharpness):
    logits = 2 * torch.randn(20, 3, 48, 48)
    y = torch.distributions.Categorical(logits=logits.movedim(1, -1)).sample()
    model = classifier().calibrate(sharpness * logits, y, temperature=True)
    assert model.temperature == pytest.approx(sharpness, 0.02)


def test_a_rows_true_labels_are_missed_at_most_their_share():
    def rows(n):
        logits = 2 * torch.randn(n, 6) - 1
        return logits, (logits / 2).sigmoid().bernoulli()

    new, y = rows(3000)
    model = dubio.Model(nn.Identity(), Bernoulli())
    found = [metrics.coverage(y, model.calibrate(*rows(100)).predict_set(new)) for _ in range(100)]
    assert 0.9 < np.mean(found) < 0.92


@pytest.mark.parametrize("side", ["both", "lower", "upper"])
def test_intervals_cover_each_channels_share_of_pixels(side):
    def rows(n, size):
        x = torch.randn(n, 2, size, size)
        errors = torch.randn_like(x) + torch.randn(n, 1, 1, 1)
        return x, x + torch.tensor([0.2, 5.0])[:, None, None] * errors

    model = dubio.Model(nn.Identity(), Normal(1.0)).calibrate(*rows(1000, 4))
    x, y = rows(1000, 7)
    intervals = model.predict_interval(x, side=side)
    for channel in range(2):
        assert metrics.coverage(y[:, channel], intervals[:, channel]) == pytest.approx(
            0.9, abs=0.02
        )


def test_what_is_kept_does_not_grow_with_the_images():
    few, many = (classifier().calibrate(*scenes(n, 32)).conformal for n in (100, 400))
    assert len(many.scores) < 1.3 * len(few.scores) < 10_000


@pytest.mark.skipif(not os.environ.get("DUBIO_DOWNLOADS"), reason="set DUBIO_DOWNLOADS=1")
@pytest.mark.filterwarnings("ignore")
def test_a_pretrained_tagger_runs_with_padding():
    transformers = pytest.importorskip("transformers")
    network = transformers.AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER")
    tokenizer = transformers.AutoTokenizer.from_pretrained("dslim/bert-base-NER")
    tags = network.config.label2id
    people = ["Anna", "Peter", "Maria", "John", "Susan", "David"]
    places = ["Paris", "London", "Berlin", "Rome", "Madrid", "Vienna"]
    texts = [
        f"{who} {'often ' * n}visits {where}" for n, who in enumerate(people) for where in places
    ]

    def batch(texts):
        inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, length in enumerate(inputs["attention_mask"].sum(1)):
            labels[row, 1 : length - 1] = tags["O"]
            labels[row, 1], labels[row, length - 2] = tags["B-PER"], tags["B-LOC"]
        return inputs | {"labels": labels}

    model = dubio.laplace(network, Categorical(), [batch(texts[0::4]), batch(texts[1:20:4])])
    model.calibrate([batch(texts[2::4]), batch(texts[3:20:4])], temperature=True)
    new, alone = batch(texts[::7]), batch(texts[:1])
    y = new.pop("labels")
    del alone["labels"]
    belief = model.predict(new)
    assert metrics.nll(y, belief) < 0.1
    assert metrics.coverage(y, model.predict_set(new, 0.9)) > 0.7
    torch.testing.assert_close(
        belief.epistemic[:1, :5], model.predict(alone).epistemic, rtol=0.01, atol=1e-6
    )
