"""`Detector`, on each kind of network and data that it promises to take."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import in_batches, stripes
from pretend_device import second_device
from torch import nn

import dubio
from dubio.detectors.reading.training_rows import Reservoir
from dubio.metrics import auroc


def clusters(n_rows, n_classes, width, spread=1.0):
    """Rows, their labels, new rows, and rows of classes that were never seen."""
    means, y = spread * torch.randn(n_classes, width), torch.arange(n_rows) % n_classes
    new = means[torch.randint(n_classes, [400])] + torch.randn(400, width)
    strange = spread * torch.randn(400, width) + torch.randn(400, width)
    return means[y] + torch.randn(n_rows, width), y, new, strange


def nearest_mean_head(x, y):
    means = torch.stack([x[y == label].mean(0) for label in y.unique()])
    head = nn.Linear(x.shape[1], len(means))
    head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    return head


def separation(detector, usual, strange):
    return auroc(detector.score(usual), detector.score(strange))


@pytest.mark.parametrize(("n_rows", "n_classes"), [(40, 2), (1000, 2), (5000, 1000)])
@pytest.mark.parametrize("labelled", [True, False])
def test_it_finds_unseen_classes(n_rows, n_classes, labelled):
    x, y, new, strange = clusters(n_rows, n_classes, 64, spread=1.5)
    loader = in_batches(x, y, 100) if labelled else x.split(100)
    detector = dubio.Detector(nearest_mean_head(x, y)).fit(iter(loader))
    assert separation(detector, new, strange) > 0.99


@pytest.mark.parametrize("width", [1, 2, 8, 64])
@pytest.mark.parametrize("labelled", [True, False])
def test_it_finds_far_rows_of_an_array(width, labelled):
    x, y, new, _ = clusters(600, 3, width)
    detector = dubio.Detector().fit(x.numpy(), y.numpy() if labelled else None)
    assert separation(detector, new, new + 10) > 0.99


@pytest.mark.parametrize("kind", [dubio.Detector, dubio.Mahalanobis])
@pytest.mark.parametrize("factor", [4, 1000, -1000])
def test_inputs_far_beyond_their_class_are_strange(kind, factor):
    x, y, new, _ = clusters(1000, 5, 64)
    detector = kind(nearest_mean_head(x, y)).fit(x, y)
    assert separation(detector, new, factor * new) > 0.999


def test_scores_of_new_rows_are_standard_where_the_features_outnumber_the_rows():
    x, y, new, _ = clusters(200, 4, 300)
    scores = dubio.Detector().fit(x, y).score(new)
    assert abs(scores.median()) < 1
    assert 0.6 < scores.std() < 1.6
    assert scores.quantile(0.99) < 4


def test_a_network_that_learned_its_rows_by_heart_does_not_find_all_new_ones_strange():
    x, y, new, _ = clusters(300, 3, 20, spread=0.5)
    network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
    assert loss < 1e-3
    scores = dubio.Detector(network).fit(x, y).score(new)
    assert abs(scores.median()) < 1
    assert scores.quantile(0.9) < 4


@pytest.mark.parametrize("kind", [dubio.Detector, dubio.Mahalanobis])
@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("with_network", [True, False])
def test_no_score_depends_on_a_features_units(kind, width, with_network):
    x, y, new, _ = clusters(300, 3, width)
    x, new = x.double(), new.double()
    found = []
    for units in (torch.ones(width), 10 ** (8 * torch.rand(width) - 4)):
        head = nearest_mean_head(x, y).double()
        head.weight.data /= units
        found.append(kind(head if with_network else None).fit(x * units, y).score(new * units))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_a_regressions_targets_are_not_classes(n_outputs):
    network = nn.Sequential(nn.Linear(4, 48), nn.SiLU(), nn.Linear(48, n_outputs))
    x, new = torch.randn(500, 4), torch.randn(300, 4)
    prices = 2e9 + 1e6 * x[:, 0]
    targets = [x[:, 0], x[:, :1], x[:, :2], prices.long(), (3 * x[:, 0]).round()]
    detectors = [dubio.Detector(network).fit(in_batches(x, y)) for y in targets]
    assert separation(detectors[0], new, new + 3) > 0.99
    for detector in detectors[1:]:
        torch.testing.assert_close(detector.score(new), detectors[0].score(new))


def test_one_logit_one_hot_labels_and_a_softmax_change_nothing():
    x, y, new, _ = clusters(300, 2, 40)
    head, lone = nearest_mean_head(x, y), nn.Linear(40, 1)
    lone.load_state_dict({name: value.diff(dim=0) for name, value in head.state_dict().items()})
    expected = dubio.Detector(head).fit(x, y).score(new)
    for network, labels in [
        (lone, y.float()),
        (head, nn.functional.one_hot(y)),
        (nn.Sequential(head, nn.Softmax(1)), y),
    ]:
        found = dubio.Detector(network).fit(x, labels).score(new)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_batch_size_changes_nothing(trained):
    x, y = stripes(300)
    small, large = (dubio.Detector(trained).fit(in_batches(x, y, size)) for size in (7, 300))
    torch.testing.assert_close(small.score(x[:3]), large.score(x)[:3], rtol=1e-3, atol=1e-3)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(40, 32), nn.Linear(32, 2)

    def forward(self, input_ids, attention_mask):
        vectors = self.words(input_ids) * attention_mask[..., None]
        return {"logits": self.head(vectors.sum(1) / attention_mask.sum(1, keepdim=True))}


@pytest.mark.parametrize("layers", [None, "words"])
def test_dict_batches_of_any_length(layers):
    def sentences(length, low, high):
        ids = torch.randint(low, high, (100, length))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    loader = [sentences(n, 0, 20) | {"labels": torch.arange(100) % 2} for n in (6, 8, 7)]
    detector = dubio.Detector(Text(), layers=layers).fit(loader)
    assert separation(detector, sentences(7, 0, 20), sentences(7, 20, 40)) > 0.99


def test_three_rows_or_copies_of_one_are_enough():
    for x in (torch.randn(3, 40), torch.ones(50, 40)):
        detector = dubio.Detector().fit(x)
        assert detector.score(x + 30).min() > detector.score(x).max()
    with pytest.raises(ValueError, match="at least 3 rows; got 2"):
        dubio.Detector().fit(torch.randn(2, 4))


def test_threads_share_a_detector(trained):
    detector = dubio.Detector(trained).fit(*stripes(300))
    inputs = [stripes(20 + n)[0] for n in range(100)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(detector.score, inputs))
    torch.testing.assert_close(found, [detector.score(x) for x in inputs])


@pytest.mark.parametrize("kind", [dubio.Detector, dubio.Mahalanobis])
def test_a_network_on_another_device(kind, tmp_path):
    x, y, new, _ = clusters(300, 3, 40)
    head = nearest_mean_head(x, y)
    options = {"max_rows": 100} if kind is dubio.Detector else {}
    expected = kind(head, **options).fit(x, y).score(new)
    with second_device() as device:
        detector = kind(head.to(device), **options).fit(x, y)
        detector.save(tmp_path / "detector")
        for scorer in (detector, dubio.load(tmp_path / "detector", network=head)):
            torch.testing.assert_close(scorer.score(new).cpu(), expected, rtol=1e-3, atol=1e-3)


def test_the_kept_rows_are_a_uniform_sample():
    reservoir = Reservoir(2000)
    for rows in torch.arange(20_000).split(1500):
        reservoir.add([rows, -rows])
    rows, twins = reservoir.sample()
    assert rows.equal(-twins)
    assert len(rows.unique()) == 2000
    assert (rows // 4000).bincount().tolist() == pytest.approx([400] * 5, abs=55)


SHARDS = """
import os, sys, torch, dubio
rank = int(os.environ["RANK"])
x, y, new, head = torch.load(sys.argv[1], weights_only=False)
own = (y == 0) if rank == 0 else (y > 0)
scores = dubio.Detector(head).fit([(x[own], y[own])]).score(new)
torch.save(scores, f"{sys.argv[1]}.{rank}")
"""


def test_two_processes_with_other_classes_match_one(tmp_path):
    x, y, new, _ = clusters(300, 3, 40)
    x, y = x[y.argsort()], y.sort().values
    head = nearest_mean_head(x, y)
    torch.save((x, y, new, head), tmp_path / "data")
    (tmp_path / "shards.py").write_text(SHARDS)
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = ["--local-addr=127.0.0.1", tmp_path / "shards.py", tmp_path / "data"]
    done = subprocess.run(
        [sys.executable, "-m", *launch, *arguments], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr[-3000:]
    expected = dubio.Detector(head).fit(x, y).score(new)
    for rank in (0, 1):
        found = torch.load(tmp_path / f"data.{rank}")
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
