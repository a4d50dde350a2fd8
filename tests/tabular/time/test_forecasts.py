import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import shop_sales
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import dubio
from dubio import metrics


def test_a_trend_goes_on_and_the_week_repeats(shops):
    model, table, sales = shops
    assert model.time_ == "date, up to 2023-07-20, with a series for each shop"
    belief, is_weekend = model.predict_dist(table), table.date.dt.day_of_week > 4
    assert belief.mean[-112:].mean() == pytest.approx(sales[-112:].mean(), abs=3)
    assert belief.mean[is_weekend].mean() - belief.mean[~is_weekend].mean() == pytest.approx(
        8, abs=1.5
    )
    assert metrics.coverage(sales, model.predict_interval(table)) > 0.85
    assert belief.epistemic_std[-28:].mean() > 1.5 * belief.epistemic_std[:28].mean()
    assert belief.aleatoric_std.mean() == pytest.approx(2, rel=0.25)
    assert (model.novelty(table) > 0.95).mean() < 0.15
    assert model.unusual_columns(table) == []


def test_a_row_is_answered_alike_among_any_others(shops):
    model, table, _ = shops
    mixed = pd.concat([table[:30], shop_sales(10)[0]]).sample(frac=1, random_state=0)
    mixed = mixed.reset_index(drop=True)
    is_later = mixed.date > "2023-07-20"
    apart = pd.concat([model.predict_frame(mixed[own]) for own in (is_later, ~is_later)])
    pd.testing.assert_frame_equal(model.predict_frame(mixed), apart.sort_index(), rtol=1e-7)


def test_years_with_no_trend_get_none():
    y = 10 + np.random.default_rng(0).normal(size=120)
    years = pd.DataFrame({"year": np.arange(1900, 2020)})
    model = dubio.Regressor().fit(years[:80], y[:80])
    assert model.predict(years[80:]) == pytest.approx(10, abs=0.7)
    assert metrics.width(model.predict_interval(years[80:])) < 4.6


def test_time_names_the_order_together_with_groups():
    table, sales = shop_sales(90)
    table = table.assign(day=np.arange(360) // 4).drop(columns="date")
    model = dubio.Regressor("gp").fit(table[:280], sales[:280], time="day", groups="shop")
    assert model.time_ == "day, up to 69, with a series for each shop"
    assert model.held_out_ == model.backtest_
    errors = (model.predict(table[280:]) - sales[280:]).groupby(table.shop).mean()
    assert errors.abs().max() < 5  # The shops lie 10 apart, and no member reads which is which.
    assert metrics.coverage(sales[280:], model.predict_interval(table[280:])) > 0.8
    new_shop = model.predict_dist(table[280:].assign(shop="z"))
    assert new_shop.epistemic_std.mean() > 8


def test_classes_follow_their_shares():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"date": pd.date_range("2020", periods=2000, freq="6h")})
    table["x"] = rng.normal(size=2000)
    y = table.x + np.linspace(-2.5, 2.5, 2000) + rng.logistic(size=2000) > 0
    model = dubio.Classifier(time_limit=2).fit(table[:1600], y[:1600])
    assert model.predict_proba(table[1600:])[:, 1].mean() == pytest.approx(y[1600:].mean(), abs=0.1)


def test_your_own_model_is_corrected_by_updates():
    table, sales = shop_sales(200, n_shops=1)
    X = pd.DataFrame({"day": np.arange(200), "offer": table.offer})
    model = dubio.Regressor(estimator=LinearRegression()).fit(X[:150], sales[:150], time="day")
    assert model.predict(X[150:]) == pytest.approx(model.estimator_.predict(X[150:]))
    for first in range(150, 190, 4):
        model.update(X[first : first + 4], sales[first : first + 4] + 30)
    assert model.predict(X[190:]).mean() == pytest.approx(sales[190:].mean() + 30, abs=4)


def test_onnx_serves_forecasts_and_updates(shops, tmp_path):
    model, table, sales = shops
    model.update(table[:40], sales[:40] + 5)
    dubio.export_onnx(model, tmp_path / "model.onnx")
    rows = pd.concat([shop_sales(3)[0], table[40:80]], ignore_index=True)
    inputs = {"shop": rows.shop.to_numpy(object), "offer": rows.offer.to_numpy()}
    inputs["date"] = rows.date.to_numpy("datetime64[s]").astype(float)
    mean, *_, interval = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert mean == pytest.approx(model.predict(rows), rel=1e-4)
    assert interval == pytest.approx(model.predict_interval(rows), rel=1e-4)


def test_an_index_of_dates_is_the_time_and_a_mistyped_one_is_set_aside():
    table, sales = shop_sales(160, n_shops=1)
    table.loc[50, "date"] += pd.Timedelta(days=3650)
    X = table.set_index("date")[["offer"]]
    model = dubio.Regressor("gp").fit(X[:130], sales[:130])
    assert model.time_ == "the index, up to 2023-05-11"
    assert "row 51 is dated 2033" in model.notes_[0]
    assert model.predict(X[130:]).mean() == pytest.approx(sales[130:].mean(), abs=2)
    assert model.update(X[130:], sales[130:]).fitted_.forecast.model.n_updated == 30


def test_trees_of_your_own_get_dates_as_numbers_and_room_for_a_trend():
    table, sales = shop_sales(400, n_shops=1)
    X = table.drop(columns="shop")
    model = dubio.Regressor(estimator=DecisionTreeRegressor(max_depth=5)).fit(X[:340], sales[:340])
    assert metrics.coverage(sales[340:], model.predict_interval(X[340:])) > 0.8
    assert "rmse_of_your_model" in dubio.evaluate(model, X[340:], sales[340:]).scores


def test_a_trend_that_bends_stays_inside_far_forecasts():
    years = np.arange(1200) / 24
    table = pd.DataFrame({"date": pd.date_range("1960", periods=1200, freq="SMS")})
    y = years + 0.012 * years**2 + np.random.default_rng(0).normal(0, 0.3, 1200)
    model = dubio.Regressor(time_limit=2).fit(table[:840], y[:840])
    assert metrics.coverage(y[840:], model.predict_interval(table[840:])) > 0.85
