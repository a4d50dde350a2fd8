"""Training a table network whose members each hold out a fold."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dubio.model import Model
from dubio.tabular.folds import Folds
from dubio.tabular.networks.network import DRAWS, FrozenNetwork, Shape, TableNetwork
from dubio.tabular.problem import Problem
from dubio.training import Soap, fit

_FINAL_FOLDS = 4
_CHECKS, _PATIENCE = 20, 4
_ROWS_PER_CHECK = 1500


@dataclass(frozen=True)
class Recipe:
    width: int
    waves: int
    frequency: float
    steps: int
    batch_size: int
    lr: float
    weight_decay: float = 0.01
    dropout: float = 0.0
    gating: float = 0.0
    layers: str = "plain"
    per_fold: int = 2


@dataclass(frozen=True, eq=False)
class CrossFit:
    """`network` predicts, and `scoring` held out `rows`. They differ only in time order.

    Each has its members' folds beside it. `outputs` is `[opinions, len(rows), P]`.
    `loss` is their mean negative log-likelihood, and `peak` how far into training it was least.
    """

    network: FrozenNetwork
    folds: Tensor
    scoring: FrozenNetwork
    scoring_folds: Tensor
    rows: Tensor
    outputs: Tensor
    loss: float
    peak: float
    recipe: Recipe
    seconds: float
    noise_share: Tensor | None


def cross_fit(problem: Problem, recipe: Recipe, extra: Tensor | None = None) -> CrossFit:
    """`extra` holds more inputs for each row."""
    folds, device, began = problem.folds, problem.device, time.monotonic()
    scoring = torch.arange(folds.count).repeat(recipe.per_fold)
    # In time order each fold lacks the latest rows, so other members, trained on all, predict.
    member_folds = torch.cat(
        [scoring, torch.full([_FINAL_FOLDS * recipe.per_fold * folds.ordered], -1)]
    )
    x = problem.x if extra is None else torch.cat([problem.x, extra], 1)
    shape = Shape(
        members=len(member_folds),
        width=recipe.width,
        n_outputs=problem.head.n_outputs,
        waves=recipe.waves,
        frequency=recipe.frequency,
        n_extra=x.shape[1] - problem.x.shape[1],
        dropout=recipe.dropout,
        gating=recipe.gating,
        layers=recipe.layers,
    )
    likelihood, y = problem.objective()
    network = TableNetwork(problem.layout, shape)
    filled = x.where(~x.isnan(), network.stand_ins[0]).to(device)
    model = Model(network, likelihood, draws=DRAWS).to(device)
    x, y, weight = x.to(device), y.to(device), problem.weight.to(device)

    def held_out_loss(rows: Tensor, outputs: Tensor) -> float:
        log_probs = likelihood.log_prob(outputs, y[rows]).logsumexp(0) - math.log(len(outputs))
        return -float(log_probs @ weight[rows] / weight[rows].sum())

    history = fit(
        model,
        filled,
        y,
        weight=folds.trains(member_folds).to(device) * weight[:, None],
        steps=recipe.steps,
        batch_size=recipe.batch_size,
        optimizer=partial(Soap, lr=recipe.lr, weight_decay=recipe.weight_decay),
        validation=lambda m: held_out_loss(
            *_out_of_fold(m, x, folds, member_folds, _ROWS_PER_CHECK)
        ),
        checks=_CHECKS,
        patience=_PATIENCE,
        averaging=0.9,
        time_limit=problem.time_left(),
        seed=int(torch.randint(2**31, ())),
    )
    rows, outputs = _out_of_fold(model, x, folds, member_folds)

    def frozen(kept: Tensor) -> tuple[FrozenNetwork, Tensor]:
        state = {name: value.cpu()[kept] for name, value in network.state_dict().items()}
        own = replace(shape, members=int(kept.sum()))
        return FrozenNetwork(problem.layout, own, state), member_folds[kept]

    scorers = frozen(member_folds >= 0)
    predictors = frozen(member_folds < 0) if folds.ordered else scorers
    return CrossFit(
        *predictors,
        *scorers,
        rows,
        outputs.cpu(),
        held_out_loss(rows, outputs),
        history.best_step / recipe.steps,
        recipe,
        time.monotonic() - began,
        _noise_share(model, x, problem, member_folds),
    )


def _out_of_fold(
    model: Model, x: Tensor, folds: Folds, member_folds: Tensor, limit: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each member runs on its own fold alone, all in one pass."""
    scored = [folds.scored(fold) for fold in range(folds.count)]
    thinned = [rows[:: math.ceil(len(rows) / (limit or len(rows)))] for rows in scored]
    table = pad_sequence(thinned, batch_first=True, padding_value=-1)
    opinions: Any = model.opinions()
    outputs = torch.cat([opinions.whole(x[rows]) for rows in table[member_folds].split(256, 1)], 1)
    scoring = outputs.unflatten(0, (-1, len(member_folds)))[:, member_folds >= 0]
    by_fold = scoring.reshape(-1, folds.count, *outputs.shape[1:])
    return table[table >= 0], by_fold[:, table >= 0]


def _noise_share(model: Model, x: Tensor, problem: Problem, member_folds: Tensor) -> Tensor | None:
    """How much of the held-out error variance is noise, for each target.

    Members that absorb a share h of a row's noise err by (1 - h) times as much on it as members
    that hold it out, whose variance is 1 / (1 - h) of the noise's. The slope of the one error on
    the other is therefore the answer, and what members get wrong independently drops out of it.
    """
    if problem.head.classifies or problem.folds.ordered:
        return None
    rows = (problem.folds.parts < problem.folds.count).nonzero()[:, 0]
    rows = rows[:: math.ceil(len(rows) / _ROWS_PER_CHECK)]
    belief: Any = model.predictive(model.outputs(x[rows], 256))
    means, variances = (part.cpu() for part in belief.mixture.moments())
    errors = ((means - problem.y[rows]) / variances.mean(0).sqrt()).clamp(-5, 5)
    errors = errors.unflatten(0, (-1, len(member_folds))).mean(0)
    trained = problem.folds.trains(member_folds)[rows].T.to(errors)
    inside, outside = (
        torch.einsum("mn,mn...->n...", own / own.sum(0), errors) for own in (trained, 1 - trained)
    )
    return ((inside * outside).sum(0) / outside.square().sum(0)).nan_to_num(1)
