"""The scikit-learn estimators. Importing them registers their tags, which opening a file needs."""

from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.plausibility import PlausibilityClassifier
from dubio.tabular.estimators.regressor import Regressor

AnyEstimator = Classifier | PlausibilityClassifier | Regressor
