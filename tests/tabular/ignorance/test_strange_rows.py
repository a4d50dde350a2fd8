"""What a model does not know reaches its answer, in every method."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer

import dubio
from dubio import metrics
from dubio.tabular.ignorance.filling import Filling
from dubio.tabular.methods import METHODS

each_method = pytest.mark.parametrize("method", METHODS)


@each_method
def test_far_from_the_data_probabilities_go_toward_the_class_shares(method):
    X, y = load_breast_cancer(return_X_y=True)
    model = dubio.Classifier(method).fit(X[::2], y[::2])
    usual = model.predict_dist(X[1::2])
    for factor, top in [(2, 0.85), (1000, 0.7)]:
        far = model.predict_dist(factor * X[1::2])
        assert far.probs.max(1).mean() < top
        assert far.epistemic.mean() > 3 * usual.epistemic.mean()
        assert metrics.coverage(y[1::2], model.predict_set(factor * X[1::2])) > 0.85


def correlated(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 1)) + 0.5 * rng.normal(size=(n, 12))
    return X, X.mean(1) + 0.2 * rng.normal(size=n)


@each_method
def test_empty_cells_widen_intervals_and_the_others_are_still_used(method):
    model = dubio.Regressor(method).fit(*correlated(400, 0))
    X, y = correlated(1000, 1)
    for n_empty, max_error in [(6, 0.33), (11, 0.58)]:
        X[:, :n_empty] = np.nan
        assert 0.85 < metrics.coverage(y, model.predict_interval(X)) < 0.97
        assert np.std(model.predict(X) - y) < max_error


@each_method
def test_a_new_level_may_be_like_any_known_one(method):
    table = pd.DataFrame({"level": ["p", "q", "r"] * 30})
    model = dubio.Regressor(method).fit(table, [10, 20, 30] * 30)
    lower, upper = model.predict_interval({"level": "s"})[0]
    assert lower <= 10
    assert upper >= 30


@each_method
def test_unseen_categories_are_covered(method):
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 1.5, 400)

    def rows(shops):
        table = pd.DataFrame({"x": rng.normal(size=len(shops)), "shop": [f"s{s}" for s in shops]})
        return table, table.x + effects[shops] + rng.normal(0, 0.5, len(shops))

    model = dubio.Regressor(method).fit(*rows(rng.integers(0, 14, 400)))
    table, y = rows(rng.integers(14, 400, 1000))
    assert 0.83 < metrics.coverage(y, model.predict_interval(table)) < 0.98


def test_a_column_in_other_units_counts_as_empty():
    model = dubio.Regressor().fit(*correlated(400, 0))
    X = correlated(20, 1)[0]
    scaled, empty = X.copy(), X.copy()
    scaled[:, 0], empty[:, 0] = 1e6 * X[:, 0], np.nan
    assert model.predict(scaled) == pytest.approx(model.predict(empty))
    assert (np.diff(model.predict_interval(scaled)) >= np.diff(model.predict_interval(empty))).all()
    assert model.unusual_columns(scaled) == ["x0"]


def test_the_solver_gives_the_gaussian_conditional_variance():
    root = torch.randn(6, 6).double()
    covariance = root @ root.T + torch.eye(6)
    filling = Filling(torch.zeros(6, 2), torch.zeros(6).bool(), covariance.inverse())
    slopes = torch.randn(6).double()
    left = (
        covariance[:3, :3] - covariance[:3, 3:] @ covariance[3:, 3:].inverse() @ covariance[3:, :3]
    )
    found = filling.variance_left(slopes, torch.tensor([[1.0, 1, 1, 0, 0, 0]]).double())
    assert found.item() == pytest.approx((slopes[:3] @ left @ slopes[:3]).item())


def test_predict_names_the_columns_of_strange_rows(command, house_model):
    from helpers import houses

    house_model.save("model")
    table = houses(100, seed=1)[0]
    table.to_csv("usual.csv", index=False)
    table.assign(area=1000 * table.area).to_csv("slip.csv", index=False)
    command("predict", "model", "usual.csv")
    assert not command.remarks
    command("predict", "model", "slip.csv")
    assert command.remarks == [
        "dubio: 100 of 100 rows are unlike the training rows, mostly in 'area'"
    ]


def test_a_few_gaps_in_training_do_not_excuse_an_empty_column():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 2))
    y = 2 * X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=1600)
    X[:15, 0] = X[600:, 0] = np.nan
    model = dubio.Regressor().fit(X[:600], y[:600])
    assert metrics.coverage(y[600:], model.predict_interval(X[600:])) > 0.87


def test_a_value_too_far_out_to_use_still_leaves_its_row_in_doubt():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (400, 2))
    model = dubio.Regressor().fit(X, 3 * X[:, 0] + X[:, 1] + rng.normal(0, 0.1, 400))
    intervals = model.predict_interval([[0.5, 1e6], [0.5, np.nan]])
    assert np.diff(intervals[0]) > 2 * np.diff(intervals[1])
    assert intervals[0, 0] < 0.8 < 3.2 < intervals[0, 1]
