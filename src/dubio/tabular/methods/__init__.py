"""The table of methods. A method is a function from a `Problem` to a `Trained`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dubio.tabular import processes
from dubio.tabular.methods import drawn, ensemble, laplace, mcmc
from dubio.tabular.problem import Problem, Trained


@dataclass(frozen=True)
class Method:
    """`mixtures` says whether its noise can be a mixture. If not, the default is one Normal."""

    train: Callable[[Problem], Trained]
    mixtures: bool


METHODS = {
    "ensemble": Method(ensemble.train, mixtures=True),
    "gp": Method(processes.train, mixtures=False),
    "variational": Method(partial(drawn.train, layers="variational"), mixtures=True),
    "dropout": Method(partial(drawn.train, layers="dropout", dropout=0.05), mixtures=True),
    "mcmc": Method(mcmc.train, mixtures=False),
    "laplace": Method(laplace.train, mixtures=False),
}
