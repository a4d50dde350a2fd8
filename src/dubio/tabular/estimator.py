"""What `Regressor` and `Classifier` share: reading rows, cross-fitting, novelty and saving."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from time import monotonic
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from dubio import storage
from dubio.checks import as_tensor, check_choice, check_device
from dubio.conformal import Conformal
from dubio.evaluation.novelty import Novelty
from dubio.predictive import Predictive
from dubio.randomness import private_randomness
from dubio.tabular import cells, columns
from dubio.tabular.encoder import Encoder, Layout
from dubio.tabular.folds import MIN_ROWS, Folds, related_rows
from dubio.tabular.frames import as_column, as_frame, spelled_as
from dubio.tabular.methods import METHODS
from dubio.tabular.outcomes import Classes, Quantities
from dubio.tabular.problem import Core, Problem

_CHUNK = 8192
_WILD_WEIGHT = 1e-6
_WILD_NOTE = "the target in row {} lies far beyond all others, so it shaped only the intervals"
_TRAINING_SHARE = 0.9
_Outcomes = TypeVar("_Outcomes", Classes, Quantities)


@storage.storable
@dataclass(frozen=True, eq=False)
class Fitted(Generic[_Outcomes]):
    """Everything that `fit` learns."""

    encoder: Encoder
    layout: Layout
    core: Core
    outcomes: _Outcomes
    conformal: Conformal
    novelty: Novelty
    held_out: dict[str, tuple[float, float]]
    rows: dict[str, int]
    notes: list[str]

    def predict(self, x: Tensor) -> Predictive:
        return self.outcomes.finish(self.core.predict(x))

    def distance(self, cells: list[Tensor]) -> Tensor:
        places = self.layout.places(self.encoder.encode(cells))
        return self.novelty.distance(places, self.encoder.surprises(cells))


@storage.storable
@dataclass(frozen=True, eq=False)
class SavedEstimator:
    options: dict[str, Any]
    fitted: Fitted[Any]


class Estimator(BaseEstimator, ABC, Generic[_Outcomes]):  # type: ignore[misc]
    method: str
    categorical: Any
    dialect: cells.Dialect | None
    device: Any
    time_limit: float | None
    random_state: Any
    fitted_: Fitted[_Outcomes]

    @abstractmethod
    def _read_targets(self, y: Any) -> pd.DataFrame:
        """One column for each target, with NaN or None where it is missing."""

    @abstractmethod
    def _infer_outcomes(self, targets: pd.DataFrame) -> _Outcomes: ...

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None
    ) -> Self:
        """Learn from a table, and calibrate on out-of-fold predictions.

        Rows without a target, or with zero weight, are left out and counted in `rows_`.

        Args:
            groups: A label for each row, or a column's name. Rows of one group are held out
                together, so that intervals hold for new groups. A named column is not an input.
            time: A number or date for each row, or a column's name. Each fold is then scored on
                rows later than those it trained on. A named column stays an input.
        """
        check_choice("method", self.method, METHODS)
        device, dialect = check_device(self.device), self.dialect or cells.Dialect()
        if self.time_limit is not None and not self.time_limit > 0:
            raise ValueError(
                f"time_limit must be a positive number of seconds; got {self.time_limit!r}"
            )
        deadline = self.time_limit and monotonic() + _TRAINING_SHARE * self.time_limit
        if groups is not None and time is not None:
            raise ValueError("pass groups or time, not both")
        frame, named = as_frame(X)
        unused = {groups: "the group"} if isinstance(groups, str) else {}
        groups, time = as_column(groups, "groups", frame), as_column(time, "time", frame)
        n_given = len(frame)
        kept, targets, weight = self._usable_rows(frame, y, sample_weight, MIN_ROWS)
        frame, outcomes = frame if kept.all() else frame[kept], self._infer_outcomes(targets)
        with private_randomness(self._seed(), device), torch.no_grad():
            encoder = Encoder.fit(frame, named, self._categorical(frame), dialect, unused)
            x = encoder.encode(encoder.read(frame), torch.float32)
            layout = encoder.layout(frame)
            latent, spans, wild = outcomes.latent(targets)
            if time is not None:
                folds = Folds.in_time(as_tensor(columns.moments(time[kept], dialect)))
            else:
                labels = None if groups is None else groups[kept]
                units = related_rows(x, latent, labels, discrete=outcomes.discrete)
                folds = Folds.shuffled(units, latent if spans is None else None)
            # A slip in a target would wreck training, but still counts against the intervals.
            trusted = weight.where(~wild, _WILD_WEIGHT)
            problem = Problem(
                x, latent, spans, trusted, layout, outcomes.head, folds, device, deadline
            )
            trained = METHODS[self.method].train(problem)
            outcomes = outcomes.calibrated(problem, trained)
            held_out, rows = outcomes.finish(trained.held_out), trained.rows
            observed = outcomes.observed(targets)
            conformal = Conformal.fit(held_out, observed[rows.numpy()], weight[rows])
            self.fitted_ = Fitted(
                encoder,
                layout,
                trained.core,
                outcomes,
                conformal,
                Novelty.fit(layout.places(x), folds.slices),
                outcomes.scores(held_out, observed, rows, conformal),
                {"used": len(x), "left out": n_given - len(x), "held out": len(rows)},
                trained.notes + [_WILD_NOTE.format(row + 1) for row in frame.index[wild.numpy()]],
            )
        return self

    def predict_dist(self, X: Any) -> Any:
        """The distribution of each row's outcome: a `Predictive`, which answers in arrays."""
        fitted = self._fitted()
        return fitted.predict(fitted.encoder.encode(self._read(X))).as_arrays()

    def novelty(self, X: Any, *, raw: bool = False) -> NDArray[np.float64]:
        """The share of held-out training rows that look less strange than each row, from 0 to 1.

        `raw=True` gives the distance behind it, which does not saturate.
        """
        fitted = self._fitted()
        distance = torch.cat([fitted.distance(chunk) for chunk in self._chunks(X)])
        return (distance if raw else fitted.novelty.rank(distance)).numpy()

    def predict_frame(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """Every answer about each row, in the columns that `dubio predict` writes."""
        fitted, frames = self._fitted(), []
        for chunk in self._chunks(X):
            predictive = fitted.predict(fitted.encoder.encode(chunk)).as_arrays()
            novelty = fitted.novelty.rank(fitted.distance(chunk)).numpy()
            answers = fitted.outcomes.answers(predictive, fitted.conformal, level, novelty)
            frames.append(pd.DataFrame(answers))
        frame = pd.concat(frames, ignore_index=True)
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Base intervals and sets on fresh rows, which gives the split-conformal guarantee."""
        predictive = self.predict_dist(X)
        kept, targets, weight = self._usable_rows(predictive, y, sample_weight, 1)
        observed = self.fitted_.outcomes.observed(targets)
        conformal = Conformal.fit(predictive[kept], observed, weight)
        self.fitted_ = replace(self.fitted_, conformal=conformal)
        return self

    def save(self, path: storage.PathLike) -> None:
        """Write the whole model to one file, for `dubio.load`."""
        options = self.get_params() | {"device": "cpu"}
        if not isinstance(self.random_state, Integral):
            options["random_state"] = None
        for name, value in options.items():
            if hasattr(value, "tolist") or isinstance(value, set | range):
                options[name] = value.tolist() if hasattr(value, "tolist") else list(value)
        storage.write(path, SavedEstimator(options, self._fitted()))

    @property
    def columns_(self) -> dict[str, str]:
        """How each input column is read."""
        return {column.name: column.describe() for column in self._fitted().encoder.columns}

    @property
    def held_out_(self) -> dict[str, tuple[float, float]]:
        """Out-of-fold scores, each beside that of a model that ignores the inputs."""
        return dict(self._fitted().held_out)

    @property
    def rows_(self) -> dict[str, int]:
        """How many rows were used, left out, and scored while held out."""
        return dict(self._fitted().rows)

    @property
    def notes_(self) -> list[str]:
        """What to know about this fit, such as a wild target or chains that did not mix."""
        return list(self._fitted().notes)

    @property
    def target_names_(self) -> list[str]:
        return list(self._fitted().outcomes.names)

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted().encoder.columns)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        if not self._fitted().encoder.named:
            raise AttributeError("the model was fitted on columns without names")
        return np.array(list(self.columns_), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fitted(self) -> Fitted[_Outcomes]:
        if "fitted_" not in vars(self):
            check_is_fitted(self)
        return self.fitted_

    def _seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _categorical(self, frame: pd.DataFrame) -> list[str]:
        given = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        chosen = [] if given is None else given
        return [name if isinstance(name, str) else frame.columns[name] for name in chosen]

    def _usable_rows(
        self, rows: Any, y: Any, sample_weight: Any, minimum: int
    ) -> tuple[NDArray[np.bool_], pd.DataFrame, Tensor]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        targets = self._read_targets(y)
        if len(targets) != len(rows):
            raise ValueError(f"X has {len(rows)} rows and y has {len(targets)}")
        weight = np.ones(len(rows)) if sample_weight is None else np.asarray(sample_weight, float)
        if weight.shape != (len(rows),) or not (np.isfinite(weight) & (weight >= 0)).all():
            raise ValueError(f"sample_weight needs {len(rows)} finite values, none negative")
        kept = targets.notna().all(axis=1).to_numpy() & (weight > 0)
        if kept.sum() < minimum:
            raise ValueError(
                f"at least {minimum} rows are needed; got {kept.sum()} sample(s) with a target "
                "that is not NaN and a weight that is not zero"
            )
        return kept, targets[kept], as_tensor(weight[kept] / weight[kept].mean()).float()

    def _read(self, X: Any) -> list[Tensor]:
        encoder = self._fitted().encoder
        frame, named = as_frame(X)
        names = [column.name for column in encoder.columns]
        if named and encoder.named:
            needed = [c.name for c in encoder.columns if not isinstance(c, columns.Ignored)]
            if absent := [name for name in needed if name not in frame.columns]:
                others = frame.columns.difference(names, sort=False)
                frame = frame.rename(
                    columns={spelled_as(n, others, "the table"): n for n in absent}
                )
        elif frame.shape[1] != len(names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(names)} features as input"
            )
        else:
            frame.columns = pd.Index(names, dtype=object)
        return encoder.read(frame)

    def _chunks(self, X: Any) -> Iterator[list[Tensor]]:
        return map(list, zip(*(values.split(_CHUNK) for values in self._read(X)), strict=True))

    def _answer(self, X: Any, question: Callable[[Any], Tensor]) -> NDArray[Any]:
        """Put `question` to a few rows' `Predictive` at a time, so that memory stays small."""
        fitted = self._fitted()
        parts = (fitted.predict(fitted.encoder.encode(chunk)) for chunk in self._chunks(X))
        return torch.cat([question(part) for part in parts]).numpy()
