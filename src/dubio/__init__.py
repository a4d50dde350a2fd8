"""Predictions that say how sure they are, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubio import likelihoods, metrics, nn
    from dubio.loading import load
    from dubio.model import Model, ensemble
    from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
    from dubio.tabular.cells import Dialect
    from dubio.tabular.classifier import Classifier
    from dubio.tabular.reading import read_table
    from dubio.tabular.regressor import Regressor
    from dubio.training import DivergenceError, History, Soap, fit

__version__ = "0.1.0"

__all__ = [
    "ClassPredictive",
    "Classifier",
    "Dialect",
    "DivergenceError",
    "History",
    "Model",
    "Predictive",
    "RegressionPredictive",
    "Regressor",
    "Soap",
    "ensemble",
    "fit",
    "likelihoods",
    "load",
    "metrics",
    "nn",
    "read_table",
]

# Names resolve on first use, so that `dubio --help` does not wait for torch.
_HOMES = {
    "loading": ["load"],
    "model": ["Model", "ensemble"],
    "predictive": ["ClassPredictive", "Predictive", "RegressionPredictive"],
    "tabular.cells": ["Dialect"],
    "tabular.classifier": ["Classifier"],
    "tabular.reading": ["read_table"],
    "tabular.regressor": ["Regressor"],
    "training": ["DivergenceError", "History", "Soap", "fit"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dubio' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"dubio.{home}"), name)
    return import_module(f"dubio.{name}")


def __dir__() -> list[str]:
    return __all__
