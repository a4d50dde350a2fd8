"""Opening a saved model of any kind."""

from torch import nn

from dubio import storage
from dubio._base.output import PathLike
from dubio.detectors.base import BaseDetector, SavedDetector
from dubio.likelihoods import Likelihood
from dubio.model.model import Model, restore_model
from dubio.model.saving import Architecture, SavedModel
from dubio.tabular.estimators import AnyEstimator
from dubio.tabular.estimators.base import SavedEstimator
from dubio.tabular.estimators.calibrated import CalibratedEstimator


def load(
    path: PathLike,
    *,
    network: Architecture | None = None,
    likelihood: Likelihood | None = None,
    estimator: object = None,
) -> AnyEstimator | Model | BaseDetector[object]:
    """Open a file written by `save`, in this release or an earlier one. No code in it is run.

    Args:
        network: For a `Model`, its architecture: a network or a function that builds one. The
            weights go into a copy. An ensemble takes one member or the list of them; a GP takes
            its kernel, or its kernel and mean network. For a detector, the trained network,
            which is refused if its weights are not those that the detector was saved with.
        likelihood: For a `Model` with a likelihood of your own, an instance of it.
        estimator: For a model fitted with `estimator=`, the trained model that it wraps: the
            frozen one, or else the `estimator_` that the fit made.
    """
    saved = storage.read(path)
    try:
        if isinstance(saved, SavedEstimator):
            model = saved.restore()
            if isinstance(model, CalibratedEstimator):
                model.adopt(estimator)
            return model
        if isinstance(saved, SavedDetector):
            return saved.restore(network if isinstance(network, nn.Module) else None)
        if isinstance(saved, SavedModel):
            return restore_model(saved, network, likelihood)
    except ValueError as error:
        raise ValueError(f"cannot open {path}: {error}") from None
    raise ValueError(f"{path} does not hold a dubio model")
