"""Boosted trees on each fold, trained by CatBoost and read back as tensors.

Its trees are symmetric, so they predict quickly without it, and it brings no second OpenMP runtime,
which beside torch crashes on macOS.
"""

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dubio.tabular.members.forest import Forest
from dubio.tabular.members.points import is_hopeless
from dubio.tabular.problem import Problem

if TYPE_CHECKING:
    from catboost import CatBoost

_DEPTH = 6
# Inputs are rounded to this many steps a deviation, so that no split divides rounding errors.
_GRID = 4096
# Smaller steps need more trees, and gain little. Larger ones are for when few trees can be had.
_RATE, _LONG_TABLE_RATE, _MAX_RATE, _RATE_TIMES_TREES = 0.08, 0.12, 0.4, 30
_MANY_LABELS, _MANY_NUMBERS = 20_000, 5000
_MAX_TREES, _MIN_TREES, _PATIENCE = 1000, 15, 30
_MAX_ROWS, _MAX_STOPPING_ROWS = 150_000, 5000
_TRIED_INPUTS = 40  # At each split. Trying all of a wide table's is slow, and no better.
# Rough seconds on two cores: for a tree's row, a tree's tried input, and a fold's fixed cost.
_ROW_SECONDS, _INPUT_SECONDS, _FOLD_SECONDS = 3e-8, 2.5e-5, 0.008


@dataclass(frozen=True)
class Plan:
    n_trees: int
    rate: float


def plan(problem: Problem) -> Plan | None:
    """As many trees as take about the networks' time. None if that is too few to be of use."""
    n_outputs = _n_outputs(problem)
    n_rows, n_tried = min(len(problem), _MAX_ROWS), min(problem.x.shape[1], _TRIED_INPUTS)
    each = n_outputs * (n_rows * _ROW_SECONDS * (1 + n_tried / 25) + n_tried * _INPUT_SECONDS)
    seconds = min(problem.effort * (problem.usual_seconds + 1), problem.time_left() or math.inf)
    n_trees = min(int((seconds / problem.folds.count - _FOLD_SECONDS) / each), _MAX_TREES)
    if n_trees < _MIN_TREES:
        return None
    rate = _LONG_TABLE_RATE if _is_long(problem) else _RATE
    # More rows bear a larger sum of steps.
    needed = _RATE_TIMES_TREES * (len(problem) / 3000) ** 0.25 / n_trees
    return Plan(n_trees, min(max(needed, rate), _MAX_RATE))


def boosted_folds(problem: Problem, planned: Plan) -> tuple[list[Forest], list[Forest]]:
    """Each fold's forest, and those to predict with. In time order one of them has every row.

    There are none if the first fold shows that they are hopeless.
    """
    folds = problem.folds
    n_fits = folds.count + folds.ordered
    imputations = problem.layout.imputations
    models = []
    for fold in range(folds.count):
        models.append(_fitted(problem.with_time_share(1 / (n_fits - fold)), planned, fold))
        is_judged = fold == 0 and problem.error_to_beat < math.inf
        if is_judged and is_hopeless(problem, _forest(models[0], _MAX_TREES, imputations[0])):
            return [], []
    # One length for all folds flatters the held-out rows less than each fold's own best would.
    curves = [next(iter(own.get_evals_result()["validation"].values())) for own in models]
    longest = max(map(len, curves))
    length = 1 + int(sum(np.pad(own, (0, longest - len(own)), "edge") for own in curves).argmin())  # type: ignore[union-attr]
    forests = [
        _forest(own, length, imputations[i % len(imputations)]) for i, own in enumerate(models)
    ]
    if not folds.ordered:
        return forests, forests
    whole = _fitted(problem, Plan(length, planned.rate), -1)
    return forests, [_forest(whole, length, imputations[-1]), forests[0]]


def forest_on_all(problem: Problem, planned: Plan) -> Forest:
    return _forest(_fitted(problem, planned, -1), planned.n_trees, problem.layout.imputations[0])


def _is_long(problem: Problem) -> bool:
    return len(problem) >= (_MANY_LABELS if problem.head.classifies else _MANY_NUMBERS)


def _n_outputs(problem: Problem) -> int:
    head = problem.head
    return 1 if head.classifies and head.size == 2 else head.size


