"""Linear models, which read every word of a text and are hard to beat on very noisy labels."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubio._base import lazy_scipy as scipy
from dubio._base.checks import as_tensor
from dubio.storage import storable
from dubio.tabular.members import points
from dubio.tabular.members.base import Candidate
from dubio.tabular.problem import Problem, Rows

_MIN_ROWS, _MAX_ROWS = 50, 100_000
_MAX_WORK = 20_000_000  # Rows times inputs times classes. Past it, words alone justify the time.
# The weights' prior variances, tried in order while they improve. Words are scaled to unit length.
_VARIANCES, _WORD_VARIANCES = (0.003, 0.03, 0.3, 3.0), (1.0, 6.0, 36.0)
_BESIDE_WORDS = 0.1  # Scales the other inputs, which would otherwise have too weak a prior.
_MAX_ITERATIONS = 100


@storable("linear")
@dataclass(frozen=True, eq=False)
class Linear:
    """`weights` read the numbers and flags, of which an unknown one takes its `imputation`."""

    weights: Tensor
    word_weights: Tensor | None
    bias: Tensor
    imputation: Tensor

    def __call__(self, rows: Rows) -> Tensor:
        plain = rows.x[:, : len(self.weights)].double()
        answers = torch.where(plain.isnan(), self.imputation, plain) @ self.weights + self.bias
        if self.word_weights is None:
            return answers
        return answers + as_tensor(rows.words @ self.word_weights.numpy())


def train(problem: Problem) -> list[Candidate]:
    head, folds = problem.head, problem.folds
    work = len(problem) * problem.layout.n_plain * head.size
    # On numbers, a gentle network does all that a line can.
    is_useful = problem.words is not None or (head.classifies and 0 < work <= _MAX_WORK)
    if not is_useful or len(problem) < _MIN_ROWS or not points.varies_in_every_fold(problem):
        return []
    variance, first = _best_variance(problem)
    if points.is_hopeless(problem, first):
        return []
    models = [first, *(_fitted(problem, fold, variance) for fold in range(1, folds.count))]
    final = [_fitted(problem, -1, variance), first] if folds.ordered else models
    return [points.candidate("linear", problem, models, final)]


def _best_variance(problem: Problem) -> tuple[float, Linear]:
    """By the first fold, whose model comes with it."""
    rows = problem.folds.scored(0)
    tried: list[tuple[float, float, Linear]] = []
    for variance in _VARIANCES if problem.words is None else _WORD_VARIANCES:
        model = _fitted(problem, 0, variance)
        answers = model(problem.rows(rows))
        if problem.head.classifies:
            loss = -points.as_classes(answers[None]).log_prob(problem.y[rows]).mean()
        else:
            loss = (answers - problem.values()[rows]).square().mean()
        if tried and loss > tried[-1][0]:
            break
        tried.append((float(loss), variance, model))
    return tried[-1][1:]


def _fitted(problem: Problem, fold: int, variance: float) -> Linear:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    rows = problem.folds.trained(fold)
    rows = rows[:: math.ceil(len(rows) / _MAX_ROWS)]
    own, n_plain = problem.rows(rows), problem.layout.n_plain
    imputation = problem.layout.imputations[fold % len(problem.layout.imputations), :n_plain]
    plain = own.x[:, :n_plain]
    design = torch.where(plain.isnan(), imputation, plain).numpy()
    scale = 1.0 if own.words is None else _BESIDE_WORDS
    if own.words is not None:
        design = scipy.sparse.hstack([scipy.sparse.csr_array(scale * design), own.words], "csr")
    if problem.head.classifies:
        model, y = LogisticRegression(C=variance, max_iter=_MAX_ITERATIONS), problem.y
    else:
        model, y = Ridge(1 / variance, solver="sparse_cg"), problem.values()
    # Stopping short is one more prior, and the held-out rows judge the result.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(design, y[rows].numpy(), sample_weight=problem.weight[rows].numpy())
    weights = as_tensor(np.atleast_2d(model.coef_).T).double()
    word_weights = None if own.words is None else weights[n_plain:].float()
    bias = as_tensor(np.atleast_1d(model.intercept_)).double()
    return Linear(scale * weights[:n_plain], word_weights, bias, imputation.double())
