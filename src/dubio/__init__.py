"""Predictions that say how sure they are, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubio import adversarial, decisions, kernels, likelihoods, metrics, nn, plots
    from dubio.evaluation.detectors import Energy, MaxSoftmax, NearestNeighbours
    from dubio.evaluation.mahalanobis import Mahalanobis
    from dubio.evaluation.sharpness import sharpness
    from dubio.export import export_onnx
    from dubio.inference.ensembles import ensemble, mc_dropout
    from dubio.inference.fisher import fisher_information
    from dubio.inference.gp import gaussian_process, gaussian_process_classifier
    from dubio.inference.laplace import laplace
    from dubio.inference.mcmc import sample_posterior
    from dubio.inference.plausibility import Plausibility, approximate_plausibility
    from dubio.loading import load
    from dubio.model import Model
    from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
    from dubio.tabular.cells import Dialect
    from dubio.tabular.classifier import Classifier
    from dubio.tabular.plausibility import PlausibilityClassifier
    from dubio.tabular.reading import read_table
    from dubio.tabular.regressor import Regressor
    from dubio.training import SAM, DivergenceError, History, Soap, fit

__version__ = "0.1.0"

__all__ = [
    "SAM",
    "ClassPredictive",
    "Classifier",
    "Dialect",
    "DivergenceError",
    "Energy",
    "History",
    "Mahalanobis",
    "MaxSoftmax",
    "Model",
    "NearestNeighbours",
    "Plausibility",
    "PlausibilityClassifier",
    "Predictive",
    "RegressionPredictive",
    "Regressor",
    "Soap",
    "adversarial",
    "approximate_plausibility",
    "decisions",
    "ensemble",
    "export_onnx",
    "fisher_information",
    "fit",
    "gaussian_process",
    "gaussian_process_classifier",
    "kernels",
    "laplace",
    "likelihoods",
    "load",
    "mc_dropout",
    "metrics",
    "nn",
    "plots",
    "read_table",
    "sample_posterior",
    "sharpness",
]

# Names resolve on first use, so that `dubio --help` does not wait for torch.
_HOMES = {
    "evaluation.detectors": ["Energy", "MaxSoftmax", "NearestNeighbours"],
    "evaluation.mahalanobis": ["Mahalanobis"],
    "evaluation.sharpness": ["sharpness"],
    "export": ["export_onnx"],
    "inference.ensembles": ["ensemble", "mc_dropout"],
    "inference.fisher": ["fisher_information"],
    "inference.gp": ["gaussian_process", "gaussian_process_classifier"],
    "inference.laplace": ["laplace"],
    "inference.mcmc": ["sample_posterior"],
    "inference.plausibility": ["Plausibility", "approximate_plausibility"],
    "loading": ["load"],
    "model": ["Model"],
    "predictive": ["ClassPredictive", "Predictive", "RegressionPredictive"],
    "tabular.cells": ["Dialect"],
    "tabular.classifier": ["Classifier"],
    "tabular.plausibility": ["PlausibilityClassifier"],
    "tabular.reading": ["read_table"],
    "tabular.regressor": ["Regressor"],
    "training": ["SAM", "DivergenceError", "History", "Soap", "fit"],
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