def _regularisation(problem: Problem, planned: Plan) -> dict[str, float]:
    """A label says less than a number, so two classes get coarser, more random, smaller steps."""
    is_long = _is_long(problem)
    if planned.rate > _LONG_TABLE_RATE:  # A few trees have no steps to waste.
        return {"border_count": 128, "random_strength": 0.3, "leaf_estimation_iterations": 1}
    if _n_outputs(problem) == 1 and problem.head.classifies and not is_long:
        return {"border_count": 64, "random_strength": 2.5, "l2_leaf_reg": 10}
    # Among many classes, each row adds little curvature to a leaf, so shrinkage would stall it.
    shrinkage = 1 if problem.head.classifies and not is_long else 3
    return {"border_count": min(max(len(problem) // 8, 32), 200), "l2_leaf_reg": shrinkage}


def _fitted(problem: Problem, planned: Plan, fold: int) -> "CatBoost":
    from catboost import CatBoost, Pool

    def pool_of(rows: Tensor, max_rows: int) -> Pool:
        rows = rows[:: math.ceil(len(rows) / max_rows)]
        x = torch.where(
            problem.x[rows].isnan(), problem.layout.imputations[0].float(), problem.x[rows]
        )
        y = problem.y[rows] if problem.head.classifies else problem.y[rows].float()
        return Pool(
            ((x * _GRID).round() / _GRID).numpy(), y.numpy(), weight=problem.weight[rows].numpy()
        )

    head, folds = problem.head, problem.folds
    losses = ("Logloss", "MultiClass") if head.classifies else ("RMSE", "MultiRMSE")
    options: dict[str, object] = {
        "loss_function": losses[_n_outputs(problem) > 1],
        "iterations": planned.n_trees,
        "learning_rate": planned.rate,
        "depth": _DEPTH,
        **_regularisation(problem, planned),
        "rsm": min(max(_TRIED_INPUTS / problem.x.shape[1], 0.05), 1),
        "boost_from_average": _n_outputs(problem) == 1 or not head.classifies,
        "use_best_model": False,
        "random_seed": int(torch.randint(2**31, ())),
        "thread_count": torch.get_num_threads(),
        "allow_writing_files": False,
        "logging_level": "Silent",
    }
    if head.classifies and head.size > 2:
        options["classes_count"] = head.size
    return CatBoost(options).fit(
        pool_of(folds.trained(fold), _MAX_ROWS),
        eval_set=pool_of(folds.scored(fold), _MAX_STOPPING_ROWS) if fold >= 0 else None,
        early_stopping_rounds=_PATIENCE,
        callbacks=[_Deadline(problem.deadline)] if problem.deadline < math.inf else None,
    )


@dataclass(frozen=True)
class _Deadline:
    moment: float

    def after_iteration(self, info: object) -> bool:
        """Whether to go on."""
        return time.monotonic() < self.moment


def _forest(model: "CatBoost", n_trees: int, imputation: Tensor) -> Forest:
    """The model's first trees. A shallow one is filled up with a question that always says no."""
    model.shrink(min(n_trees, model.tree_count_))
    with TemporaryDirectory() as folder:
        model.save_model(str(Path(folder, "trees.json")), format="json")
        saved = json.loads(Path(folder, "trees.json").read_bytes())
    scale, bias = saved["scale_and_bias"]
    trees = saved["oblivious_trees"]
    numbered = {(0, math.inf): 0}
    questions = np.zeros((_DEPTH, len(trees)), dtype=np.int64)
    leaves = np.zeros((len(trees), 2**_DEPTH, len(bias)), dtype=np.float32)
    for position, tree in enumerate(trees):
        for level, split in enumerate(tree["splits"] or []):
            question = (
                split["float_feature_index"],
                (math.floor(split["border"] * _GRID) + 0.5) / _GRID,
            )
            questions[level, position] = numbered.setdefault(question, len(numbered))
        values = np.reshape(tree["leaf_values"], (-1, len(bias)))
        leaves[position, : len(values)] = scale * values
    inputs, thresholds = zip(*numbered, strict=True)
    return Forest(
        torch.tensor(inputs),
        torch.tensor(thresholds, dtype=torch.float64),
        torch.from_numpy(questions),
        torch.from_numpy(leaves).permute(2, 0, 1).contiguous(),
        torch.tensor(bias, dtype=torch.float64),
        imputation.double(),
    )
