"""What `Regressor` and `Classifier` share: cross-fitting and calibration."""

import copy
from abc import abstractmethod
from dataclasses import replace
from time import monotonic
from typing import Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state
from torch import Tensor

from dubio._base.arrays import Booleans, Labels, TensorLike
from dubio._base.checks import as_tensor, check_choice, check_device
from dubio._base.distributed import single_process
from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.calibration.overlap import labelled_hashes
from dubio.evaluation.scores import Outcomes
from dubio.files.table import Table, TableLike
from dubio.predictive import Predictive, RegressionPredictive
from dubio.predictive.joining import joined
from dubio.tabular.answering.predictor import Predictor
from dubio.tabular.compact.distilling import compacted
from dubio.tabular.estimators.base import TableEstimator
from dubio.tabular.fitting import updating
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.learning import Learned, Learner
from dubio.tabular.fitting.training_set import TrainingSet, table_of
from dubio.tabular.fitting.whole import Guide, fit_whole
from dubio.tabular.folds import MIN_ROWS
from dubio.tabular.members.own import given
from dubio.tabular.members.own.options import check_estimator, described
from dubio.tabular.methods import METHODS

Seed = int | np.random.RandomState | None

# Of a time limit. The rest is left for calibration and novelty.
_TRAINING_SHARE = 0.9


