"""`dubio compare`: the methods on the same folds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed, parallel_config
from sklearn.model_selection import GroupKFold

from dubio._base.checks import as_tensor, check_choice, check_level
from dubio.cli.cluster import connect
from dubio.cli.display import show
from dubio.cli.evaluating import scores_of
from dubio.cli.study import Study
from dubio.tabular.features.columns import moments
from dubio.tabular.folds import Folds
from dubio.tabular.methods import METHODS


def compare(
    study: Study,
    methods: list[str] | None,
    folds: int,
    level: float,
    jobs: int,
    scheduler: str | None,
    **options: Any,
) -> None:
    methods, splits = methods or list(METHODS), list(_splits(study, folds))
    check_level(level, "--level")
    for method in methods:
        check_choice("--method", method, METHODS)
    tasks = [
        delayed(_trial)(study, *split, level, method=method, **options)
        for method in methods
        for split in splits
    ]
    with ExitStack() as stack:
        if scheduler is not None:
            stack.enter_context(connect(scheduler))
            stack.enter_context(parallel_config("dask"))
        trials = pd.DataFrame(
            Parallel(-1 if scheduler else jobs)(tasks), np.repeat(methods, len(splits))
        )
    score, size = ("log_loss", "set_size") if study.classifies else ("crps", "width")
    by_method = trials.groupby(level=0)
    table = by_method[[score, "coverage", size, "seconds"]].mean()
    table.insert(1, "standard error", by_method[score].sem())
    show(["method", *table.columns.str.replace("_", " ")], table.sort_values(score).itertuples())


def _splits(study: Study, count: int) -> Iterator[tuple[Any, Any]]:
    """Copies and groups stay on one side. In time order, each fold is later than its training."""
    inputs, group, clock = study.inputs, study.guides.get("groups"), study.guides.get("time")
    if clock is not None:
        folds = Folds.in_time(as_tensor(moments(inputs[clock], study.options["dialect"])))
        for fold in range(folds.count):
            yield folds.trained(fold).numpy(), folds.scored(fold).numpy()
        return
    units = pd.util.hash_pandas_object(inputs if group is None else inputs[group], index=False)
    units = inputs.index if group is None and units.nunique() < 10 * count else units
    yield from GroupKFold(max(min(count, units.nunique()), 2), shuffle=True, random_state=0).split(
        inputs, groups=units
    )


def _trial(study: Study, train: Any, test: Any, level: float, **options: Any) -> dict[str, float]:
    start = time.perf_counter()
    model = study.fit(study.estimator(**options), train)
    seconds, targets = time.perf_counter() - start, study.targets.iloc[test]
    known = targets.isin(model.classes_.tolist()) if study.classifies else targets.notna()
    rows = known.all(axis=1).to_numpy()
    y = targets[rows].to_numpy()
    predictive = model.predict_dist(study.inputs.iloc[test[rows]])
    return scores_of(model, predictive, y[:, 0] if study.classifies else y, level) | {
        "seconds": seconds
    }
