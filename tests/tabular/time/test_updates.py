import copy
import json

import numpy as np
import pandas as pd
import pytest
from helpers import shop_sales

import dubio
from dubio import metrics


def stream(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 2))
    return X, X[:, 0], rng.normal(size=n_rows)


@pytest.fixture(scope="module")
def _undated():
    X, mean, noise = stream(150, 0)
    return dubio.Regressor("gp").fit(X, mean + noise)


@pytest.fixture
def undated(_undated):
    return copy.copy(_undated)


@pytest.mark.parametrize(("jump", "growth", "lag"), [(8, 1, 0), (0, 5, 0), (4, 3, 20)])
def test_coverage_holds_through_jumps_and_late_outcomes(undated, jump, growth, lag):
    """Each step is a row. Rows predicted before a jump's first outcome cost a fixed few misses."""
    n_rows = 2500 if lag else 1000
    X, mean, noise = stream(n_rows, 1)
    y = (
        mean
        + jump * (np.arange(n_rows) > 300)
        + noise * np.where(np.arange(n_rows) > 600, growth, 1)
    )
    levels, found = (0.8, 0.923), []
    for first in range(0, n_rows, 5):
        belief = undated.predict_dist(X[first : first + 5])
        found.append([undated.fitted_.calibration.interval(belief, own) for own in levels])
        if first >= lag:
            undated.update(X[first - lag :][:5], y[first - lag :][:5])
    for level, intervals in zip(levels, np.concatenate(found, 1), strict=True):
        assert metrics.coverage(y, intervals) == pytest.approx(level, abs=0.02)
        assert np.isfinite(intervals).all()
    assert undated.predict_dist(X[:50]).std.mean() == pytest.approx(growth, rel=0.3)
    assert np.isfinite(undated.predict_interval(X[:1], 0.99999)).all()


def test_each_series_gets_its_own_level(shops):
    model, table, sales = shops
    sales = sales + 15 * (table.shop == "b")
    model.update(table[:100], shops[2][:100])
    for first in range(100, 120, 4):
        model.update(table[first : first + 4], sales[first : first + 4])
    errors = (model.predict(table[120:148]) - sales[120:148]).groupby(table.shop).mean()
    assert errors.abs().max() < 3


def test_class_probabilities_follow_a_new_share():
    X, signal, noise = stream(1500, 0)
    y = np.digitize(signal + noise + 1.5 * (np.arange(1500) >= 300), [-1, 1])
    model = dubio.Classifier("gp").fit(X[:300], y[:300])
    before, sets = metrics.nll(y[1000:], model.predict_dist(X[1000:])), []
    for first in range(300, 1000, 20):
        sets.append(model.predict_set(X[first : first + 20], per_class=False))
        model.update(X[first : first + 20], y[first : first + 20])
    assert metrics.nll(y[1000:], model.predict_dist(X[1000:])) < 0.7 * before
    assert metrics.coverage(y[300:1000], np.concatenate(sets)) == pytest.approx(0.9, abs=0.02)


def test_rows_count_once_and_the_file_does_not_grow(shops, tmp_path):
    model, table, sales = shops[0], shops[1].copy(), shops[2]
    once = model.update(table[:40], sales[:40]).predict_frame(table[100:])
    model.save(tmp_path / "first")
    model = dubio.load(tmp_path / "first")
    model.update(table[:40][::-1], sales[:40][::-1]).update(table[8:20], sales[8:20])
    whole, every = shop_sales(330)
    model.update(whole[:840], every[:840])
    pd.testing.assert_frame_equal(model.predict_frame(table[100:]), once)
    table.loc[table.index[-1], "offer"] = 0.123456789
    model.update(table, sales).save(tmp_path / "second")
    assert model.rows_["updated"] == len(table)
    sizes = [(tmp_path / name).stat().st_size for name in ("first", "second")]
    assert sizes[1] == pytest.approx(sizes[0], abs=200)
    assert np.float64(table.offer.iloc[-1]).tobytes() not in (tmp_path / "second").read_bytes()


def test_rows_that_repeat_by_chance_all_count():
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(200, 2)), rng.integers(2, size=200)
    model = dubio.Classifier("gp").fit(X[:100], y[:100])
    for rows in (slice(100, 150), slice(150, 200), slice(100, 150)):
        model.update(X[rows], y[rows])
    assert model.rows_["updated"] == 100


def test_a_failed_update_leaves_the_model_whole(shops, undated):
    model, table, sales = shops
    before = model.fitted_
    mistyped = table[:8].assign(date=table.date[:8].mask(table.index[:8] == 803, "2203-07-21"))
    for X, y, cause in [
        (mistyped, sales[:8], "dated 2203-07-21"),
        (table[:8], sales[:7], "8 rows and y has 7"),
        (table[:2], [1.0, np.inf], "infinite"),
        (table[:8].drop(columns="date"), sales[:8], "'date' is not in"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.update(X, y)
    assert model.update(table[:3], [np.nan] * 3).fitted_ is before
    X, mean, noise = stream(150, 0)
    with pytest.raises(ValueError, match="are training rows"):
        undated.update(X, mean + noise)


def test_the_commands_update_calibrate_and_watch(shops, command):
    model, table, sales = shops
    model.save("model")
    table.assign(sales=sales)[:200].to_csv("new.csv", index=False)
    assert "from 200 rows." in command("update", "model", "new.csv", "-o", "updated")
    assert "Skipped 200 that it had seen" in command(
        "update", "updated", "new.csv", "-o", "updated"
    )
    command("calibrate", "model", "new.csv", "-o", "calibrated", "--by", "Shop")
    for name, expected in [
        ("updated", copy.copy(model).update(table[:200], sales[:200])),
        ("calibrated", copy.copy(model).calibrate(table[:200], sales[:200], by="shop")),
    ]:
        pd.testing.assert_frame_equal(
            dubio.load(name).predict_frame(table), expected.predict_frame(table)
        )
    table.to_csv("inputs.csv", index=False)
    printed = command("evaluate", "model", "inputs.csv", "--report", "page")
    assert "expected rmse upper" in printed
    assert "cannot be seen without outcomes" in printed
    assert json.loads(command("evaluate", "model", "new.csv", "--json"))["rows"] == 200
    assert "'sales' is not in" in command("update", "model", "inputs.csv", "-o", "x", fails=True)


def test_a_new_series_narrows_as_its_outcomes_arrive(shops):
    model, table, sales = shops
    is_new = table.shop == "d"
    table, sales = table.assign(shop=table.shop.mask(is_new, "new")), sales + 40 * is_new
    for first in range(0, 120, 4):
        model.update(table[first : first + 4], sales[first : first + 4])
    widths = np.ptp(model.predict_interval(table[120:124]), axis=1)
    assert widths[3] < 2 * widths[:3].mean()
    assert model.predict(table[123:124]) == pytest.approx(sales.iloc[123], abs=7)
    verdict = dubio.evaluate(model, table[100:140], sales[100:140]).verdicts[0]
    assert "updated with 20 of these 40 rows" in verdict.answer
