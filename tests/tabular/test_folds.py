import numpy as np
import pytest
import torch
from helpers import houses

import dubio
from dubio import metrics
from dubio.tabular.folds import Folds, related_rows


def test_groups_keep_intervals_honest_for_new_groups():
    rng = np.random.default_rng(0)
    group = np.arange(6000) // 10
    X = rng.normal(size=(600, 3))[group] + rng.normal(0, 0.01, (6000, 3))
    y = rng.normal(size=600)[group] + rng.normal(0, 0.05, 6000)
    model = dubio.Regressor().fit(X[:800], y[:800], groups=group[:800])
    assert 0.82 < metrics.coverage(y[800:], model.predict_interval(X[800:])) < 0.96


def test_time_scores_each_fold_on_later_rows():
    times = torch.randperm(200).double() // 2
    folds = Folds.in_time(times)
    for fold in range(folds.count):
        trained = folds.trains(torch.tensor([fold]))[:, 0]
        assert times[trained].max() < times[folds.scored(fold)].min()
    table, price = houses(300)
    # New rows will not say when they are, so the model itself is scored on later rows.
    model = dubio.Regressor().fit(table.drop(columns="sold"), price, time=table.sold)
    fresh, truth = houses(500, seed=1)
    assert model.rows_["held out"] == pytest.approx(150, abs=5)
    assert 0.84 < metrics.coverage(truth, model.predict_interval(fresh)) < 0.97


def test_copies_share_a_fold():
    x, y = torch.randn(40, 2).repeat(3, 1), torch.randn(40).repeat(3)
    parts = Folds.shuffled(related_rows(x, y, None, discrete=False)).parts.view(3, 40)
    assert (parts == parts[0]).all()
    assert parts[0].bincount().tolist() == [8] * 5
