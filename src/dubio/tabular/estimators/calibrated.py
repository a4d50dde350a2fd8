"""What `Regressor` and `Classifier` share: cross-fitting, calibration and novelty."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from time import monotonic
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.utils import check_random_state
from torch import Tensor

from dubio import decisions, storage
from dubio._base.checks import as_tensor, check_choice, check_device
from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.evaluation.profile import Profile
from dubio.files import cells
from dubio.files.frames import as_column, as_frame
from dubio.predictive import Predictive
from dubio.tabular.estimators.base import TableEstimator
from dubio.tabular.features import columns
from dubio.tabular.features.encoder import Encoder, Layout
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.folds import MIN_ROWS, Folds, related_rows
from dubio.tabular.methods import METHODS
from dubio.tabular.problem import Core, Problem
from dubio.tabular.targets.outcomes import Classes, Quantities

_CHUNK = 8192
_RESAMPLED = 4000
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
    profiles: list[Profile | None]

    def predict(self, x: Tensor) -> Predictive:
        return self.outcomes.finish(self.core.predict(x))

    def distance(self, cells: Tensor, x: Tensor) -> Tensor:
        return self.novelty.distance(self.layout.places(x), self.encoder.surprises(cells))


class Estimator(TableEstimator[Fitted[_Outcomes]]):
    method: str
    device: Any
    time_limit: float | None
    random_state: Any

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
        deadline = monotonic() + _TRAINING_SHARE * (self.time_limit or np.inf)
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
            read = encoder.read(frame)
            x, profiles = encoder.encode(read, torch.float32), encoder.profiles(read)
            layout = encoder.layout(read)
            del read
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
                Novelty.fit(layout.places(x)[~wild], folds.slices[~wild]),
                outcomes.scores(*_by_weight(held_out, observed, rows, weight), conformal),
                {"used": len(x), "left out": n_given - len(x), "held out": len(rows)},
                trained.notes + [_WILD_NOTE.format(row + 1) for row in frame.index[wild.numpy()]],
                profiles,
            )
        return self

    def predict_dist(self, X: Any) -> Any:
        """The distribution of each row's outcome: a `Predictive`, which answers in arrays."""
        fitted = self._fitted()
        return fitted.predict(fitted.encoder.encode(self.read_cells(X))).as_arrays()

    def novelty(self, X: Any, *, raw: bool = False) -> NDArray[np.float64]:
        """The share of held-out training rows that look less strange than each row, from 0 to 1.

        `raw=True` gives the distance behind it, which does not saturate.
        """
        fitted = self._fitted()
        distance = torch.cat([fitted.distance(*chunk) for chunk in self._chunks(X)])
        return (distance if raw else fitted.novelty.rank(distance)).numpy()

    def predict_frame(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """Every answer about each row, in the columns that `dubio predict` writes."""
        fitted, frames = self._fitted(), []
        for read, x in self._chunks(X):
            predictive = fitted.predict(x).as_arrays()
            novelty = fitted.novelty.rank(fitted.distance(read, x)).numpy()
            answers = fitted.outcomes.answers(predictive, fitted.conformal, level, novelty)
            frames.append(pd.DataFrame(answers))
        frame = pd.concat(frames, ignore_index=True)
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def label_next(self, X: Any, n: int = 10) -> NDArray[np.intp]:
        """The positions of the `n` rows whose outcomes would teach most, with no two much alike."""
        fitted = self._fitted()
        x = fitted.encoder.encode(self.read_cells(X))
        epistemic = fitted.predict(x).epistemic.reshape(len(x), -1)
        worth = (epistemic / epistemic.mean(0).clamp(min=1e-300)).sum(1)
        return decisions.label_next(worth, fitted.layout.places(x).nan_to_num(), n)

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None, *, by: Any = None) -> Self:
        """Base intervals and sets on fresh rows, which gives the split-conformal guarantee.

        `by` is each row's group, or a column's name. Pass it again at prediction, and the guarantee
        holds within every group.
        """
        predictive = self.predict_dist(X)
        kept, targets, weight = self._usable_rows(predictive, y, sample_weight, 1)
        observed = self.fitted_.outcomes.observed(targets)
        conformal = Conformal.fit(
            predictive[kept], observed, weight, None if by is None else self._groups(X, by)[kept]
        )
        self.fitted_ = replace(self.fitted_, conformal=conformal)
        return self

    @property
    def held_out_(self) -> dict[str, tuple[float, float]]:
        """Out-of-fold scores, each beside that of a model that ignores the inputs."""
        return dict(self._fitted().held_out)

    @property
    def notes_(self) -> list[str]:
        """What to know about this fit, such as a wild target or chains that did not mix."""
        return list(self._fitted().notes)

    def _seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _groups(self, X: Any, by: Any) -> Any:
        column = as_column(by, "by", as_frame(X)[0])
        if column is None:
            return None
        codes, keys = cells.keys(column, exact_case=True)
        return np.array(keys, dtype=object)[codes]

    def _regions(self, X: Any, by: Any, question: Callable[..., Tensor]) -> NDArray[Any]:
        """Intervals or sets, from `question(predictive, by=groups)`."""
        groups, starts = None if by is None else self._groups(X, by), count(0, _CHUNK)

        def ask(part: Predictive) -> Tensor:
            start = next(starts)
            return question(part, by=None if groups is None else groups[start : start + _CHUNK])

        return self._answer(X, ask)

    def _chunks(self, X: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """A few rows at a time, as cells and encoded, so that memory stays small."""
        encode = self._fitted().encoder.encode
        return ((read, encode(read)) for read in self.read_cells(X).split(_CHUNK))

    def _answer(self, X: Any, question: Callable[[Any], Tensor]) -> NDArray[Any]:
        predict = self._fitted().predict
        return torch.cat([question(predict(x)) for _, x in self._chunks(X)]).numpy()


def _by_weight(held_out: Any, y: Any, rows: Tensor, weight: Tensor) -> tuple[Any, Any, Tensor]:
    """With unequal weights, the held-out rows drawn in proportion to them."""
    if (weight == weight[0]).all():
        return held_out, y, rows
    edges = weight[rows].double().cumsum(0)
    picks = torch.searchsorted(edges, (torch.arange(_RESAMPLED) + 0.5) * edges[-1] / _RESAMPLED)
    return held_out[picks], y[rows[picks].numpy()], torch.arange(_RESAMPLED)
