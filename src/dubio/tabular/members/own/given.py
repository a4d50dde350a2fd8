"""The user's own scikit-learn style model, as the pool's one member."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.arrays import Floats, Labels, Positions
from dubio._base.checks import as_tensor, listed
from dubio.files.dates import DateStyle
from dubio.files.table import Table, spelled_as
from dubio.predictive import Predictive
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable
from dubio.tabular import pool
from dubio.tabular.members.anchored import Anchored
from dubio.tabular.members.base import Candidate
from dubio.tabular.members.own.probe import Probe
from dubio.tabular.members.own.seen_rows import check_unseen
from dubio.tabular.problem import Problem, Rows, Trained

# Anything with `fit` and `predict`, and whatever that takes as X. Neither has a common type.
Estimator = Any
Inputs = Any

_MIN_PROBABILITY = 1e-4  # Forests and neighbours give exact zeros, which no finite data supports.


@storable("member.given")
@dataclass(frozen=True, eq=False)
class GivenMember:
    anchored: Anchored

    def predict(self, rows: Rows) -> Predictive:
        assert rows.answers is not None
        return self.anchored.around(rows.answers, rows.x)


@storable("given_model")
@dataclass(frozen=True, eq=False)
class GivenModel:
    """How to ask the user's model, which is not stored, and how to know it again.

    It reads the `columns`, or all if that is None, and those in `categories` with pandas' category
    type. Those in `dates` it reads as seconds. A classifier has `labels`, and knows them by
    their positions if `by_position`.
    """

    kind: str
    frozen: bool
    columns: list[str] | None
    target_map: TargetMap
    labels: list[str | float] | None
    by_position: bool = False
    min_probability: float = _MIN_PROBABILITY
    probe: Probe | None = None
    categories: list[str] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)

    def inputs(self, X: Inputs, table: Table) -> Inputs:
        """`X` in the form that it came in, but with a frame's columns matched by name."""
        if self.columns is None:
            is_own = isinstance(X, np.ndarray | pd.Series | pd.DataFrame)
            is_texts = isinstance(X, list | tuple) and all(isinstance(cell, str) for cell in X)
            if scipy.is_sparse(X):
                return X.tocsr()
            return X if is_own or is_texts else table.frame.to_numpy()
        frame = table.frame
        if not table.named:
            return frame.set_axis(self.columns, axis=1)
        names = [spelled_as(name, frame.columns, "the table") for name in self.columns]
        frame = frame[names].set_axis(self.columns, axis=1)
        frame = frame.assign(**{name: DateStyle().read(frame[name]) for name in self.dates})
        plain = [name for name in self.categories if frame[name].dtype != "category"]
        return frame.astype(dict.fromkeys(plain, "category")) if plain else frame

    def own_answers(self, estimator: Estimator, X: Inputs) -> Floats | Labels:
        answers = np.asarray(estimator.predict(X))
        answers = answers[:, 0] if answers.shape[1:] == (1,) else answers
        return np.array(self.labels)[answers.astype(int)] if self.by_position else answers

    def answers(self, estimator: Estimator, X: Inputs) -> Tensor:
        """`[N, targets]` on the latent scale, or centred log probabilities `[N, classes]`."""
        if self.labels is None:
            numbers = as_tensor(self.own_answers(estimator, X).astype(float))
            if not numbers.isfinite().all():
                raise ValueError(f"the {self.kind} predicted NaN or infinity")
            if numbers.shape[1:].numel() != self.target_map.shift.numel():
                raise ValueError(
                    f"the {self.kind} gives {numbers.shape[1:].numel()} numbers for each row, but "
                    f"y has {self.target_map.shift.numel()} target(s)"
                )
            return self.target_map.invert(numbers)[0].reshape(len(numbers), -1)
        logs = as_tensor(self._probabilities(estimator, X)).clamp(min=self.min_probability).log()
        return logs - logs.mean(1, keepdim=True)

    def _probabilities(self, estimator: Estimator, X: Inputs) -> Floats:
        from scipy.special import softmax

        known = np.asarray(estimator.classes_)
        if hasattr(estimator, "predict_proba"):
            own = np.asarray(estimator.predict_proba(X))
        elif hasattr(estimator, "decision_function"):
            scores = np.asarray(estimator.decision_function(X))
            own = softmax(np.c_[0 * scores, scores] if scores.ndim == 1 else scores, axis=1)
        else:
            own = softmax(np.asarray(estimator.predict(X))[:, None] == known, axis=1)
        assert self.labels is not None
        positions = known if self.by_position else pd.Index(self.labels).get_indexer(known)
        probabilities = np.zeros((len(own), len(self.labels)))
        probabilities[:, positions] = own
        return probabilities

    def check_same(self, estimator: Estimator) -> None:
        if type(estimator).__name__ != self.kind:
            raise ValueError(f"it was saved around a {self.kind}; got {type(estimator).__name__}")
        if self.probe and not self.probe.matches(lambda X: self.answers(estimator, X)):
            raise ValueError(f"this {self.kind} answers differently from the one it was saved with")

    def with_probe(self, estimator: Estimator, X: Inputs) -> Self:
        return replace(self, probe=Probe.fit(X, lambda rows: self.answers(estimator, rows)))


