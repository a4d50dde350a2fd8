import pickle

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import dubio
from dubio import metrics


def rows(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"a": rng.uniform(0, 1, n), "b": rng.normal(size=n), "kind": rng.choice(["p", "q"], n)}
    )
    return X, rng.normal(3 * X.b + 2 * (X.kind == "p"), 0.2 + 2 * X.a)


def pipeline(last):
    return make_pipeline(
        make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough"), last
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_the_users_answer_gets_a_noise_that_depends_on_the_row(frozen, tmp_path):
    (X, y), (new, new_y) = rows(1000, 0), rows(2000, 1)
    trained = pipeline(LinearRegression()).fit(*(rows(300, 2) if frozen else (X, y)))
    before = pickle.dumps(trained)
    model = dubio.Regressor(estimator=FrozenEstimator(trained) if frozen else trained).fit(X, y)
    assert pickle.dumps(trained) == before
    assert model.predict(new[["kind", "b", "a"]]) == pytest.approx(trained.predict(new))
    assert model.predict_frame(new).y_pred.to_numpy() == pytest.approx(trained.predict(new))
    assert metrics.coverage(new_y, model.predict_interval(new)) == pytest.approx(0.9, abs=0.03)
    noise = model.predict_dist(new).aleatoric_std
    assert np.median(abs(noise / (0.2 + 2 * new.a) - 1)) < 0.15

    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", estimator=model.estimator_)
    assert loaded.predict_frame(new).equals(model.predict_frame(new))
    with pytest.raises(ValueError, match="estimator="):
        dubio.load(tmp_path / "model")
    with pytest.raises(ValueError, match="answers differently"):
        dubio.load(tmp_path / "model", estimator=pipeline(LinearRegression()).fit(new, new_y))


@pytest.mark.parametrize("own", [GaussianNB(), LinearSVC()])
def test_classes_get_calibrated_probabilities(own):
    def table(n, seed):
        rng = np.random.default_rng(seed)
        signal = rng.normal(size=n)
        chance = 1 / (1 + np.exp(-2 * signal))
        copies = signal[:, None] + 0.01 * rng.normal(size=(n, 6))
        return copies, np.where(rng.random(n) < chance, "yes", "no"), chance

    (X, y, _), (new, _, chance) = table(1500, 0), table(1000, 1)
    model = dubio.Classifier(estimator=own).fit(X, y)
    assert (model.predict(new) == own.fit(X, y).predict(new)).all()
    assert abs(model.predict_proba(new)[:, 1] - chance).mean() < 0.04


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (dubio.Regressor, RandomForestRegressor(20, random_state=0)),
        (dubio.Regressor, HistGradientBoostingRegressor(max_iter=60)),
        (dubio.Classifier, RandomForestClassifier(20, random_state=0)),
    ],
)
def test_a_frozen_models_own_training_rows_are_refused(kind, own):
    X = np.random.default_rng(0).normal(size=(1200, 6))
    y = X[:, 0] + np.random.default_rng(1).normal(size=1200)
    y = y > 0 if kind is dubio.Classifier else y
    model = kind(estimator=FrozenEstimator(own.fit(X[:600], y[:600])))
    with pytest.raises(ValueError, match="trained on these rows"):
        model.fit(X[:600], y[:600])
    assert model.fit(X[600:], y[600:]).rows_["held out"] == 600


def test_catboost_with_a_list_of_categories():
    X, y = rows(100, 0)
    own = CatBoostRegressor(20, cat_features=["kind"], verbose=False, allow_writing_files=False)
    model = dubio.Regressor(estimator=own).fit(X, y)
    assert model.predict(X) == pytest.approx(own.fit(X, y).predict(X))


def test_the_wrong_kind_of_model_is_named():
    with pytest.raises(TypeError, match=r"needs dubio\.Classifier"):
        dubio.Regressor(estimator=LogisticRegression()).fit(*rows(50, 0))
