"""What `Regressor` and `Classifier` share: cross-fitting and calibration."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state
from torch import Tensor

from dubio._base.arrays import TensorLike
from dubio._base.checks import as_tensor, check_choice, check_device
from dubio._base.distributed import single_process
from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.calibration.overlap import RowSketch, row_hashes
from dubio.evaluation.scores import held_out_scores
from dubio.files.table import Table, TableLike, as_column
from dubio.predictive import Predictive, RegressionPredictive
from dubio.tabular.estimators import notes
from dubio.tabular.estimators.fitted import Fitted, Targets
from dubio.tabular.estimators.predicting import PredictingEstimator
from dubio.tabular.estimators.training_set import TrainingSet, table_of
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.features.words import (
    Sparse,
    words_of,
)
from dubio.tabular.folds import MIN_ROWS
from dubio.tabular.ignorance.measuring import Variations, measure
from dubio.tabular.members.own import given
from dubio.tabular.members.own.options import check_estimator, described
from dubio.tabular.methods import METHODS
from dubio.tabular.problem import MemberScore, Problem, Rows, Trained

Seed = int | np.random.RandomState | None

# Of a time limit. The rest is left for calibration and novelty.
_TRAINING_SHARE = 0.9


class CalibratedEstimator(PredictingEstimator[Targets]):
    method: str
    device: torch.device | str
    time_limit: float | None
    random_state: Seed
    estimator: given.Estimator
    keep_rows: bool

    @abstractmethod
    def _infer_targets(self, outcomes: pd.DataFrame, y: TableLike, numbers: Tensor) -> Targets:
        """From the usable `outcomes`, `y` as it was written, and the encoded numbers."""

    def _without_sentinels(self, y: TableLike) -> tuple[TableLike, list[str]]:
        """With a gap for each code that stands for one, and a note about it."""
        return y, []

    @single_process()
    def fit(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None = None,
        *,
        groups: TensorLike | None = None,
        time: TensorLike | None = None,
    ) -> Self:
        """Learn from a table, and calibrate on out-of-fold predictions.

        Rows without a target, or with zero weight, are left out and counted in `rows_`.

        Args:
            groups: A label for each row, or a column's name. Rows of one group are held out
                together, so that intervals hold for new groups. A named column is not an input.
            time: A number or date for each row, or a column's name. Each fold is then scored on
                rows later than those it trained on. A named column stays an input.
        """
        self._check_options(groups, time)
        device, deadline = check_device(self.device), self._deadline()
        whole, wide, words = table_of(X)
        unused = {groups: "the group"} if isinstance(groups, str) else {}
        with private_randomness(self._seed(), device), torch.no_grad():
            data, found = self._training_set(whole, y, sample_weight, unused, time)
            kept = data.kept
            labels = None if groups is None else as_column(groups, "groups", whole.frame)[kept]
            times = None if time is None else as_column(time, "time", whole.frame)[kept]
            problem, outliers = data.problem(labels, times, device)
            reads_words = self.method == "ensemble" and self.estimator is None
            vocabularies = data.vocabularies() if reads_words else []
            words = words_of(data.table.frame, vocabularies) if words is None else words[kept]
            problem = replace(problem, deadline=deadline, words=words, keep_rows=self.keep_rows)

            model = own = inputs = None
            if self.estimator is None:
                trained = METHODS[self.method].train(problem)
            else:
                model = described(self.estimator, X, whole, data.targets, unused)
                inputs = given.take(model.inputs(X, whole), np.flatnonzero(kept))
                observed = data.targets.observed(data.outcomes)
                trained, model, own = given.train(problem, model, self.estimator, inputs, observed)

            fitted = self._calibrated(data, problem, trained, outliers, found)
            vocabularies = vocabularies if _reads_words(trained) else []
            fitted = replace(fitted, vocabularies=vocabularies, sparse_columns=wide, given=model)
            ask = partial(_asked, fitted, words, own, inputs)
            distances = fitted.novelty.held_out_distances
            ignorance = measure(
                problem, data.encoder, data.cells, ask, distances, reads_cells=model is None
            )
        self.fitted_ = replace(fitted, ignorance=ignorance)
        if model is not None:
            self.estimator_ = own
        return self

    def _training_set(
        self,
        whole: Table,
        y: TableLike,
        sample_weight: TensorLike | None,
        unused: dict[str, str],
        time: object,
    ) -> tuple[TrainingSet[Targets], list[str]]:
        """Also the notes on what was set aside."""
        usable, found = (y, []) if y is None else self._without_sentinels(y)
        kept, outcomes, weight = self._usable_rows(
            len(whole.frame), usable, sample_weight, MIN_ROWS
        )
        table = whole if kept.all() else whole.holding(whole.frame[kept])
        order = time if isinstance(time, str) else None
        encoder = self._fit_encoder(table, unused, self.keep_rows, order)
        cells = encoder.read(table)
        x, layout, profiles = encoder.encode_training(cells)
        targets = self._infer_targets(outcomes, y, x[:, : layout.n_numbers])
        fields = table, kept, outcomes, weight, encoder, cells, x, layout, profiles
        return TrainingSet(*fields, targets), found

    def _calibrated(
        self,
        data: TrainingSet[Targets],
        problem: Problem,
        trained: Trained,
        outliers: Tensor,
        found: list[str],
    ) -> Fitted[Targets]:
        targets = data.targets.calibrated(problem, trained)
        rows: Tensor = trained.rows
        held_out, observed = targets.finish(trained.held_out), targets.observed(data.outcomes)
        conformal = Conformal.fit(held_out, observed[rows.numpy()], data.weight[rows]).unlinked()
        points = data.layout.coordinates(data.x)
        novelty = Novelty.fit(points[~outliers], problem.folds.blocks[~outliers])
        scores = held_out_scores(held_out, conformal, observed, rows, data.weight)
        score = scores["log loss" if problem.head.classifies else "CRPS"][0]
        remarks = [
            *trained.notes,
            *found,
            *notes.on_outliers(data.table.frame.index[outliers.numpy()]),
            *notes.on_ids(data.encoder),
            *notes.on_units(data.table.frame),
            *notes.on_weights(data.weight[rows]),
            *notes.on_leaks(problem, data.encoder, data.cells),
        ]
        return Fitted(
            encoder=data.encoder,
            layout=data.layout,
            core=trained.core,
            targets=targets,
            conformal=conformal,
            novelty=novelty,
            held_out=scores,
            rows={"used": len(points), "left out": int((~data.kept).sum()), "held out": len(rows)},
            notes=remarks,
            profiles=data.profiles,
            members=trained.members or [MemberScore(self.method, 1.0, score)],
            holds_rows=trained.holds_rows,
            sketch=RowSketch.fit(_hashes(data.cells, targets.as_numbers(data.outcomes))),
        )

    def calibrate(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None = None,
        *,
        by: TensorLike | None = None,
    ) -> Self:
        """Base intervals and sets on fresh rows, which gives the split-conformal guarantee.

        `by` is each row's group, or a column's name. The guarantee then holds within every group.
        A name is remembered, but the groups themselves must be passed again at prediction.

        Training rows are refused. An inferred bound that these rows contradict is removed.
        """
        fitted = self._fitted()
        predictive = self._predictive(X)
        y = self._without_sentinels(fitted.targets.read(y, fitted.encoder.dialect))[0]
        kept, outcomes, weight = self._usable_rows(len(predictive), y, sample_weight, 1)
        groups = None if by is None else np.asarray(self.groups_of(X, by))[kept]
        observed = fitted.targets.observed(outcomes)
        if fitted.sketch is not None:
            numbers = fitted.targets.as_numbers(outcomes)
            fitted.sketch.check_fresh(_hashes(self.read_cells(X)[as_tensor(kept)], numbers))
        targets = self._allowing(fitted.targets, outcomes)
        if isinstance(predictive, RegressionPredictive):
            predictive = replace(predictive, target_map=targets.target_map)
        conformal = Conformal.fit(predictive[kept], observed, weight, groups).unlinked()
        column = by if isinstance(by, str) else None
        self.fitted_ = replace(fitted, targets=targets, conformal=conformal, calibrated_by=column)
        return self

    def _allowing(self, targets: Targets, outcomes: pd.DataFrame) -> Targets:
        """The targets, without any guess about them that these outcomes contradict."""
        return targets

    def adopt(self, estimator: given.Estimator) -> None:
        """Give a loaded model back the user's own, which its file does not hold."""
        model = self._fitted().given
        if model is None:
            if estimator is not None:
                raise ValueError("it was fitted without estimator=, so it takes none")
            return
        if estimator is None:
            raise ValueError(
                f"it wraps a {model.kind}, which a model file cannot hold; open it in Python with "
                "dubio.load(path, estimator=your_trained_model)"
            )
        self.estimator_ = given.unfrozen(estimator)
        model.check_same(self.estimator_)
        self.estimator = FrozenEstimator(self.estimator_) if model.frozen else self.estimator_

    def _holds_rows_unasked(self) -> bool:
        return self._fitted().holds_rows and not self.keep_rows

    def _check_options(self, groups: object, time: object) -> None:
        check_choice("method", self.method, METHODS)
        if groups is not None and time is not None:
            raise ValueError("pass groups or time, not both")
        if self.estimator is not None:
            check_estimator(self.estimator, self.method, classifies=is_classifier(self))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _deadline(self) -> float:
        limit = np.inf if self.time_limit is None else self.time_limit
        if not limit > 0:
            raise ValueError(f"time_limit must be a positive number of seconds; got {limit!r}")
        return monotonic() + _TRAINING_SHARE * limit

    def _seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _hashes(cells: Tensor, outcomes: Tensor) -> NDArray[np.uint64]:
    return row_hashes(torch.cat([cells.float(), outcomes.reshape(len(cells), -1).float()], 1))


def _asked(
    fitted: Fitted[Targets],
    words: Sparse | None,
    estimator: given.Estimator,
    X: given.Inputs,
    asked: Variations,
) -> Predictive:
    """About variations of the training rows, whose `words` and inputs to the user's model stay."""
    rows = asked.rows.numpy()
    answers = None
    if fitted.given is not None:
        names = [column.name for column in fitted.encoder.columns]
        answers = fitted.given.answers(
            estimator, given.varied(X, names, asked.rows, asked.columns, asked.donors)
        )
    own_words = None if words is None else words[rows]
    return fitted.believed(Rows(fitted.encoder.encode(asked.cells), own_words, answers))


def _reads_words(trained: Trained) -> bool:
    return any(member.name == "linear" and member.weight for member in trained.members)
