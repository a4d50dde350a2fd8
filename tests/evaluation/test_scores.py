import numpy as np
import pytest
from helpers import houses

import dubio
from dubio import metrics
from dubio.evaluation.scores import Assessment, overall_scores


def test_the_held_out_crps_is_near_its_closed_form():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1))
    model = dubio.Regressor("gp").fit(X[:1500], rng.normal(3 * X[:1500, 0], 4))
    assert model.held_out_["CRPS"] == pytest.approx(np.array([4, 5]) / np.pi**0.5, rel=0.06)


def test_scores_over_batches_are_those_of_all_the_rows(house_model):
    table, price = houses(300, seed=1)
    predictive, y = house_model.predict_dist(table), price.to_numpy()
    conformal = house_model.fitted_.calibration
    parts = [slice(7), slice(7, None)]
    found = overall_scores(Assessment(predictive[rows], y[rows], conformal) for rows in parts)
    intervals = house_model.predict_interval(table)
    assert found == pytest.approx(
        {
            "rows": 300,
            "rmse": np.mean((predictive.mean - y) ** 2) ** 0.5,
            "bias": np.mean(predictive.mean - y),
            "crps": metrics.crps(y, predictive),
            "nll": metrics.nll(y, predictive),
            "coverage": metrics.coverage(y, intervals),
            "width": metrics.width(intervals),
            "interval_score": metrics.interval_score(y, intervals),
            "calibration_error": metrics.calibration_error(y, predictive),
        }
    )
