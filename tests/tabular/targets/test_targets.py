import numpy as np
import pandas as pd
import pytest
from helpers import houses
from scipy import stats

import dubio
from dubio import metrics
from dubio.tabular.targets import kinds as target
from dubio.tabular.targets.sentinels import sentinels


def test_counts_get_whole_intervals_above_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 1))
    y = rng.poisson(np.exp(X[:, 0]))
    model = dubio.Regressor().fit(X[:500], y[:500])
    intervals = model.predict_interval(X[500:])
    assert intervals.min() == 0
    assert (intervals == intervals.round()).all()
    # Whole ends cover more than the level, but without those ends the intervals must fall short.
    assert metrics.coverage(y[500:], intervals + np.array([1, -1])) < 0.88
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


NOISES = {
    "normal": lambda x: stats.norm(2 * x, 0.5),
    "student_t": lambda x: stats.t(4, 2 * x, 0.5),
    "mixture": lambda x: stats.skewnorm(8, 2 * x, 1.5),
    "lognormal": lambda x: stats.lognorm(0.5, scale=np.exp(2 * x)),
    "count": lambda x: stats.poisson(np.exp(1 + x)),
}


@pytest.mark.parametrize("likelihood", NOISES)
def test_each_likelihood_comes_close_to_the_true_distribution(likelihood):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 1))
    y = NOISES[likelihood](X[:, 0]).rvs(random_state=rng)
    truth = NOISES[likelihood](X[1000:, 0])
    best = truth.logpmf(y[1000:]) if likelihood == "count" else truth.logpdf(y[1000:])
    predictive = (
        dubio.Regressor(likelihood=likelihood).fit(X[:1000], y[:1000]).predict_dist(X[1000:])
    )
    assert metrics.nll(y[1000:], predictive) == pytest.approx(-best.mean(), abs=0.04)


@pytest.mark.parametrize(
    ("likelihood", "message"), [("count", "needs 0, 1, 2"), ("lognormal", "needs positive")]
)
def test_a_likelihood_refuses_outcomes_that_it_cannot_give(likelihood, message):
    with pytest.raises(ValueError, match=message):
        dubio.Regressor(likelihood=likelihood).fit(np.eye(9), np.arange(9) - 0.5)


def test_a_code_beside_a_scale_is_a_sentinel_and_a_price_is_not():
    assert sentinels(np.array([1.0, 2, 3, 4, 5] * 20 + [99, 99, -9])) == [99, -9]
    assert sentinels(np.array([5.0, 7, 10, 12] * 20 + [99] * 3)) == []
