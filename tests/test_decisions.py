import numpy as np
import pandas as pd
import pytest
import torch
from helpers import houses

from dubio import decisions


@pytest.mark.parametrize(("risk", "share_of_best"), [(0.05, 0.3), (0.1, 0.7), (0.2, 0.7)])
def test_the_abstention_guarantee(risk, share_of_best):
    """The error rate at doubt d is d / 2, so accepting up to t has risk t / 4."""
    doubt, luck = np.random.default_rng(0).random((2, 300, 2000))
    thresholds = np.array(
        [
            decisions.abstention_threshold(d, u < d / 2, risk)
            for d, u in zip(doubt, luck, strict=True)
        ]
    )
    assert np.mean(thresholds / 4 > risk) <= 0.05
    assert thresholds.clip(0).mean() > share_of_best * 4 * risk


@pytest.mark.parametrize("rows", [150, 2000])
def test_abstention_rarely_accepts_when_every_threshold_is_just_unsafe(rows):
    wrong = np.random.default_rng(0).random((1000, rows)) < 0.101
    found = [decisions.abstention_threshold(np.arange(rows), own, 0.1) for own in wrong]
    assert np.mean(np.array(found) > -np.inf) <= 0.05


def test_abstention_finds_a_few_flawless_rows():
    assert 89 < decisions.abstention_threshold(np.arange(1000), np.arange(1000) >= 100, 0.05) < 102


def tied_doubts(levels):
    """Rows at the lower level are never wrong, and half of the others are."""
    return np.repeat(levels, 1000), np.append(np.zeros(1000), np.arange(1000) % 2)


@pytest.mark.parametrize("container", [np.asarray, pd.Series, torch.tensor])
@pytest.mark.parametrize(
    ("dtype", "levels"),
    [
        *[(dtype, [0.1, 0.7]) for dtype in ("float16", "float32", "float64")],
        *[(dtype, [-1, 0]) for dtype in ("float16", "float32", "int8")],
        ("float16", [1, 1 + 2**-10]),
        ("float32", [1, 1 + 2**-23]),
        ("float64", [1, 1 + 2**-52]),
        ("uint8", [0, 255]),
        ("int64", [2**40, 2**40 + 1]),
        ("bool", [False, True]),
    ],
)
def test_tied_doubts_are_rejected_in_their_own_dtype(container, dtype, levels):
    doubt, wrong = tied_doubts(levels)
    doubt = container(doubt.astype(dtype))
    threshold = decisions.abstention_threshold(doubt, wrong, 0.05)
    assert (doubt <= threshold).tolist() == [True] * 1000 + [False] * 1000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_threshold_holds_for_doubts_that_are_rounded_later(dtype):
    doubt, wrong = tied_doubts([0.1, 0.7])
    threshold = decisions.abstention_threshold(doubt, wrong, 0.05)
    assert (torch.tensor(doubt, dtype=dtype) <= threshold).sum() == 1000


def test_too_few_rows_accept_nothing():
    assert decisions.abstention_threshold(np.arange(20), np.zeros(20), 0.05) == -np.inf


def test_risk_and_coverage_keep_ties_together():
    shares, risks = decisions.risk_coverage([3, 1, 1, 2], [1, 0, 1, 0])
    assert (shares.tolist(), risks.tolist()) == ([0.5, 0.75, 1], [0.5, 1 / 3, 0.5])


def test_rows_to_label_are_doubtful_and_distinct(house_model):
    table, _ = houses(200, seed=1)
    table.iloc[:6] = table.iloc[[0] * 6].assign(area=600.0)
    table.loc[6, "town"] = "Oak"
    picks = house_model.label_next(table, 5)
    assert 6 in picks
    assert (picks < 6).sum() == 1


def test_the_missed_share_of_one_class_is_bounded_over_many_calibration_sets():
    doubt, luck, kind = np.random.default_rng(0).random((3, 1000, 1000))
    found = np.array(
        [
            decisions.abstention_threshold(d, u < (1 + d) / 2, 0.2, among=k < 0.1)
            for d, u, k in zip(doubt, luck, kind, strict=True)
        ]
    ).clip(0, 1)
    missed = found / 2 + found**2 / 4
    assert 0.02 < np.mean(missed > 0.2) <= 0.05


def test_too_few_rows_of_the_class_accept_nothing():
    doubt, wrong = np.arange(100.0), np.zeros(100)
    assert decisions.abstention_threshold(doubt, wrong, 0.1, among=doubt < 28) == -np.inf
    assert decisions.abstention_threshold(doubt, wrong, 0.1, among=doubt < 29) == np.inf
