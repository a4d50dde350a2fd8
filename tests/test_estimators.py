from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from conftest import houses
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dubio
from dubio import metrics
from dubio.neighbours import nearest
from dubio.tabular import target
from dubio.tabular.encoder import Encoder
from dubio.tabular.folds import Folds, related_rows


@parametrize_with_checks(
    [dubio.Regressor(), dubio.Classifier()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows change the random batches"
    },
)
@pytest.mark.filterwarnings("default")
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 2))
    search = GridSearchCV(
        make_pipeline(StandardScaler(), dubio.Regressor(bounds=None)),
        {"regressor__likelihood": ["normal", "mixture"]},
        scoring=metrics.scorer("crps"),
        cv=2,
    ).fit(X, X[:, 0] + rng.normal(0, 0.3, 120))
    assert -search.best_score_ == pytest.approx(0.3 / np.pi**0.5, rel=0.3)


def test_intervals_cover_and_follow_the_noise(house_model):
    table, price = houses(3000, seed=1)
    assert 0.87 < metrics.coverage(price, house_model.predict_interval(table)) < 0.94
    noise = house_model.predict_dist(table).aleatoric_std
    assert np.median(abs(noise / (0.1 * table.area) - 1)) < 0.2
    assert house_model.columns_["id"] == "ignored (an id)"


def test_one_sided_bounds_hold_after_calibration(house_model):
    model = dubio.Regressor()
    model.fitted_ = house_model.fitted_
    table, price = houses(3000, seed=1)
    bounds = model.calibrate(*houses(2000, seed=2)).predict_interval(table, 0.8, side="lower")
    assert np.isinf(bounds[:, 1]).all()
    assert metrics.coverage(price, bounds) == pytest.approx(0.8, abs=0.03)


def test_columns_are_matched_by_name_in_any_frame(house_model):
    table, _ = houses(9, seed=1)
    expected = house_model.predict(table)
    other = table.iloc[:, :0:-1].rename(columns={"area": " Area"}).assign(extra=1)
    assert (house_model.predict(other) == expected).all()
    assert (house_model.predict(pl.from_pandas(table)) == expected).all()
    with pytest.raises(ValueError, match=r"'area' is not in.*did you mean 'areas'"):
        house_model.predict(table.rename(columns={"area": "areas"}))


@pytest.mark.parametrize("change", [{"town": "Oak"}, {"area": np.nan}, {"area": 2000.0}])
def test_what_training_never_saw_is_novel_and_doubtful(house_model, change):
    table, _ = houses(200, seed=1)
    usual, strange = (house_model.predict_dist(t) for t in (table, table.assign(**change)))
    assert strange.epistemic_std.mean() > 3 * usual.epistemic_std.mean()
    assert house_model.novelty(table.assign(**change)).min() > 0.99
    assert house_model.novelty(table).mean() == pytest.approx(0.5, abs=0.1)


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


def test_weights_shift_the_answer():
    y = np.arange(400) % 2
    model = dubio.Classifier().fit(np.random.default_rng(0).random((400, 1)), y, 1 + 3 * y)
    assert model.predict_proba([[0.5]])[0, 1] == pytest.approx(0.8, abs=0.06)


def test_groups_keep_intervals_honest_for_new_groups():
    rng = np.random.default_rng(0)
    group = np.arange(6000) // 10
    X = rng.normal(size=(600, 3))[group] + rng.normal(0, 0.01, (6000, 3))
    y = rng.normal(size=600)[group] + rng.normal(0, 0.05, 6000)
    model = dubio.Regressor().fit(X[:800], y[:800], groups=group[:800])
    assert metrics.coverage(y[800:], model.predict_interval(X[800:])) > 0.82


def test_time_scores_each_fold_on_later_rows():
    times = torch.randperm(200).double() // 2
    folds = Folds.in_time(times)
    for fold in range(folds.count):
        trained = folds.trains(torch.tensor([fold]))[:, 0]
        assert times[trained].max() < times[folds.scored(fold)].min()
    table, price = houses(300)
    model = dubio.Regressor().fit(table, price, time="sold")
    fresh, truth = houses(500, seed=1)
    assert model.rows_["held out"] == pytest.approx(150, abs=5)
    assert metrics.coverage(truth, model.predict_interval(fresh)) > 0.84


