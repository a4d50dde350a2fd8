"""CatBoost and NGBoost, stopped early on a fifth of the training rows."""

import logging
from types import SimpleNamespace

import numpy as np
import pandas as pd
import scoringrules
from catboost import CatBoostClassifier, CatBoostRegressor
from crepes import ConformalRegressor
from crepes.extras import DifficultyEstimator
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from ngboost import NGBRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import train_test_split

QUIET = {"verbose": False, "allow_writing_files": False, "random_seed": 0, "thread_count": 2}


def as_categories(X):
    text = X.select_dtypes(exclude="number").columns
    return X.assign(**{name: X[name].fillna("").astype(str) for name in text}), list(text)


def _fitted(kind, X, y, **options):
    X, text = as_categories(X)
    X_fit, X_stop, y_fit, y_stop = train_test_split(X, y, test_size=0.2, random_state=0)
    model = kind(cat_features=text, early_stopping_rounds=100, **QUIET | options)
    return model.fit(X_fit, y_fit, eval_set=(X_stop, y_stop))


def catboost_regressor(X, y, **options):
    loss = "RMSEWithUncertainty"
    return _fitted(CatBoostRegressor, X, y, iterations=2000, loss_function=loss, **options)


def catboost_normal(model, X):
    mean, variance = model.predict(as_categories(X)[0]).T
    return mean, np.sqrt(variance)


def catboost_classifier(X, y, **options):
    return _fitted(CatBoostClassifier, X, y, iterations=1000, **options)


def ngboost_regressor(X, y):
    X_fit, X_stop, y_fit, y_stop = train_test_split(X, y, test_size=0.2, random_state=0)
    rate = 0.01 if len(X) < 5000 else 0.04
    model = NGBRegressor(n_estimators=2000, learning_rate=rate, verbose=False, random_state=0)
    return model.fit(X_fit, y_fit, X_stop, y_stop, early_stopping_rounds=100)


def ngboost_normal(model, X):
    normal = model.pred_dist(X, max_iter=model.best_val_loss_itr + 1)
    return normal.loc, normal.scale


def normal_crps(y, mean, std):
    return float(np.mean(scoringrules.crps_normal(y, mean, std)))


class _Prefit(RegressorMixin, BaseEstimator):
    """MAPIE probes a model with a row of zeros, which CatBoost refuses if it has categories."""

    def __init__(self, model):
        self.model, self.fitted_ = model, True

    def fit(self, X, y):
        return self

    def predict(self, X):
        return self.model.predict(X)


def catboost_quantiles(X, y, levels=(0.05, 0.95, 0.5)):
    losses = (f"Quantile:alpha={level}" for level in levels)
    return [_fitted(CatBoostRegressor, X, y, iterations=1000, loss_function=own) for own in losses]


def conformalised_quantiles(X, y, X_test):
    """90% intervals from three CatBoost quantile models, conformalised by MAPIE."""
    X_fit, X_cal, y_fit, y_cal = train_test_split(X, y, test_size=0.2, random_state=1)
    models = catboost_quantiles(X_fit, y_fit)
    logging.disable(logging.INFO)
    mapie = ConformalizedQuantileRegressor(
        [_Prefit(m) for m in models], confidence_level=0.9, prefit=True
    )
    mapie.conformalize(as_categories(X_cal)[0], y_cal)
    return np.sort(mapie.predict_interval(as_categories(X_test)[0])[1][..., 0], axis=1)


def with_category_types(X, X_test):
    """Text as pandas categories, which LightGBM takes."""
    types = {name: pd.CategoricalDtype(X[name].dropna().unique()) for name in as_categories(X)[1]}
    known = {name: X_test[name].where(X_test[name].isin(X[name])) for name in types}
    return X.astype(types), X_test.assign(**known).astype(types)


def split_conformal(trained, X, y, X_test):
    """MAPIE's 90% intervals of one width."""
    answers = _Prefit(SimpleNamespace(predict=lambda column: np.asarray(column)[:, 0]))
    mapie = SplitConformalRegressor(answers, confidence_level=0.9, prefit=True)
    mapie.conformalize(trained.predict(X)[:, None], y)
    return mapie.predict_interval(trained.predict(X_test)[:, None])[1][..., 0]


def normalised_conformal(trained, X_fit, y_fit, X, y, X_test):
    """crepes' 90% intervals, scaled by the errors of each row's nearest training rows."""
    plain = pd.get_dummies(pd.concat([X_fit, X, X_test])).astype(float)
    plain = ((plain - plain.mean()) / plain.std()).fillna(0).to_numpy()
    fit, fresh, test = np.split(plain, np.cumsum([len(X_fit), len(X)]))
    difficulty = DifficultyEstimator()
    difficulty.fit(fit, residuals=y_fit - trained.predict(X_fit), scaler=True)
    conformal = ConformalRegressor().fit(y - trained.predict(X), sigmas=difficulty.apply(fresh))
    return conformal.predict_int(trained.predict(X_test), difficulty.apply(test), confidence=0.9)
