"""Opening a saved model of any kind."""

import copy
from typing import Any

from torch import nn

from dubio import likelihoods, storage
from dubio._base.randomness import private_randomness
from dubio.detectors import base as detectors
from dubio.detectors.mahalanobis import Mahalanobis
from dubio.inference.gp import GaussianProcess
from dubio.inference.laplace import Linearised
from dubio.inference.mcmc import Sampled
from dubio.likelihoods import Likelihood
from dubio.model.model import Model, SavedModel
from dubio.nn.dropout import WithDropout
from dubio.nn.stacked import Fused, Members
from dubio.nn.state import adopt
from dubio.tabular.estimators.base import SavedEstimator
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.plausibility import PlausibilityClassifier
from dubio.tabular.estimators.regressor import Regressor

_ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind for kind in (Classifier, PlausibilityClassifier, Regressor)
}
_WRAPPERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Fused, GaussianProcess, Linearised, Members, Sampled, WithDropout)
}
_DETECTORS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Mahalanobis, detectors.Energy, detectors.MaxSoftmax, detectors.NearestNeighbours)
}


def load(
    path: storage.PathLike, *, network: Any = None, likelihood: Likelihood | None = None
) -> Any:
    """Open a file written by `save`. No code in the file is run.

    Args:
        network: For a `Model`, its architecture: a network or a function that builds one. The
            weights go into a copy. An ensemble takes one member or the list of them; a GP takes
            its kernel, or its kernel and mean network. For a detector, the trained network.
        likelihood: For a `Model` with a likelihood of your own, an instance of it.
    """
    saved = storage.read(path)
    if isinstance(saved, SavedEstimator):
        estimator = _ESTIMATORS[saved.kind](**saved.options)
        estimator.fitted_ = saved.fitted
        return estimator
    if isinstance(saved, detectors.SavedDetector):
        if saved.needs_network and network is None:
            raise ValueError(f"{path} scores a network's features: pass that network as network=")
        detector = _DETECTORS[saved.kind](network, **saved.options)
        detector.state = saved.state
        return detector
    if not isinstance(saved, SavedModel):
        raise ValueError(f"{path} does not hold a dubio model")
    if likelihood is None and saved.likelihood != "FromLayer":
        if saved.likelihood not in likelihoods.__all__:
            raise ValueError(f"{path} needs your {saved.likelihood}: pass one as likelihood=")
        likelihood = getattr(likelihoods, saved.likelihood)(**saved.options)
    with private_randomness(None):
        built = _architecture(network, saved.wrappers, path)
    model = Model(built, copy.deepcopy(likelihood), draws=saved.draws)
    try:
        adopt(model, saved.state)
    except RuntimeError as error:
        raise ValueError(f"the network does not match the weights in {path}: {error}") from None
    model.conformal, model.temperature = saved.conformal, saved.temperature
    return model


def _architecture(network: Any, wrappers: list[Any], path: storage.PathLike) -> nn.Module:
    if network is None and [name for name, _ in wrappers] != ["GaussianProcess"]:
        raise ValueError(f"{path} holds a network's weights: pass its architecture as network=")
    is_factory = callable(network) and not isinstance(network, nn.Module)
    built = network() if is_factory else copy.deepcopy(network)
    names = [name for name, _ in wrappers]
    missing = names.index(type(built).__name__) if type(built) in _WRAPPERS.values() else None
    for name, options in reversed(wrappers[:missing]):
        built = _WRAPPERS[name].around(built, **options)
    return built
