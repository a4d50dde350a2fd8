"""A `Model` as a file holds it, and the way back from the user's architecture."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from torch import nn

from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.likelihoods import Likelihood
from dubio.likelihoods.foreign import FromLayer
from dubio.model.model import Model
from dubio.nn.wrapper import Wrapper
from dubio.storage import ModuleState, is_storable, storable

# One network, an ensemble's members, or a GP's kernel and mean; or a function that builds them.
Networks = nn.Module | Sequence[nn.Module]
Architecture = Networks | Callable[[], Networks]
Options = dict[str, object]


@storable("saved_model")
@dataclass(frozen=True)
class SavedModel:
    """`wrappers` lists what dubio built around the user's network, outermost first.

    `likelihood` is one of dubio's, the name of the user's own, or None if the network ends in it.
    """

    state: ModuleState
    wrappers: list[tuple[type[Wrapper], Options]]
    likelihood: type[Likelihood] | str | None
    options: Options
    draws: int
    temperature: float
    conformal: Conformal | None

    @classmethod
    def of(cls, model: Model) -> Self:
        wrappers: list[tuple[type[Wrapper], Options]] = []
        inner: object = model.network
        while isinstance(inner, Wrapper):
            wrappers.append((type(inner), inner.options))
            inner = getattr(inner, "network", None)
        kind = type(model.likelihood)
        likelihood = kind if is_storable(kind) else kind.__name__
        return cls(
            ModuleState.of(model),
            wrappers,
            None if kind is FromLayer else likelihood,
            model.likelihood.options,
            model.draws,
            model.temperature,
            model.conformal,
        )

    def restore(self, network: Architecture | None, likelihood: Likelihood | None) -> Model:
        if likelihood is None and isinstance(self.likelihood, str):
            raise ValueError(f"it needs your {self.likelihood}: pass one as likelihood=")
        if likelihood is None and isinstance(self.likelihood, type):
            likelihood = self.likelihood(**self.options)
        with private_randomness(None):
            model = Model(self._wrapped(network), copy.deepcopy(likelihood), draws=self.draws)
        try:
            self.state.load_into(model)
        except RuntimeError as error:
            raise ValueError(f"the network does not match the saved weights: {error}") from None
        model.conformal, model.temperature = self.conformal, self.temperature
        return model

    def _wrapped(self, network: Architecture | None) -> nn.Module:
        kinds = [kind for kind, _ in self.wrappers]
        if network is None and (not kinds or kinds[-1].needs_network):
            raise ValueError("it holds a network's weights: pass its architecture as network=")
        is_factory = callable(network) and not isinstance(network, nn.Module)
        built = network() if is_factory else copy.deepcopy(network)  # type: ignore[operator,misc]
        # The user may pass a network that is wrapped already.
        missing = kinds.index(type(built)) if type(built) in kinds else len(kinds)  # type: ignore[arg-type]
        for kind, options in reversed(self.wrappers[:missing]):
            built = kind.around(built, **options)
        return built  # type: ignore[return-value]
