"""`dubio compare`: the methods on the same folds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product

import pandas as pd
from joblib import Parallel, delayed, parallel_config
from sklearn.model_selection import GroupKFold

from dubio._base.arrays import Positions
from dubio._base.checks import as_tensor, check_choice, check_level
from dubio.cli.cluster import connect
from dubio.cli.display import show
from dubio.cli.training_table import TrainingTable
from dubio.evaluation.scores import overall_scores
from dubio.files.dates import timestamps
from dubio.files.table import as_targets
from dubio.tabular.estimators.evaluating import assess
from dubio.tabular.folds import Folds
from dubio.tabular.methods import METHODS


def compare(
    table: TrainingTable,
    methods: list[str] | None,
    folds: int,
    level: float,
    jobs: int,
    scheduler: str | None,
    **options: object,
) -> None:
    check_level(level, "--level")
    methods = methods or list(METHODS)
    for method in methods:
        check_choice("--method", method, METHODS)
    trials = list(product(methods, _splits(table, folds)))
    tasks = [delayed(_trial)(table, *rows, level, method=name, **options) for name, rows in trials]
    with ExitStack() as stack:
        if scheduler is not None:
            stack.enter_context(connect(scheduler))
            stack.enter_context(parallel_config("dask"))
        results = Parallel(-1 if scheduler else jobs)(tasks)
    by_method = pd.DataFrame(results, [method for method, _ in trials]).groupby(level=0)
    score, size = ("log_loss", "set_size") if table.classifies else ("crps", "width")
    means = by_method[[score, "coverage", size, "seconds"]].mean()
    means.insert(1, "standard error", by_method[score].sem())
    show(["method", *means.columns.str.replace("_", " ")], means.sort_values(score).itertuples())


def _splits(table: TrainingTable, count: int) -> Iterator[tuple[Positions, Positions]]:
    """Copies and groups stay on one side. In time order, each fold is later than its training."""
    inputs, group = table.inputs.frame, table.group
    if table.time is not None:
        folds = Folds.in_time(as_tensor(timestamps(inputs[table.time], table.dialect)))
        for fold in range(folds.count):
            yield folds.trained(fold).numpy(), folds.scored(fold).numpy()
        return
    units = pd.util.hash_pandas_object(inputs if group is None else inputs[group], index=False)
    if group is None and units.nunique() < 10 * count:  # So few kinds of row repeat by chance.
        units = inputs.index
    splitter = GroupKFold(max(min(count, units.nunique()), 2), shuffle=True, random_state=0)
    yield from splitter.split(inputs, groups=units)


def _trial(
    table: TrainingTable, train: Positions, test: Positions, level: float, **options: object
) -> dict[str, float]:
    start = time.perf_counter()
    model = table.fit(train, **options)
    seconds = time.perf_counter() - start
    targets = model.fitted_.targets
    outcomes = as_targets(targets.read(table.targets.iloc[test], table.dialect))
    known = outcomes.isin(model.classes_.tolist()) if table.classifies else outcomes.notna()
    scored = known.all(axis=1).to_numpy()
    inputs = table.inputs.holding(table.inputs.frame.iloc[test[scored]])
    y = targets.observed(outcomes[scored])
    return overall_scores([assess(model, inputs, y, level)]) | {"seconds": seconds}