def test_copies_share_a_fold():
    x, y = torch.randn(40, 2).repeat(3, 1), torch.randn(40).repeat(3)
    parts = Folds.shuffled(related_rows(x, y, None, discrete=False)).parts.view(3, 40)
    assert (parts == parts[0]).all()
    assert parts[0].bincount().tolist() == [8] * 5


def test_fine_structure_is_learned_from_neighbours():
    rng = np.random.default_rng(0)
    X = rng.random((2000, 2))
    y = rng.normal(size=(12, 12))[tuple((12 * X).astype(int).T)] + rng.normal(0, 0.05, 2000)
    model = dubio.Regressor().fit(X[:1500], y[:1500])
    assert model.fitted_.core.neighbourhood is not None
    assert metrics.crps(y[1500:], model.predict_dist(X[1500:])) < 0.25
    assert metrics.coverage(y[1500:], model.predict_interval(X[1500:])) > 0.86
    assert model.predict(X[-1:]) == pytest.approx(model.predict(X)[-1])


@pytest.mark.parametrize("n", [3, 50, 1001])
def test_nearest_matches_a_full_sort(n):
    queries, points = torch.randn(70, 4).double(), torch.randn(n, 4)
    expected = torch.cdist(queries, points.double()).topk(3, largest=False)
    squares, positions = nearest(queries, points, 3)
    assert positions.equal(expected.indices)
    torch.testing.assert_close(squares.sqrt(), expected.values)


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


def test_numbered_columns_and_zones_keep_their_meaning():
    times = pd.Series(pd.date_range("2021-01-01", periods=96, freq="h", tz="America/New_York"))
    X = pd.DataFrame({2019: np.arange(96) % 7, 2020: times})
    model = dubio.Regressor("gp").fit(X, np.sin(times.dt.hour / 4) + X[2019])
    other = pd.DataFrame({2020: times.dt.tz_localize(None), 2019: X[2019]})
    assert (model.predict(other) == model.predict(X)).all()


def test_a_few_useful_columns_are_found_among_many():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 100))
    y = X[:, 7] ** 2 + X[:, 70] + rng.normal(0, 0.2, 600)
    model = dubio.Regressor().fit(X[:300], y[:300])
    assert metrics.crps(y[300:], model.predict_dist(X[300:])) < 0.17
    assert metrics.coverage(y[300:], model.predict_interval(X[300:])) > 0.85


def test_a_curve_is_doubted_beyond_the_range_and_a_line_much_less():
    rng = np.random.default_rng(0)
    X, far = rng.uniform(0, 1, (300, 1)), np.array([[1.05], [1.1], [1.2]])
    curve, line = (
        dubio.Regressor().fit(X, rng.normal(f(X[:, 0]), 0.1))
        for f in (lambda x: 9 * x**4, lambda x: 9 * x)
    )
    assert metrics.coverage(9 * far[:, 0] ** 4, curve.predict_interval(far)) == 1
    beliefs = curve.predict_dist(far), line.predict_dist(far)
    assert (beliefs[0].epistemic_std > 2 * beliefs[1].epistemic_std).all()

    inside = curve.predict_dist(X)
    curve.fitted_ = replace(curve.fitted_, core=replace(curve.fitted_.core, edges=None))
    assert (curve.predict_dist(X).total == inside.total).all()
    assert beliefs[0].aleatoric == pytest.approx(curve.predict_dist(far).aleatoric, rel=0.01)


def test_the_held_out_crps_is_near_its_closed_form():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1))
    model = dubio.Regressor("gp").fit(X[:1500], rng.normal(3 * X[:1500, 0], 4))
    assert model.held_out_["CRPS"] == pytest.approx(np.array([4, 5]) / np.pi**0.5, rel=0.06)


def test_each_kind_of_input_is_encoded_as_its_column_alone_would_be():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "many": rng.integers(0, 30, 4000).astype(str),
            "skewed": rng.pareto(0.5, 4000),
            "flag": rng.random(4000) < 0.5,
            "few": rng.choice(["a", "b", "c"], 4000),
            "repeated": np.where(rng.random(4000) < 0.1, np.nan, rng.integers(0, 25, 4000)),
        }
    )

    def encoded(table):
        encoder = Encoder.fit(table, True, {"many"} & set(table), dubio.Dialect(), {})
        return sorted(encoder.encode(encoder.read(table)).T.tolist())

    assert encoded(frame) == sorted(row for name in frame for row in encoded(frame[[name]]))
