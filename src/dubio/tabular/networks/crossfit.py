"""Training a table network whose members each hold out a fold."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dubio.calibration import rescaling
from dubio.model import Model
from dubio.predictive import Predictive, RegressionPredictive
from dubio.storage import ModuleState
from dubio.tabular.folds import Folds
from dubio.tabular.networks.network import PASS_ROWS, Anchoring, FrozenNetwork, TableNetwork
from dubio.tabular.networks.recipes import Recipe, gentle_recipe
from dubio.tabular.problem import Head, Problem
from dubio.training import Soap, fit

# In time order, members that train on every row number as many as this many folds have.
_FINAL_FOLDS = 4
# More checks, on more rows, stop closer to the best step and take time from training.
_CHECKS, _PATIENCE, _ROWS_PER_CHECK = 20, 4, 1500
# A recipe that is at its best before this share of its steps overfits, so a gentler one may win.
_EARLY = 0.35


@dataclass(frozen=True, eq=False)
class FoldMembers:
    """A network, and the fold that each member held out. -1 is none."""

    network: FrozenNetwork
    folds: Tensor


@dataclass(frozen=True, eq=False)
class CrossFit:
    """The `final` members predict, and the `scoring` ones held out `rows`.

    They differ only in time order. `outputs` is `[opinions, len(rows), P]`. `loss` is their mean
    negative log-likelihood, and `best_at` the share of training after which it was least.
    """

    final: FoldMembers
    scoring: FoldMembers
    rows: Tensor
    outputs: Tensor
    loss: float
    best_at: float
    recipe: Recipe
    seconds: float
    noise_share: Tensor | None

    def as_if_whole(self, head: Head) -> Predictive:
        """The held-out predictions, widened for coming from only a few members.

        The mean of G members is further from the truth than that of all M, and G members show less
        of their spread. Left alone, both errors would be put down to noise.
        """
        predictive = head.likelihood.predictive(self.outputs.double())
        if not isinstance(predictive, RegressionPredictive):
            return predictive
        few, whole = len(self.outputs), self.final.network.architecture.members
        growth = (1 + 1 / few - 2 / whole) * few / (few - 1)
        return replace(predictive, mixture=predictive.mixture.adjusted(disagreement=growth**0.5))


def candidates(problem: Problem, flexible: Recipe) -> list[CrossFit]:
    """A fit by the `flexible` recipe and, if that overfits early, one by a gentle recipe."""
    first = cross_fit(problem, flexible)
    if first.best_at > _EARLY or not problem.has_time_for(first.seconds / 2):
        return [first]
    return [first, cross_fit(problem, gentle_recipe(problem, flexible, first.best_at))]


def best_of(fits: list[CrossFit]) -> CrossFit:
    return min(fits, key=lambda fit: fit.loss)


def cross_fit(
    problem: Problem,
    recipe: Recipe,
    extra: Tensor | None = None,
    anchoring: Anchoring | None = None,
) -> CrossFit:
    """`extra` holds more inputs for each row."""
    began = time.monotonic()
    folds, device = problem.folds, problem.device
    per_fold = recipe.architecture.members
    # In time order each fold lacks the latest rows, so other members, trained on all, predict.
    n_final = _FINAL_FOLDS * per_fold if folds.ordered else 0
    member_folds = torch.cat(
        [torch.arange(folds.count).repeat(per_fold), torch.full([n_final], -1)]
    )
    x = problem.x if extra is None else torch.cat([problem.x, extra], 1)
    n_extra = x.shape[1] - problem.x.shape[1]
    architecture = replace(recipe.architecture, members=len(member_folds), n_extra=n_extra)
    network = TableNetwork(problem.layout, architecture)
    if anchoring is not None:
        network.anchor(anchoring)
    imputed = x.where(~x.isnan(), network.imputations[0]).to(device)
    likelihood, y = problem.objective()
    model = Model(network, likelihood, draws=architecture.draws, prior_std=None).to(device)
    x, y, weight = x.to(device), y.to(device), problem.weight.to(device)

    def held_out_loss(rows: Tensor, outputs: Tensor) -> float:
        log_probs = likelihood.log_prob(outputs, y[rows]).logsumexp(0) - math.log(len(outputs))
        return -float(log_probs @ weight[rows] / weight[rows].sum())

    def check(averaged: Model) -> float:
        return held_out_loss(*_out_of_fold(averaged, x, folds, member_folds, _ROWS_PER_CHECK))

    def frozen(kept: Tensor) -> FoldMembers:
        state = ModuleState.of(network)
        tensors = {name: values.cpu()[kept] for name, values in state.tensors.items()}
        own = replace(architecture, members=int(kept.sum()))
        state = replace(state, tensors=tensors)
        return FoldMembers(FrozenNetwork(problem.layout, own, state), member_folds[kept])

    history = fit(
        model,
        imputed,
        y,
        weight=problem.member_weights(member_folds).to(device),
        steps=recipe.steps,
        batch_size=recipe.batch_size,
        optimizer=partial(Soap, lr=recipe.lr, weight_decay=recipe.weight_decay),
        validation=check,
        checks=_CHECKS,
        patience=_PATIENCE,
        averaging=0.9,
        time_limit=problem.time_left(),
        seed=int(torch.randint(2**31, ())),
    )
    rows, outputs = _out_of_fold(model, x, folds, member_folds, len(x))
    scoring = frozen(member_folds >= 0)
    final = frozen(member_folds < 0) if folds.ordered else scoring
    loss, best_at = held_out_loss(rows, outputs), history.best_step / recipe.steps
    seconds = time.monotonic() - began
    noise_share = _noise_share(model, x, problem, member_folds)
    return CrossFit(
        final, scoring, rows, outputs.cpu(), loss, best_at, recipe, seconds, noise_share
    )


def _out_of_fold(
    model: Model, x: Tensor, folds: Folds, member_folds: Tensor, max_rows: int
) -> tuple[Tensor, Tensor]:
    """Up to `max_rows` of each fold, and their outputs. Each member runs on its own fold alone."""
    scored = [folds.scored(fold) for fold in range(folds.count)]
    thinned = [rows[:: math.ceil(len(rows) / max_rows)] for rows in scored]
    table = pad_sequence(thinned, batch_first=True, padding_value=-1)
    opinions = model.opinions()
    parts = [opinions.in_one_pass(x[rows]) for rows in table[member_folds].split(PASS_ROWS, 1)]
    outputs = torch.cat([part for part in parts if isinstance(part, Tensor)], 1)
    scoring = outputs.unflatten(0, (-1, len(member_folds)))[:, member_folds >= 0]
    by_fold = scoring.reshape(-1, folds.count, *outputs.shape[1:])
    return table[table >= 0], by_fold[:, table >= 0]


def _noise_share(model: Model, x: Tensor, problem: Problem, member_folds: Tensor) -> Tensor | None:
    if problem.head.classifies or problem.folds.ordered:
        return None
    rows = (problem.folds.parts < problem.folds.count).nonzero()[:, 0]
    rows = rows[:: math.ceil(len(rows) / _ROWS_PER_CHECK)]
    predictive = model.predict(x[rows], batch_size=PASS_ROWS)
    assert isinstance(predictive, RegressionPredictive)
    trained = problem.folds.trains(member_folds)[rows].T
    return rescaling.noise_share(predictive, problem.y[rows], trained)
