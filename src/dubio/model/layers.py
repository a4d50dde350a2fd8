"""Finding the layers that play a role in a network."""

from collections.abc import Sequence

from torch import nn

from dubio.nn import roles


def separate_networks(network: nn.Module) -> Sequence[nn.Module]:
    """An ensemble's members, if they run in turn, and otherwise the network itself."""
    members = network.separate_networks() if isinstance(network, roles.Stacked) else ()
    return members or [network]


def terminals(network: nn.Module) -> list[nn.Module]:
    """The last distribution layer, or each member's."""
    found = [distribution_layers(member) for member in separate_networks(network)]
    if not all(found):
        raise ValueError(
            f"member {found.index([])} does not end in a DistributionLambda, though others do; end "
            "every member in one, or none of them and pass a likelihood"
        )
    return [layers[-1] for layers in found]


def distribution_layers(network: nn.Module) -> list[roles.DistributionLayer]:
    return [m for m in own_layers(network) if isinstance(m, roles.DistributionLayer)]


def own_layers(network: nn.Module) -> list[nn.Module]:
    """Every layer, but not those inside a weight's prior or posterior."""
    weights = (m for m in network.modules() if isinstance(m, roles.WeightDistribution))
    inside = {layer for owner in weights for layer in owner.modules()}
    return [layer for layer in network.modules() if layer not in inside]