def is_frozen(estimator: Estimator) -> bool:
    from sklearn.frozen import FrozenEstimator

    return isinstance(estimator, FrozenEstimator)


def unfrozen(estimator: Estimator) -> Estimator:
    return estimator.estimator if is_frozen(estimator) else estimator


def take(X: Inputs, rows: Positions) -> Inputs:
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[rows]
    return [X[row] for row in rows] if isinstance(X, list | tuple) else X[rows]


def varied(
    X: Inputs, names: list[str], rows: Tensor, columns: Tensor | None, donors: Tensor | None
) -> Inputs:
    """These `rows`, each with one of the `columns` (a place among `names`) from its donor."""
    if columns is None or donors is None or np.ndim(X[:1]) != 2 or scipy.is_sparse(X):
        return take(X, rows.numpy())
    sources = donors.where(columns == torch.arange(len(names))[:, None], rows).numpy()
    if isinstance(X, np.ndarray):
        return np.take_along_axis(X, sources.T, 0)
    by_name = dict(zip(names, sources, strict=True))
    taken = (
        own.iloc[by_name.get(str(name), sources[place])]
        for place, (name, own) in enumerate(X.items())
    )
    return pd.concat([own.reset_index(drop=True) for own in taken], axis=1)


def train(
    problem: Problem,
    given: GivenModel,
    estimator: Estimator,
    X: Inputs,
    y: Floats | Labels,
    final: Estimator = None,
) -> tuple[Trained, GivenModel, Estimator]:
    """Also how to ask the model, and the model itself: as it was, or fitted on every row.

    `final` is that model, if an earlier call has made and checked it.
    """
    is_known = final is not None
    folds = problem.folds
    if given.frozen:
        final = unfrozen(estimator)
        _check_labels(final, given)
        rows, answers = torch.arange(len(problem)), given.answers(final, X)
        if not is_known:
            check_unseen(problem, answers, given.kind)
    else:
        if not is_known:
            given, final = _fitted_on_all(problem, given, estimator, X, y)
        y = problem.y.numpy() if given.by_position else y
        parts = [_held_out(problem, given, estimator, X, y, fold) for fold in range(folds.count)]
        rows, answers = folds.rows, torch.cat(parts)
    anchored, held_out = Anchored.fit(problem, rows, answers)
    trained = pool.trained(problem, rows, [Candidate(given.kind, GivenMember(anchored), held_out)])
    return trained, given if is_known else given.with_probe(final, X), final


def _held_out(
    problem: Problem,
    given: GivenModel,
    estimator: Estimator,
    X: Inputs,
    y: Floats | Labels,
    fold: int,
) -> Tensor:
    folds = problem.folds
    try:
        model = _fitted(estimator, X, y, problem.weight, folds.trained(fold))
        return given.answers(model, take(X, folds.scored(fold).numpy()))
    except ValueError as error:
        raise ValueError(
            f"the {given.kind} failed when some rows were held out from it, as happens with a "
            f"category or class that few rows have; let it ignore unknown values: {error}"
        ) from error


def _check_labels(estimator: Estimator, given: GivenModel) -> None:
    if given.labels is None:
        return
    if unknown := [
        own for own in np.asarray(estimator.classes_).tolist() if own not in given.labels
    ]:
        raise ValueError(
            f"the {given.kind} predicts {listed(unknown)}, which y lacks; give rows of every "
            "class, labelled as they were in its training"
        )


def _fitted_on_all(
    problem: Problem, given: GivenModel, estimator: Estimator, X: Inputs, y: Floats | Labels
) -> tuple[GivenModel, Estimator]:
    every = torch.arange(len(problem))
    try:
        return given, _fitted(estimator, X, y, problem.weight, every)
    except ValueError as error:
        # XGBoost takes classes only as 0, 1, 2, ...
        if given.labels is None or "classes" not in str(error):
            raise
    model = _fitted(estimator, X, problem.y.numpy(), problem.weight, every)
    return replace(given, by_position=True), model


def _fitted(
    estimator: Estimator, X: Inputs, y: Floats | Labels, weight: Tensor, rows: Tensor
) -> Estimator:
    from sklearn.base import clone
    from sklearn.pipeline import Pipeline

    try:
        model = clone(estimator)
    except RuntimeError:  # CatBoost copies a list of `cat_features`, which `clone` forbids.
        model = copy.deepcopy(estimator)
    options = {}
    if (weight != weight[0]).any():
        inner = model.estimator if hasattr(model, "cv") and hasattr(model, "estimator") else model
        step = f"{inner.steps[-1][0]}__" if isinstance(inner, Pipeline) else ""
        options[f"{step}sample_weight"] = weight[rows].double().numpy()
    model.fit(take(X, rows.numpy()), y[rows.numpy()], **options)
    return model
