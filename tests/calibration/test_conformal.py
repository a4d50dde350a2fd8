import math

import pytest
import torch

from dubio import ClassPredictive, likelihoods, metrics
from dubio.calibration.conformal import Conformal


def standard(n, std=1.0):
    return likelihoods.Normal(std).predictive(torch.zeros(1, n, 1).double())


@pytest.mark.parametrize(("n", "bound"), [(5, math.inf), (8, math.inf), (9, 9), (19, 18)])
def test_the_conformal_rank(n, bound):
    conformal = Conformal.fit(standard(n), torch.arange(1.0, n + 1))
    lower, upper = conformal.interval(standard(1), 0.9)[0].tolist()
    assert bound <= -lower <= bound + 1e-4
    assert bound <= upper <= bound + 1e-4


@pytest.mark.parametrize("side", ["both", "lower", "upper"])
@pytest.mark.parametrize("std", [0.01, 1.0, 50.0])
def test_a_wrong_model_still_covers(side, std):
    y = torch.randn(2, 4000).exp()
    intervals = Conformal.fit(standard(4000, std), y[0]).interval(standard(4000, std), 0.8, side)
    assert metrics.coverage(y[1], intervals) == pytest.approx(0.8, abs=0.025)


def test_coverage_is_exact_on_average_with_few_rows():
    covered = []
    for y in torch.randn(300, 14):
        lower, upper = Conformal.fit(standard(14), y).interval(standard(1), 0.8)[0]
        covered.append(torch.special.ndtr(upper) - torch.special.ndtr(lower))
    assert torch.stack(covered).mean() == pytest.approx(12 / 15, abs=0.02)


def test_sets_cover_and_are_never_empty():
    logits = torch.randn(1, 8000, 6)
    y, predictive = logits[0].softmax(1).multinomial(1)[:, 0], ClassPredictive(3 * logits)
    conformal = Conformal.fit(predictive[:4000], y[:4000])
    sets = conformal.label_set(predictive[4000:], 0.9)
    assert metrics.coverage(y[4000:], sets) == pytest.approx(0.9, abs=0.02)
    assert conformal.label_set(predictive, 0.01).any(1).all()


def test_each_group_gets_the_interval_of_its_own_rows():
    y = torch.randn(300, 2) * torch.arange(1, 301)[:, None]
    predictive = likelihoods.Normal(1.0).predictive(torch.zeros(1, 300, 2))
    by = [row % 3 for row in range(300)]
    found = Conformal.fit(predictive, y, by=by).interval(predictive[:4], 0.9, by=[0, 1, 2, "new"])
    for group in range(3):
        alone = Conformal.fit(predictive[group::3], y[group::3])
        torch.testing.assert_close(found[group], alone.interval(predictive[:1], 0.9)[0])
    assert found[3].isinf().all()


def test_large_classes_get_their_own_threshold_and_small_ones_share_one():
    y = torch.tensor([0] * 500 + [1] * 40 + [2] * 12 + [3] * 9)
    held_out = ClassPredictive(torch.randn(1, len(y), 5) + torch.tensor([4.0, 1, 0, 0, 0]))
    conformal, scores = Conformal.fit(held_out, y), -held_out.probs.log()
    sets, strict = (conformal.label_set(held_out, 0.9, own) for own in (None, True))
    assert sets[:, :2].equal(strict[:, :2])
    shared = scores[y > 1, y[y > 1]].sort().values[19]  # The rank is ceil(0.9 * 22).
    assert sets[:, 2:].equal(scores[:, 2:] <= shared + 1e-8)
    assert not conformal.label_set(held_out, 0.99)[:, 1:].all()
