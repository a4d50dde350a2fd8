"""Layers for probabilistic models. They go inside any `nn.Module`, and a `Model` finds them."""

from dubio.nn.bayesian.layers import Conv2dVariational, DenseVariational, variational
from dubio.nn.centres import CentreLoss
from dubio.nn.distributions import DistributionLambda, VariableLayer
from dubio.nn.dropout import MCDropout
from dubio.nn.gp import VariationalGaussianProcess
from dubio.nn.roles import Stacked
from dubio.nn.stacked import Members, StackedLinear, stack

__all__ = [
    "CentreLoss",
    "Conv2dVariational",
    "DenseVariational",
    "DistributionLambda",
    "MCDropout",
    "Members",
    "Stacked",
    "StackedLinear",
    "VariableLayer",
    "VariationalGaussianProcess",
    "stack",
    "variational",
]
