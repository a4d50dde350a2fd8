"""The roles that a layer can play. They are all that `Model` and `fit` know about layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

from torch import Tensor, nn
from torch.distributions import Distribution

Options = dict[str, object]


class RandomLayer(nn.Module):
    """Gives a model several opinions by drawing at random."""

    def draw(self, count: int) -> Tensor | None:
        """Whatever all rows share, such as weights: one for each draw."""


class DistributionLayer(RandomLayer, ABC):
    """Can end a network as its likelihood. Anywhere else it draws."""

    @abstractmethod
    def distribution(self, x: Tensor) -> Distribution: ...


class Stacked(nn.Module):
    """Marks a layer that puts the axis of opinions in front of the rows."""

    def separate_networks(self) -> Sequence[nn.Module]:
        """The members, if they run in turn, so that their own layers never see that axis."""
        return ()


class Penalised(Protocol):
    """Every layer with this method, a user's own too. Its KL divergence joins the loss."""

    def kl(self) -> Tensor: ...


def is_penalised(layer: nn.Module) -> TypeGuard[Penalised]:
    return callable(getattr(layer, "kl", None))


class WeightDistribution(nn.Module):
    """A prior or posterior over weights. The layers inside it play no role in the network."""


class StartsFromData(nn.Module, ABC):
    """Is shown some rows before it trains."""

    @abstractmethod
    def start(self, x: Tensor, y: Tensor | None) -> Tensor | None:
        """Returns the noise left in `y` (`[N, D]`), which is given if outputs are its means."""

    @abstractmethod
    def start_scales(self, raw: Tensor, noise: Tensor) -> None:
        """Start the outputs that follow the means at `raw`, which stands for this noise."""


class OutputUnits(NamedTuple):
    """An output z becomes level + gain * z. If it `is_scale`, its scale is times `gain`."""

    level: Tensor
    gain: Tensor
    is_scale: Tensor


class AdaptsToPlace(nn.Module, ABC):
    """If it `adapts`, it is told before it trains what it reads and whether it gives the output."""

    adapts: bool
    feature_axis: int

    @property
    @abstractmethod
    def needs_units(self) -> bool: ...

    @abstractmethod
    def take_inputs(self, rows: Tensor, is_raw: Tensor) -> None:
        """`rows` is `[N, features]`. Raw features are in the user's units."""

    @abstractmethod
    def take_place(self, is_output: bool, classifies: bool = False) -> None: ...

    @abstractmethod
    def take_units(self, units: OutputUnits) -> None: ...


class Wrapper(nn.Module):
    """What dubio builds around a user's network. A file records its tag and `options`."""

    needs_network = True

    @property
    def options(self) -> Options:
        return {}

    @classmethod
    def around(cls, network: Any) -> nn.Module:
        """An empty one of these, around the user's architecture. It also takes the `options`."""
        return cls(network)
