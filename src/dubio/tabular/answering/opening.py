"""Opening a model file to predict with, without the estimator around it."""

from typing import Any

from dubio import storage
from dubio._base.output import PathLike
from dubio.tabular import methods  # noqa: F401  These register the tags that a model may hold.
from dubio.tabular.answering.predictor import Predictor
from dubio.tabular.compact import student  # noqa: F401
from dubio.tabular.fitting import labels  # noqa: F401

_KINDS = ("estimator.regressor", "estimator.classifier")


def predictor_in(path: PathLike) -> Predictor[Any] | None:
    """None if the file holds something else, or a model that needs the user's own."""
    stored = storage.Stored.at(path)
    if stored.tag_of("kind") not in _KINDS:
        return None
    predictor: Predictor[Any] = Predictor()
    predictor.fitted_ = stored.built("fitted")  # type: ignore[assignment]
    return predictor if predictor.fitted_.given is None else None
