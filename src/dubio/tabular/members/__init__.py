"""The table of families. A family is a function from a `Problem` to its `Candidate`s."""

from collections.abc import Callable
from dataclasses import dataclass

from dubio.tabular.members import gp, linear, networks, trees
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem


@dataclass(frozen=True)
class Family:
    """Families train in order, but when time is short the `quick` ones go first.

    Each takes at most `time_share` of the time that is left. One that `keeps_rows` needs the
    user's leave. The best of an `essential` family stays in the pool whatever its score.
    """

    train: Callable[[Problem], list[Candidate]]
    time_share: float
    quick: bool = False
    keeps_rows: bool = False
    essential: bool = False


FAMILIES = {
    # Trees answer alike however far a row is from the data, where networks disagree.
    "networks": Family(networks.train, time_share=0.7, essential=True),
    "trees": Family(trees.train, time_share=0.8, quick=True),
    "linear": Family(linear.train, time_share=0.8),
    "gp": Family(gp.train, time_share=1.0, keeps_rows=True),
}
