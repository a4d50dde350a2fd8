"""What `Regressor` and `Classifier` share: cross-fitting and calibration."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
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
from dubio.files.dates import timestamps
from dubio.files.table import Table, TableLike, as_column, as_table
from dubio.predictive import Predictive, RegressionPredictive
from dubio.tabular.estimators import notes
from dubio.tabular.estimators.fitted import Fitted, Targets
from dubio.tabular.estimators.predicting import PredictingEstimator
from dubio.tabular.features.columns import REPEATED_ID, Ignored, Text
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.novelty import Novelty
from dubio.tabular.features.words import (
    MAX_DENSE_COLUMNS,
    Sparse,
    SparseColumns,
    Vocabulary,
    as_sparse,
    words_of,
)
from dubio.tabular.folds import MIN_ROWS, Folds, related_rows
from dubio.tabular.ignorance.measuring import Variations, measure
from dubio.tabular.members import given
from dubio.tabular.methods import METHODS
from dubio.tabular.problem import MemberScore, Problem, Rows, Trained
from dubio.tabular.targets.classes import ClassTarget

Seed = int | np.random.RandomState | None

# Of a time limit. The rest is left for calibration and novelty.
_TRAINING_SHARE = 0.9
# A slip in a target would wreck training, but still counts against the intervals.
_OUTLIER_WEIGHT = 1e-6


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
        whole, wide, words = _table_of(X)
        frame = whole.frame
        usable, found = (y, []) if y is None else self._without_sentinels(y)
        kept, outcomes, weight = self._usable_rows(len(frame), usable, sample_weight, MIN_ROWS)
        group_labels = None if groups is None else as_column(groups, "groups", frame)[kept]
        times = None if time is None else as_column(time, "time", frame)[kept]
        table = whole if kept.all() else whole.holding(frame[kept])
        unused = {groups: "the group"} if isinstance(groups, str) else {}
        seed = self._seed()
        with private_randomness(seed, device), torch.no_grad():
            encoder = self._fit_encoder(
                table, unused, self.keep_rows, order=time if isinstance(time, str) else None
            )
            cells = encoder.read(table)
            x, layout, profiles = encoder.encode_training(cells)
            targets = self._infer_targets(outcomes, y, x[:, : layout.n_numbers])
            observed = targets.observed(outcomes)
            if group_labels is None:
                group_labels = _unstored_units(encoder, table)
            vocabularies = self._vocabularies(encoder, table)
            words = words_of(table.frame, vocabularies) if words is None else words[kept]
            latent, spans, outliers = targets.latent(outcomes)
            if times is not None:
                folds = Folds.in_time(as_tensor(timestamps(times, encoder.dialect)))
            else:
                units = related_rows(x, latent, group_labels, discrete=targets.discrete)
                folds = Folds.shuffled(units, strata=latent if spans is None else None)

            trusted = weight.where(~outliers, _OUTLIER_WEIGHT)
            problem = Problem(
                x, latent, spans, trusted, layout, targets.head, folds, device, deadline
            )
            problem = replace(
                problem, target_map=targets.target_map, words=words, keep_rows=self.keep_rows
            )
            model = own = inputs = None
            if self.estimator is None:
                trained = METHODS[self.method].train(problem)
            else:
                model = self._given_model(X, whole, targets, unused)
                inputs = given.take(model.inputs(X, whole), np.flatnonzero(kept))
                trained, model, own = given.train(problem, model, self.estimator, inputs, observed)

            targets = targets.calibrated(problem, trained)
            held_out, rows = targets.finish(trained.held_out), trained.rows
            conformal = Conformal.fit(held_out, observed[rows.numpy()], weight[rows]).unlinked()
            novelty = Novelty.fit(layout.coordinates(x)[~outliers], folds.blocks[~outliers])
            scores = held_out_scores(held_out, conformal, observed, rows, weight)
        found += notes.on_outliers(table.frame.index[outliers.numpy()]) + notes.on_units(
            table.frame
        )
        found += notes.on_weights(weight[rows]) + notes.on_leaks(problem, encoder, cells)
        alone = MemberScore(
            self.method, 1.0, scores.get("CRPS", scores.get("log loss", [np.nan]))[0]
        )
        fitted = Fitted(
            encoder=encoder,
            layout=layout,
            core=trained.core,
            targets=targets,
            conformal=conformal,
            novelty=novelty,
            held_out=scores,
            rows={"used": len(x), "left out": len(frame) - len(x), "held out": len(rows)},
            notes=trained.notes + found,
            profiles=profiles,
            members=trained.members or [alone],
            vocabularies=vocabularies if _reads_words(trained) else [],
            sparse_columns=wide,
            given=model,
            holds_rows=trained.holds_rows,
        )
        ask = partial(_asked, fitted, words, own, inputs)
        with private_randomness(seed), torch.no_grad():
            distances = novelty.held_out_distances
            ignorance = measure(problem, encoder, cells, ask, distances, reads_cells=model is None)
        sketch = RowSketch.fit(_hashes(cells, targets.as_numbers(outcomes)))
        self.fitted_ = replace(fitted, ignorance=ignorance, sketch=sketch)
        if model is not None:
            self.estimator_ = own
        return self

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
        y = fitted.targets.read(y, fitted.encoder.dialect)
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
        if self.estimator is None:
            return
        if self.method != "ensemble":
            raise ValueError("estimator= takes the place of a method; pass only one of them")
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "predict"):
            raise TypeError(
                f"estimator must be a model with fit and predict; got {self.estimator!r}"
            )
        if is_classifier(self) != given.classifies(self.estimator, default=is_classifier(self)):
            other = "Regressor" if is_classifier(self) else "Classifier"
            raise TypeError(
                f"a {type(given.unfrozen(self.estimator)).__name__} needs dubio.{other}"
            )

    def _given_model(
        self, X: TableLike, table: Table, targets: Targets, unused: Collection[str]
    ) -> given.GivenModel:
        own, frozen = given.unfrozen(self.estimator), given.is_frozen(self.estimator)
        columns = None
        if table.named and not isinstance(X, pd.Series):
            columns = [name for name in table.frame.columns if name not in unused]
            # A trained model may read only some of them, in its own order.
            trained_on = list(getattr(own, "feature_names_in_", ())) if frozen else []
            columns = trained_on if trained_on and set(trained_on) <= set(table.frame) else columns
        labels = targets.labels if isinstance(targets, ClassTarget) else None
        model = given.GivenModel(type(own).__name__, frozen, columns, targets.target_map, labels)
        categories = [name for name in columns or [] if table.frame[name].dtype == "category"]
        return replace(model, categories=categories)

    def _vocabularies(self, encoder: Encoder, table: Table) -> list[Vocabulary]:
        if self.method != "ensemble" or self.estimator is not None:
            return []
        texts = (column.name for column in encoder.columns if isinstance(column, Text))
        return [Vocabulary.fit(table.frame[name]) for name in texts]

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


def _table_of(X: TableLike) -> tuple[Table, SparseColumns | None, Sparse | None]:
    """A wide sparse matrix becomes a table that summarises it, and its words."""
    if not sparse.issparse(X) or np.shape(X)[-1] <= MAX_DENSE_COLUMNS:  # type: ignore[arg-type]
        return as_table(X), None, None
    matrix = as_sparse(X)
    wide = SparseColumns.fit(matrix)
    words = wide.words(matrix)
    return as_table(wide.summary(words)), wide, words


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


def _unstored_units(encoder: Encoder, table: Table) -> pd.Series | None:
    """An identifier that the model does not read. Its rows are held out together all the same."""
    ignored = (
        own for own in encoder.columns if isinstance(own, Ignored) and own.reason == REPEATED_ID
    )
    return next((table.frame[column.name] for column in ignored), None)


def _reads_words(trained: Trained) -> bool:
    return any(member.name == "linear" and member.weight for member in trained.members)
