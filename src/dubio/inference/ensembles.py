"""Deep ensembles and Monte Carlo dropout."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations

from torch import Tensor, nn

from dubio._base.randomness import private_randomness
from dubio.inference.noise import with_fitted_scale
from dubio.inference.optimism import repair_optimism
from dubio.likelihoods import Likelihood
from dubio.model import Model
from dubio.nn import stack
from dubio.nn.dropout import WithDropout


def ensemble(
    networks: Callable[[], nn.Module] | Sequence[nn.Module],
    likelihood: Likelihood | None = None,
    *,
    members: int = 10,
    seed: int | None = None,
) -> Model:
    """A deep ensemble (Lakshminarayanan et al. 2017), from a list of networks or their factory.

    The result is a `Model`, whose `predict` takes inputs `[N, ...]` as the network does.

    A factory is called `members` times. The networks are copied, so yours stay as they are.
    """
    if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
        raise TypeError(
            "copies of one network would agree on everything: pass a function that builds a new "
            "network, or a list of networks"
        )
    if callable(networks) and not isinstance(networks, nn.ModuleList):
        with private_randomness(seed):
            networks = [networks() for _ in range(members)]
    built = list(networks)
    if len(built) < 2:
        raise ValueError(f"an ensemble needs at least 2 members; got {len(built)}")
    if any(_same(a.state_dict(), b.state_dict()) for a, b in combinations(built, 2)):
        raise ValueError(
            "two members have identical weights, so they would understate epistemic uncertainty; "
            "build each one afresh, with no fixed seed inside the factory"
        )
    return Model(stack(built), likelihood)


def mc_dropout(
    network: nn.Module,
    likelihood: Likelihood | None = None,
    draws: int = 30,
    *,
    loader: Iterable[object] | None = None,
) -> Model:
    """Predict with the network's own dropout left on (Gal and Ghahramani 2016).

    The result is a `Model`, whose `predict` takes inputs `[N, ...]` as the network does.

    The network is shared, not copied. Its weights, buffers and modes stay as they are.

    Args:
        loader: `(x, y)` batches that fit a "learned" scale. Without them, the scale must have been
            trained by the time the model predicts.
    """
    if loader is not None:
        likelihood = with_fitted_scale(Model(network, likelihood), loader, "loader=").likelihood
    model = Model(WithDropout(network), likelihood, draws=draws)
    model.needs_fitted_scale = True
    if loader is not None:
        repair_optimism(model, network, loader)
    return model


def _same(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)
