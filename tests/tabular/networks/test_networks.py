from dataclasses import replace

import numpy as np
import pytest

import dubio
from dubio import metrics


def test_fine_structure_is_learned_from_neighbours():
    rng = np.random.default_rng(0)
    X = rng.random((2000, 2))
    y = rng.normal(size=(12, 12))[tuple((12 * X).astype(int).T)] + rng.normal(0, 0.05, 2000)
    model = dubio.Regressor(keep_rows=True).fit(X[:1500], y[:1500])
    assert model.members_.weight["networks with neighbours"] > 0
    assert metrics.crps(y[1500:], model.predict_dist(X[1500:])) < 0.25
    assert 0.86 < metrics.coverage(y[1500:], model.predict_interval(X[1500:])) < 0.95
    assert model.predict(X[-1:]) == pytest.approx(model.predict(X)[-1])


def test_a_few_useful_columns_are_found_among_many():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 100))
    y = X[:, 7] ** 2 + X[:, 70] + rng.normal(0, 0.2, 600)
    model = dubio.Regressor().fit(X[:300], y[:300])
    assert metrics.crps(y[300:], model.predict_dist(X[300:])) < 0.17
    assert 0.85 < metrics.coverage(y[300:], model.predict_interval(X[300:])) < 0.97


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
    # The stored range is a little wider than the rows', so that it does not give them away.
    near = np.linspace(X.max(), 1.05, 2000)[:, None]
    widened = curve.predict_dist(near)
    curve.fitted_ = replace(curve.fitted_, ignorance=None)
    assert (curve.predict_dist(X).total == inside.total).all()
    plain = curve.predict_dist(near)
    edge = (widened.total > plain.total * (1 + 1e-5)).argmax()
    assert X.max() < near[edge] < X.max() + 0.1 * X.std()
    assert beliefs[0].aleatoric == pytest.approx(plain.aleatoric[edge], rel=0.005)
