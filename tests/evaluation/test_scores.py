import numpy as np
import pytest

import dubio


def test_the_held_out_crps_is_near_its_closed_form():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1))
    model = dubio.Regressor("gp").fit(X[:1500], rng.normal(3 * X[:1500, 0], 4))
    assert model.held_out_["CRPS"] == pytest.approx(np.array([4, 5]) / np.pi**0.5, rel=0.06)
