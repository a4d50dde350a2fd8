"""Gaussian processes as models."""

from dubio.inference.gp.classification import (
    class_prior,
    classify,
    gaussian_process_classifier,
    signs_of,
)
from dubio.inference.gp.network import GaussianProcess
from dubio.inference.gp.regression import gaussian_process, regress

__all__ = [
    "GaussianProcess",
    "class_prior",
    "classify",
    "gaussian_process",
    "gaussian_process_classifier",
    "regress",
    "signs_of",
]
