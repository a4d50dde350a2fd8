"""The table of methods. A method is a function from a `Problem` to a `Trained`."""

from collections.abc import Callable

from dubio.tabular.methods import ensemble
from dubio.tabular.problem import Problem, Trained

METHODS: dict[str, Callable[[Problem], Trained]] = {
    "ensemble": ensemble.train,
}