class CalibratedEstimator(Predictor[Targets], TableEstimator[Fitted[Targets]]):
    method: str
    device: torch.device | str
    time_limit: float | None
    random_state: Seed
    estimator: given.Estimator
    keep_rows: bool

    @abstractmethod
    def _infer_targets(self, outcomes: pd.DataFrame, y: TableLike, numbers: Tensor) -> Targets:
        """From the usable `outcomes`, `y` as it was written, and the encoded numbers."""

    def _without_sentinels(self, outcomes: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """With a gap for each code that stands for one, and a note about it."""
        return outcomes, []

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

        `X` is `[N, columns]`. `y` is `[N]`, or `[N, D]` for several targets.

        Rows without a target, or with zero weight, are left out and counted in `rows_`.

        Args:
            groups: A label for each row, or a column's name. Rows of one group are held out
                together, so that intervals hold for new groups. A named column is not an input.
            time: A number or date for each row, or a column's name. A column of dates or years is
                found without it. Rows later than training are then predicted as forecasts.
        """
        learned = self._learn(X, y, sample_weight, groups, time, self._deadline())
        self.fitted_ = learned.fitted
        if self.estimator is not None:
            self.estimator_ = learned.learner.final
        return self

    @single_process()
    def _learn(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None,
        groups: TensorLike | None,
        time: TensorLike | None,
        deadline: float,
    ) -> Learned[Targets]:
        self._check_options()
        device = check_device(self.device)
        whole, wide, words = table_of(X)
        unused = {groups: "the group"} if isinstance(groups, str) else {}
        guides = Guide.of(groups, "groups", whole), Guide.of(time, "time", whole)
        with private_randomness(self._seed(), device), torch.no_grad():
            order = None if guides[1] is None else guides[1].column
            data, found = self._training_set(whole, y, sample_weight, unused, order)
            data = data if words is None else replace(data, words=words[data.kept])
            learner = Learner(self.method)
            if self.estimator is not None:
                asking = described(self.estimator, X, whole, data.targets, unused)
                learner = Learner(self.method, self.estimator, asking)
                inputs = given.take(asking.inputs(X, whole), np.flatnonzero(data.kept))
                data = replace(data, inputs=inputs)
            learned = fit_whole(
                learner, data, *guides, device=device, deadline=deadline, keep_rows=self.keep_rows
            )
        fitted = replace(learned.fitted, notes=found + learned.fitted.notes, sparse_columns=wide)
        return replace(learned, fitted=fitted)

    def _training_set(
        self,
        whole: Table,
        y: TableLike,
        sample_weight: TensorLike | None,
        unused: dict[str, str],
        order: str | None,
    ) -> tuple[TrainingSet[Targets], list[str]]:
        """Also the notes on what was set aside."""
        usable, found = self._without_sentinels(self._required_outcomes(y))
        kept, outcomes, weight = self._usable_rows(
            len(whole.frame), usable, sample_weight, MIN_ROWS
        )
        table = whole if kept.all() else whole.holding(whole.frame[kept])
        encoder = self._fit_encoder(table, unused, self.keep_rows, order)
        cells = encoder.read(table)
        x, layout, profiles = encoder.encode_training(cells)
        targets = self._infer_targets(outcomes, y, x[:, : layout.n_numbers])
        fields = table, kept, outcomes, weight, encoder, cells, x, layout, profiles
        return TrainingSet(*fields, targets), found

    def calibrate(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: TensorLike | None = None,
        *,
        by: TensorLike | None = None,
    ) -> Self:
        """Base intervals and sets on fresh rows, which gives the split-conformal guarantee.

        `X` is `[N, columns]`, and `y` is as in `fit`.

        `by` is each row's group, or a column's name. The guarantee then holds within every group.
        A name is remembered, but the groups themselves must be passed again at prediction.

        Training rows are refused. An inferred bound that these rows contradict is removed.
        """
        fitted = self._fitted()
        chunks = list(self._chunks(X))
        predictive = joined([self._predicted(chunk) for chunk in chunks])
        kept, outcomes, weight = self._later_outcomes(len(predictive), y, sample_weight, 1)
        groups = None if by is None else np.asarray(self.groups_of(X, by))[kept]
        observed = fitted.targets.observed(outcomes)
        if fitted.sketch is not None:
            cells = torch.cat([chunk.inputs.cells for chunk in chunks])[as_tensor(kept)]
            fitted.sketch.check_fresh(
                labelled_hashes(cells, fitted.targets.as_numbers(outcomes)), "calibrate on"
            )
        fitted = self._allowing(fitted, outcomes)
        if isinstance(predictive, RegressionPredictive):
            predictive = replace(predictive, target_map=fitted.targets.target_map)
        fitted = self._with_calibration(fitted, predictive[kept], observed, weight, groups)
        self.fitted_ = replace(fitted, calibrated_by=by if isinstance(by, str) else None)
        return self

    def _with_calibration(
        self,
        fitted: Fitted[Targets],
        predictive: Predictive,
        y: Outcomes,
        weight: Tensor,
        groups: Labels | None,
    ) -> Fitted[Targets]:
        conformal = Conformal.fit(predictive, y, weight, groups).unlinked()
        return fitted.in_both_models(lambda own: replace(own, conformal=conformal))

    def compact(self, X: TableLike) -> Self:
        """A new estimator with the same interface, whose one small network predicts far faster.

        `X` is the training rows or a random sample of them, `[N, columns]`. No outcomes are needed.
        The network is taught this model's answers about those rows, and about rows beyond them or
        with gaps. `fidelity_` says how closely it follows. This model is left as it is.
        """
        fitted, table = self._fitted(), self._matched(self._table(X)[0])
        with private_randomness(self._seed()), torch.no_grad():
            student = compacted(fitted, table, self.read_inputs)
        twin = copy.copy(self)
        twin.fitted_, twin.estimator = student, None
        if fitted.given is not None:
            del twin.estimator_
        return twin

    def update(self, X: TableLike, y: TableLike) -> Self:
        """Learn from outcomes that have arrived, without training again.

        `X` is `[N, columns]`, and `y` is as in `fit`.

        It corrects the level, the spread and class probabilities, and moves intervals and sets so
        that their long-run coverage is the level asked for. Outcomes may come late, in any order
        and in batches of any size. Rows without a target, and rows given before, are skipped.
        """
        inputs = self.read_inputs(X)
        kept, outcomes, _ = self._later_outcomes(len(inputs), y, None, 0)
        if kept.any():
            self.learn_from(inputs[as_tensor(kept)], outcomes)
        return self

    @torch.no_grad()
    def learn_from(self, inputs: Inputs, outcomes: pd.DataFrame) -> None:
        """`update`, once the rows are read. Nothing changes unless all of it succeeds."""
        fitted = self._fitted()
        is_new, seen = updating.new_rows(fitted, inputs, fitted.targets.as_numbers(outcomes))
        if not is_new.any():
            return
        if not is_new.all():
            inputs, outcomes = inputs[is_new], outcomes[is_new.numpy()]
        self.fitted_ = replace(self._updated(fitted, inputs, outcomes), seen=seen)

    def _updated(
        self, fitted: Fitted[Targets], inputs: Inputs, outcomes: pd.DataFrame
    ) -> Fitted[Targets]:
        fitted = self._allowing(fitted, outcomes)
        return updating.updated(fitted, inputs, fitted.targets.observed(outcomes))

    def count_learned(self, X: TableLike, y: Outcomes) -> int:
        """How many of these rows `update` has been given."""
        fitted = self._fitted()
        if fitted.seen is None or (fitted.sketch is not None and fitted.sketch.repeats_by_chance):
            return 0
        numbers = fitted.targets.as_numbers(pd.DataFrame(y))
        inputs = self.read_inputs(X, cells_only=True)
        return int((~updating.new_rows(replace(fitted, sketch=None), inputs, numbers)[0]).sum())

    def read_outcomes(self, n_rows: int, y: TableLike) -> tuple[Booleans, Outcomes]:
        """Which of so many rows have an outcome, and those outcomes."""
        kept, outcomes, _ = self._later_outcomes(n_rows, y, None, 1)
        return kept, self._fitted().targets.observed(outcomes)

    def _later_outcomes(
        self, n_rows: int, y: TableLike, sample_weight: TensorLike | None, minimum: int
    ) -> tuple[Booleans, pd.DataFrame, Tensor]:
        return self._usable_rows(n_rows, self._read_later(y), sample_weight, minimum)

    def _read_later(self, y: TableLike) -> pd.DataFrame:
        """As `_read_outcomes`, in the units of the outcomes that it was fitted on."""
        return self._read_outcomes(y)

    def _allowing(self, fitted: Fitted[Targets], outcomes: pd.DataFrame) -> Fitted[Targets]:
        """The model, without any guess about its targets that these outcomes contradict."""
        return fitted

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

    def _check_options(self) -> None:
        check_choice("method", self.method, METHODS)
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
