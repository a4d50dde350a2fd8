"""Opening a saved model of any kind."""

import copy
from typing import Any

from torch import nn

from dubio import likelihoods, storage
from dubio.likelihoods import Likelihood
from dubio.model import Model, SavedModel
from dubio.nn import Stacked, stack
from dubio.randomness import private_randomness
from dubio.tabular.classifier import Classifier
from dubio.tabular.estimator import SavedEstimator
from dubio.tabular.outcomes import Classes
from dubio.tabular.regressor import Regressor


def load(
    path: storage.PathLike, *, network: Any = None, likelihood: Likelihood | None = None
) -> Any:
    """Open a file written by `save`. No code in the file is run.

    Args:
        network: For a `Model`, its architecture: a network or a function that builds one. An
            ensemble takes one member, or the list of them. The weights go into a copy.
        likelihood: For a `Model` with a likelihood of your own, an instance of it.
    """
    saved = storage.read(path)
    if isinstance(saved, SavedEstimator):
        kind = Classifier if isinstance(saved.fitted.outcomes, Classes) else Regressor
        estimator = kind(**saved.options)
        estimator.fitted_ = saved.fitted
        return estimator
    if not isinstance(saved, SavedModel):
        raise ValueError(f"{path} does not hold a dubio model")
    if network is None:
        raise ValueError(f"{path} holds a network's weights: pass its architecture as network=")
    if likelihood is None:
        if saved.likelihood not in likelihoods.__all__:
            raise ValueError(f"{path} needs your {saved.likelihood}: pass one as likelihood=")
        likelihood = getattr(likelihoods, saved.likelihood)(**saved.options)
    model = Model(_architecture(network, saved.members), copy.deepcopy(likelihood))
    dtypes = {value.dtype for value in saved.state.values() if value.is_floating_point()}
    if len(dtypes) == 1:
        model.to(dtypes.pop())
    try:
        model.load_state_dict(saved.state)
    except RuntimeError as error:
        raise ValueError(f"the network does not match the weights in {path}: {error}") from None
    model.conformal = saved.conformal
    return model


def _architecture(network: Any, members: int | None) -> nn.Module:
    if isinstance(network, list | tuple):
        return stack(network)
    with private_randomness(None):
        built = copy.deepcopy(network) if isinstance(network, nn.Module) else network()
    return built if members is None or isinstance(built, Stacked) else stack([built] * members)
