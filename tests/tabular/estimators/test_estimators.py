import numpy as np
import pytest
from helpers import houses
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dubio
from dubio import metrics


@parametrize_with_checks(
    [dubio.Regressor(), dubio.Classifier()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{form}_data": "repeated rows change the random batches"
        for form in ("dense", "sparse")
    },
)
@pytest.mark.filterwarnings("default")
@pytest.mark.usefixtures("brief_training")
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
    table, price = houses(20_000, seed=1)
    bounds = model.calibrate(*houses(10_000, seed=2)).predict_interval(table, 0.8, side="lower")
    assert np.isinf(bounds[:, 1]).all()
    assert metrics.coverage(price, bounds) == pytest.approx(0.8, abs=0.015)


def test_weights_shift_the_answer():
    y = np.arange(400) % 2
    model = dubio.Classifier().fit(np.random.default_rng(0).random((400, 1)), y, 1 + 3 * y)
    assert model.predict_proba([[0.5]])[0, 1] == pytest.approx(0.8, abs=0.06)
