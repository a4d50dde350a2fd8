"""What a model believes about each row. Everything downstream reads only this."""

from dubio.predictive.base import Predictive
from dubio.predictive.classification import ClassPredictive
from dubio.predictive.regression import RegressionPredictive

__all__ = ["ClassPredictive", "Predictive", "RegressionPredictive"]
