"""What each column adds to an answer."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import houses
from matplotlib import pyplot
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import dubio
from dubio.tabular.explaining.shapley import coalitions, shapley_values

PARTS = ["prediction", "aleatoric", "epistemic", "novelty"]


def answers(model, rows, label=None):
    belief = model.predict_dist(rows)
    first = belief.mean if label is None else belief.probs[:, list(model.classes_).index(label)]
    return np.c_[first, belief.aleatoric, belief.epistemic, model.novelty(rows)]


def by_definition(value, n_players):
    """`value` takes booleans `[coalitions, players]`."""
    members = np.array(list(itertools.product([False, True], repeat=n_players)))
    values, sizes = value(members), members.sum(1)
    weights = [1 / (n_players * math.comb(n_players - 1, size)) for size in range(n_players)]
    signed = np.where(members, np.r_[0, weights][sizes, None], -np.r_[weights, 0][sizes, None])
    return signed.T @ values


def check_sums(model, rows, label=None):
    found = model.explain(rows, label)
    sums = np.transpose([getattr(found, part).sum(axis=1) + found.baseline[part] for part in PARTS])
    np.testing.assert_allclose(sums, answers(model, rows, label), rtol=1e-4, atol=1e-5)
    return found


def test_few_columns_get_their_exact_shapley_values(house_model):
    rows = houses(3, seed=7)[0].set_axis(["a", "b", "c"])
    found = check_sums(house_model, rows)
    assert found.prediction.columns.tolist() == rows.columns.tolist()

    def value(members):
        pairs = zip(rows, members.T, strict=True)
        mixed = {n: np.where(own, rows.loc["b", n], found.typical[n][0]) for n, own in pairs}
        return answers(house_model, pd.DataFrame(mixed).infer_objects())

    exact = by_definition(value, rows.shape[1])
    for part, own in zip(PARTS, exact.T, strict=True):
        np.testing.assert_allclose(getattr(found, part).loc["b"], own, atol=1e-3 * abs(own).max())


@pytest.mark.parametrize("seed", range(3))
def test_many_columns_come_close_from_few_coalitions(seed):
    weights = np.random.default_rng(seed).normal(size=14) * 0.7 ** np.arange(14)
    weights[5] = 0

    def value(members):
        return np.tanh(members @ weights) + members[:, :3].all(1)

    members = coalitions(14)
    inside, outside = (torch.tensor(value(own.numpy())) for own in (members, ~members))
    found, exact = (
        shapley_values(members, inside, outside, torch.tensor(weights != 0)),
        by_definition(value, 14),
    )
    assert len(members) < 2**14 / 200
    assert np.linalg.norm(found.numpy() - exact) < 0.03 * np.linalg.norm(exact)
    assert found.sum() == pytest.approx(exact.sum())
    assert found[5] == 0


def test_it_names_the_column_behind_the_noise_and_the_one_out_of_range():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-1, 1, (1100, 3)), columns=["plain", "far", "noisy"])
    y = X.plain + np.sin(2 * X.far) + np.exp(X.noisy - 1) * rng.normal(size=len(X))
    model, new = dubio.Regressor().fit(X[:1000], y[:1000]), X[1000:].query("abs(noisy) > 0.3")
    found = model.explain(new.assign(far=3.0))
    for part, name in {"aleatoric": "noisy", "epistemic": "far", "novelty": "far"}.items():
        assert (getattr(found, part).abs().idxmax(axis=1) == name).mean() > 0.9
    noise = [model.predict_dist(new.assign(far=far)).aleatoric for far in (2.0, 9.0)]
    np.testing.assert_allclose(*noise, rtol=1e-3)
    sentence = dubio.evaluate(model, pd.concat([X[1000:], new[:10].assign(far=3.0)])).verdicts[-1]
    assert "most with noisy" in sentence.answer
    assert "owe that to far" in sentence.answer
    axes = dubio.plots.explanation(model.explain(new[:1]))
    pyplot.close("all")
    drawn = sorted(bar.get_width() for bar in axes[0].patches)
    assert drawn == sorted(model.explain(new[:1]).prediction.iloc[0])


def test_a_class_a_forecast_and_no_rows(town_model, shops):
    table, price = houses(4, seed=3)
    rows, label = table.drop(columns="town").assign(price=price), town_model.classes_[0]
    assert check_sums(town_model, rows, label).target == label
    assert town_model.explain(rows[:1]).target == town_model.explain(rows[1:]).target
    assert town_model.explain(rows[:0]).novelty.shape == (0, rows.shape[1])
    with pytest.raises(ValueError, match="target must be one of"):
        town_model.explain(rows, "Atlantis")
    check_sums(shops[0], shops[1][:5])


def test_words_count_for_their_column():
    rng = np.random.default_rng(0)
    is_good = rng.random(200) < 0.5
    notes = [f"{'fine' if good else 'poor'} work by no{rng.integers(1e6)}" for good in is_good]
    X = pd.DataFrame({"note": notes, "size": rng.normal(size=200)})
    found = check_sums(dubio.Classifier().fit(X, is_good), X[:20], True)
    assert found.prediction.note.abs().mean() > 10 * found.prediction["size"].abs().mean()


def test_your_own_linear_model_gets_its_coefficients():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=900), "b": rng.integers(9, size=900)})
    X["kind"] = rng.choice(["Old", "New"], 900, p=[0.7, 0.3])
    y = 2 * X.a - X.b + 3 * (X.kind == "New") + 0.1 * rng.normal(size=900)
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    own = make_pipeline(encoder, LinearRegression()).fit(X[:400], y[:400])
    model = dubio.Regressor(estimator=FrozenEstimator(own)).fit(X[400:], y[400:])
    rows = X[X.kind == "New"][:10]
    found = check_sums(model, rows)
    expected = np.c_[2 * (rows.a - found.typical.a[0]), found.typical.b[0] - rows.b, [3] * 10]
    np.testing.assert_allclose(found.prediction, expected, atol=0.1)
