"""A `Model` as a file holds it, and the way back from the user's architecture."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import takewhile

from torch import nn

from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.calibration.noise_repair import NoiseRepair
from dubio.calibration.risk_control import RiskControl
from dubio.likelihoods import Likelihood
from dubio.likelihoods.foreign import FromLayer
from dubio.model.point_prior import PriorStd
from dubio.nn.roles import Options, Wrapper
from dubio.storage import ModuleState, is_storable, storable

# One network, an ensemble's members, or a GP's kernel and mean; or a function that builds them.
Networks = nn.Module | Sequence[nn.Module]
Architecture = Networks | Callable[[], Networks]
Wrappers = list[tuple[type[Wrapper], Options]]


@storable("saved_model")
@dataclass(frozen=True)
class SavedModel:
    """`wrappers` lists what dubio built around the user's network, outermost first.

    `likelihood` is one of dubio's, the name of the user's own, or None if the network ends in it.
    """

    state: ModuleState
    wrappers: Wrappers
    likelihood: type[Likelihood] | str | None
    options: Options
    draws: int
    prior_std: PriorStd
    temperature: float
    noise_repair: NoiseRepair | None
    conformal: Conformal | RiskControl | None

    def build_likelihood(self, given: Likelihood | None) -> Likelihood | None:
        if given is not None:
            return deepcopy(given)
        if isinstance(self.likelihood, str):
            raise ValueError(f"it needs your {self.likelihood}: pass one as likelihood=")
        return None if self.likelihood is None else self.likelihood(**self.options)

    @private_randomness(None)
    def build_network(self, given: Architecture | None) -> nn.Module:
        built = given() if callable(given) and not isinstance(given, nn.Module) else deepcopy(given)
        # The user may pass a network that is wrapped already.
        missing = list(takewhile(lambda pair: pair[0] is not type(built), self.wrappers))
        for kind, options in reversed(missing):
            if built is not None or not kind.needs_network:
                built = kind.around(built, **options)
        if not isinstance(built, nn.Module):
            raise ValueError("it holds a network's weights: pass its architecture as network=")
        return built


def describe(
    network: nn.Module, likelihood: Likelihood
) -> tuple[Wrappers, type[Likelihood] | str | None, Options]:
    """The `wrappers`, `likelihood` and `options` of a `SavedModel`."""
    wrappers: Wrappers = []
    inner: object = network
    while isinstance(inner, Wrapper):
        wrappers.append((type(inner), inner.options))
        inner = getattr(inner, "network", None)
    kind = type(likelihood)
    named = kind if is_storable(kind) else kind.__name__
    return wrappers, None if kind is FromLayer else named, likelihood.options
