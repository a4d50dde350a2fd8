"""Sums of many rows, whose errors are partly shared."""

import numpy as np
import pandas as pd
import pytest
from helpers import houses
from scipy.special import expit

import dubio


def covers(totals, truth):
    return ((totals.lower <= truth) & (truth <= totals.upper)).mean()


def widths(totals):
    return (totals.upper - totals.lower).to_numpy()


def linear(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, X @ [1.0, -2.0, 0.5] + rng.normal(size=n)


def test_a_total_is_about_as_wide_as_the_closed_form_says():
    model, new = dubio.Regressor("gp").fit(*linear(300, 0)), linear(3000, 1)[0]
    total = model.predict_total(new)
    assert total.pred.item() == pytest.approx(model.predict(new).sum())
    assert widths(total) == pytest.approx(2 * 1.645 * (3000 + 3000**2 / 300) ** 0.5, rel=0.2)


def test_ignorance_about_equal_rows_does_not_cancel():
    model = dubio.Regressor("gp").fit(*linear(100, 0))
    for row in ([2.0, 2.0, 2.0], [0.0, 9.0, 0.0]):
        belief = model.predict_dist([row])
        expected = 2 * 1.645 * (500 * belief.aleatoric + 500**2 * belief.epistemic) ** 0.5
        assert widths(model.predict_total([row] * 500)) == pytest.approx(expected, rel=0.25)


def test_the_total_of_one_row_is_its_interval(house_model):
    rows = houses(20, seed=5)[0]
    totals = house_model.predict_total(rows, by=np.arange(20))
    np.testing.assert_allclose(totals[["lower", "upper"]], house_model.predict_interval(rows), 1e-4)


def test_groups_come_in_order_whatever_the_rows_order(house_model):
    rows = houses(200, seed=5)[0].assign(half=["first", None] * 100)
    totals = house_model.predict_total(rows, by=["town", "half"])
    sums = pd.Series(house_model.predict(rows)).groupby([rows.town, rows.half], dropna=False).sum()
    pd.testing.assert_series_equal(totals.pred, sums, check_names=False)
    pd.testing.assert_frame_equal(
        house_model.predict_total(rows[::-1], by=["town", "half"]), totals
    )
    with pytest.raises(ValueError, match="did you mean 'town'"):
        house_model.predict_total(rows, by="towns")


@pytest.mark.parametrize("is_named", [True, False])
def test_rows_of_one_group_share_noise(is_named):
    def sites(n, seed):
        X, y = linear(20 * n, seed)
        rows = pd.DataFrame(X).add_prefix("x").assign(site=np.arange(n).repeat(20) + 1000 * seed)
        return rows, y + np.random.default_rng(seed).normal(size=n).repeat(20)

    (X, y), (new, outcomes) = sites(40, 1), sites(400, 2)
    if is_named:
        totals = dubio.Regressor("laplace").fit(X, y, groups="site").predict_total(new, by="site")
    else:
        model = dubio.Regressor("laplace").fit(X.drop(columns="site"), y, groups=X.site)
        totals = model.predict_total(new.drop(columns="site"), by=new.site)
    assert 0.8 < covers(totals, outcomes.reshape(-1, 20).sum(1)) < 0.97


def test_the_count_of_each_class():
    def rows(n, seed):
        X, signal = linear(n, seed)
        return X, np.where(np.random.default_rng(seed).random(n) < expit(signal - 3), "bad", "good")

    model, (new, y) = dubio.Classifier("laplace").fit(*rows(1500, 0)), rows(9000, 1)
    totals = model.predict_total(new, by=np.arange(9000) // 30).xs("bad", level=1)
    assert 0.88 < covers(totals, (y == "bad").reshape(-1, 30).sum(1)) < 0.99
    assert (totals.lower >= 0).all()
    assert (totals.upper % 1 == 0).all()
    assert model.predict_total(new).pred.sum() == pytest.approx(9000)


def test_weekly_totals_of_forecasts_are_covered_and_wider_than_independent_days(shops):
    model, later, sales = shops
    weeks = (later.date - later.date.min()).dt.days // 7
    totals = model.predict_total(later, by=weeks)
    variances = pd.Series(model.predict_dist(later).total).groupby(weeks.to_numpy()).sum()
    assert covers(totals, pd.Series(np.asarray(sales)).groupby(weeks.to_numpy()).sum()) > 0.8
    assert (widths(totals)[-5:] > 1.2 * 2 * 1.645 * variances[-5:] ** 0.5).all()


def test_small_totals_of_claims_that_are_mostly_zero_are_covered():
    rng = np.random.default_rng(0)
    X = rng.random((7500, 1))
    y = np.where(rng.random(7500) < 0.05 + 0.1 * X[:, 0], rng.lognormal(7, 1.3, 7500), 0)
    model = dubio.Regressor().fit(X[:1500], y[:1500])
    for size in (1, 2, 5, 10, 30):
        totals = model.predict_total(X[1500:], by=np.arange(6000) // size)
        assert 0.87 < covers(totals, y[1500:].reshape(-1, size).sum(1)) < 0.98


def test_groups_are_read_as_the_model_reads_them(house_model):
    rows = houses(60, seed=5)[0]
    shouted = rows.assign(town=rows.town.mask(rows.index < 5, rows.town.str.upper()))
    totals = house_model.predict_total(shouted, by=[shouted.town, np.zeros(60)])
    np.testing.assert_allclose(totals, house_model.predict_total(rows, by="town"))
    with pytest.raises(ValueError, match="in another order"):
        house_model.predict_total(rows[::-1], by=rows.town)
