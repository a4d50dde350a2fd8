import numpy as np
import pytest
from helpers import houses

import dubio
from dubio import metrics


def test_coverage_holds_for_each_class(town_model):
    model = dubio.Classifier()
    model.fitted_ = town_model.fitted_
    table, price = houses(8000, seed=1)
    X, y = table.assign(price=price - 25), table.town
    sets = model.calibrate(X[:4000], y[:4000]).predict_set(X[4000:], per_class=True)
    for position, town in enumerate(model.classes_):
        own = (y[4000:] == town).to_numpy()
        # The likeliest class is always in the set, so a class may be covered as often as it wins.
        recall = (model.predict(X[4000:])[own] == town).mean()
        assert 0.87 < sets[own, position].mean() <= max(0.93, recall)


def test_coverage_holds_in_each_group(house_model):
    model = dubio.Regressor()
    model.fitted_ = house_model.fitted_
    table, price = houses(6000, seed=1)
    price += 30 * (table.town == "Ash")
    intervals = model.calibrate(table[:3000], price[:3000], by="town").predict_interval(
        table, by="town"
    )
    for town in ("Ash", "Birch"):
        rows = (table.town == town) & (table.index >= 3000)
        assert metrics.coverage(price[rows], intervals[rows]) == pytest.approx(0.9, abs=0.035)
    assert model.predict_interval(table[:1], by=["new"])[0, 1] == np.inf
