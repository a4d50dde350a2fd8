"""Likelihoods: how a network's raw output `[S, N, P]` is read as a distribution of the target."""

from dubio.likelihoods.base import Likelihood, RegressionLikelihood
from dubio.likelihoods.classes import Bernoulli, Categorical, NoisyLogits, OneAgainstRest
from dubio.likelihoods.numbers import (
    Laplace,
    LogNormal,
    NegativeBinomial,
    Normal,
    NormalMixture,
    Poisson,
    StudentT,
)

__all__ = [
    "Bernoulli",
    "Categorical",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "NoisyLogits",
    "Normal",
    "NormalMixture",
    "OneAgainstRest",
    "Poisson",
    "RegressionLikelihood",
    "StudentT",
]
