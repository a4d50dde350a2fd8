"""Ordinary slips in a table, a target or a call."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pandas as pd
import pytest
from helpers import houses
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV

import dubio
from dubio import metrics


def line(n, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    return X, X.a + 0.5 * rng.normal(size=n)


def test_the_mean_of_claims_is_unbiased():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(5000, 2))
    y = rng.gamma(0.8 * rng.poisson(0.3 * np.exp(X @ [0.4, 0.3])), 1500)
    belief = dubio.Regressor().fit(X, y).predict_dist(X)
    assert belief.mean.mean() == pytest.approx(y.mean(), rel=0.05)
    assert (1 - belief.cdf(np.quantile(y, 0.99))).mean() == pytest.approx(0.01, rel=0.5)


def test_a_bound_that_calibration_rows_contradict_is_removed():
    X, y = line(2500)
    model = dubio.Regressor().fit(X[:500], abs(y[:500]))
    assert "at least 0" in model.targets_["a"]
    later = abs(y) * np.where(X.index % 4, 1, -1)
    model.calibrate(X[500:1500], later[500:1500])
    for level in (0.9, 0.99):
        covered = metrics.coverage(later[1500:], model.predict_interval(X[1500:], level))
        assert covered == pytest.approx(level, abs=0.3 * (1 - level) + 0.005)
    with pytest.raises(ValueError, match="outside bounds"):
        dubio.Regressor(bounds=(0, None)).fit(X[:50], abs(y[:50])).calibrate(X[50:], later[50:])


def test_no_ceiling_is_inferred_from_a_trend():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 12, 600)
    model = dubio.Regressor().fit(x[:, None], np.floor(x + rng.random(600)))
    assert "at most" not in model.targets_["y"]
    assert model.predict_interval([[20]])[0, 1] >= 20


def test_a_sentinel_in_the_target_is_set_aside():
    X, y = line(1000)
    model = dubio.Regressor().fit(X[:500], y[:500].mask(y.index[:500] < 3, 999999))
    assert np.std(model.predict(X[500:]) - y[500:]) < 0.55
    assert any("999999 in 3" in note for note in model.notes_)


@pytest.mark.parametrize("copies", [1, 20])
def test_a_counter_is_no_input(copies):
    (X, y), (new, new_y) = line(150), line(1000, 1)
    order = y.to_numpy().argsort().repeat(copies)
    model = dubio.Regressor().fit(X.iloc[order].assign(No=range(len(order))), y.iloc[order])
    assert model.columns_["No"] == "ignored (a counter)"
    assert metrics.coverage(new_y, model.predict_interval(new.assign(No=0))) > 0.84


@pytest.mark.parametrize("name", ["id", "k"])
def test_intervals_hold_for_new_and_known_people(name):
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {name: range(500), "sex": rng.integers(0, 2, 500), "school": rng.integers(8, 18, 500)}
    )
    table = people.loc[people.index.repeat(7)].assign(x=rng.normal(size=3500))
    y = table.x + rng.normal(size=500).repeat(7) + 0.3 * rng.normal(size=3500)
    is_new, is_later = table[name] >= 200, np.arange(3500) % 7 == 0
    model = dubio.Regressor().fit(table[~is_new & ~is_later], y[~is_new & ~is_later])
    for rows in (is_new, ~is_new & is_later):
        assert 0.85 < metrics.coverage(y[rows], model.predict_interval(table[rows])) < 0.95


def test_training_rows_cannot_calibrate(house_model):
    table, price = houses(600)
    with pytest.raises(ValueError, match="training rows"):
        copy(house_model).calibrate(table[100:200], price[100:200])


def test_rows_that_repeat_by_chance_can_calibrate():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (1200, 3))
    y = X.sum(1) + rng.normal(size=1200) > 4
    model = dubio.Classifier().fit(X[:600], y[:600]).calibrate(X[600:], y[600:])
    assert len(model.fitted_.conformal.scores) == 600


def test_a_column_given_to_calibrate_is_remembered(house_model, command):
    table, price = houses(900, seed=1)
    model = copy(house_model).calibrate(table, price + 60 * (table.town == "Ash"), by="town")
    expected = model.predict_interval(table, by=table.town)
    assert (model.predict_interval(table) == expected).all()
    model.save("model")
    table.to_csv("t.csv", index=False)
    command("predict", "model", "t.csv", "-o", "out.csv")
    assert pd.read_csv("out.csv")[["price_lower", "price_upper"]].to_numpy() == pytest.approx(
        expected
    )


def test_a_copy_of_the_target_and_skewed_weights_are_named():
    X, y = line(200)
    notes = dubio.Regressor().fit(X.assign(copy=2 * y), y, np.r_[1000, np.ones(199)]).notes_
    assert [note.split()[1] for note in notes] == ["weights", "'copy'"]
    notes = dubio.Classifier().fit(X.assign(copy=np.where(y > 0, "up", "down")), y > 0).notes_
    assert [note.split()[1] for note in notes] == ["'copy'"]


def test_a_bare_array_after_named_columns_is_named():
    X, y = line(30)
    with pytest.warns(UserWarning, match="no column names"):
        dubio.Regressor().fit(X, y).predict(X.to_numpy())


def test_a_survival_outcome_is_refused():
    y = np.array([(True, 2.5)] * 30, dtype=[("event", bool), ("time", float)])
    with pytest.raises(ValueError, match="censoring"):
        dubio.Regressor().fit(line(30)[0], y)


def test_the_scorer_takes_weights(house_model):
    table, price = houses(50, seed=1)
    weights, score = np.arange(50) % 3, metrics.scorer("crps")
    repeated = table.index.repeat(weights)
    expected = score(house_model, table.loc[repeated], price[repeated])
    assert score(house_model, table, price, sample_weight=weights) == pytest.approx(expected)
    X, y = line(40)
    search = GridSearchCV(dubio.Regressor(), {"bounds": [None]}, scoring=score, cv=2, refit=False)
    assert search.fit(X, y, sample_weight=1.0 + np.arange(40)).best_score_ < 0
    with pytest.raises(TypeError, match="transformed target"):
        score(TransformedTargetRegressor(house_model), table, price)


def test_seeds_hold_across_threads():
    X, y = line(80)

    def answers(_):
        return dubio.Regressor(random_state=0).fit(X, y).predict_interval(3 * X)

    with ThreadPoolExecutor(2) as threads:
        assert all((own == answers(0)).all() for own in list(threads.map(answers, range(2))))


def test_a_missing_column_gets_a_whole_message(house_model):
    with pytest.raises(ValueError, match=r"'area' is not in the table; (it has|did you mean) '"):
        house_model.predict(houses(3)[0].drop(columns="area"))
