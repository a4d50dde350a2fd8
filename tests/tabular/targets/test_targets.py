import numpy as np
import pandas as pd
import pytest
from helpers import houses

import dubio
from dubio import metrics
from dubio.tabular.targets import inference as target


def test_counts_get_whole_intervals_above_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 1))
    y = rng.poisson(np.exp(X[:, 0]))
    model = dubio.Regressor().fit(X[:500], y[:500])
    intervals = model.predict_interval(X[500:])
    assert intervals.min() == 0
    assert (intervals == intervals.round()).all()
    assert metrics.coverage(y[500:], intervals) > 0.88


@pytest.mark.parametrize(
    ("draw", "facts"),
    [
        (lambda rng: rng.uniform(15, 30, 500), "numbers; noise is a mixture of Normals"),
        (
            lambda rng: rng.lognormal(9, 1.5, 500),
            "at least 0; noise is a mixture of Normals on a log",
        ),
        (lambda rng: rng.normal(80, 15, 500).clip(max=100), "numbers, at most 100;"),
        (lambda rng: rng.integers(1, 6, 500) * 1.0, "whole numbers, at least 1, at most 5"),
    ],
)
def test_what_is_inferred_about_a_target(draw, facts):
    inferred = target.infer(draw(np.random.default_rng(0)), "y", "auto", "auto")
    assert facts in target.describe(inferred, "mixture")[0]


def test_one_wild_target_does_not_spoil_the_rest():
    table, price = houses(300)
    price[5] = 1e9
    fresh, truth = houses(300, seed=1)
    assert metrics.crps(truth, dubio.Regressor().fit(table, price).predict_dist(fresh)) < 11


def test_several_targets_keep_their_own_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1))
    y = pd.DataFrame(X * [1, -500] + rng.normal(size=(400, 2)) * [0.2, 300], columns=["a", "b"])
    model = dubio.Regressor().fit(X, y)
    assert np.median(model.predict_dist(X).aleatoric_std, 0) == pytest.approx([0.2, 300], rel=0.15)
    assert (model.predict_frame(X)[["b_lower", "b_upper"]] == model.predict_interval(X)[:, 1]).all(
        axis=None
    )


@pytest.mark.parametrize("labels", [["b", "a"], [True, False], [-1, 1], [42, 3, 10]])
def test_labels_come_back_as_given(labels, tmp_path):
    position = np.arange(60) % len(labels)
    X = position[:, None] + np.random.default_rng(0).normal(0, 0.05, (60, 1))
    y = np.array(labels)[position]
    dubio.Classifier().fit(X, y).save(tmp_path / "model")
    model = dubio.load(tmp_path / "model")
    assert model.classes_.tolist() == sorted(labels)
    assert [repr(label) for label in model.predict(X).tolist()] == [
        repr(label) for label in y.tolist()
    ]
    assert (model.classes_[model.predict_set(X).argmax(1)] == y).all()


def test_extremes_that_an_input_explains_are_learned():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=150), "kind": ["small"] * 148 + ["big"] * 2})
    model = dubio.Regressor().fit(X, X.x + 100 * (X.kind == "big") + rng.normal(0, 0.1, 150))
    assert (model.predict_interval(X[-2:])[:, 1] > 90).all()
