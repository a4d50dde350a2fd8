"""Measuring an `Ignorance`, by changing training rows and watching the model's answer move.

Outcomes play no part: a row's error after a change is its usual error plus that move.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubio._base.checks import as_tensor
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.tabular.features.columns import Category, Date
from dubio.tabular.features.encoder import Encoder, Lead
from dubio.tabular.ignorance.filling import Filling
from dubio.tabular.ignorance.record import Ignorance, LostCells
from dubio.tabular.problem import Problem


@dataclass(frozen=True, eq=False)
class Variations:
    """The `cells` of the training `rows`, perhaps with one of the `columns` from the `donors`."""

    cells: Tensor
    rows: Tensor
    columns: Tensor | None = None
    donors: Tensor | None = None


Ask = Callable[[Variations], Predictive]

# Rows that the model is asked about. More measure it more exactly, and take longer.
_SAMPLE_ROWS, _SWAPPED_ROWS, _HURRIED_SHARE = 600, 3000, 0.25
_MAX_BASE_ROWS, _GRID, _RANK_ROWS = 16, 7, 3000
_MANY_GAPS = 50
_WILD_RANGES = 10  # Times as far from the centre as any training value.
_WILD_DISTANCE = 5.0  # About how far that is past the end, once it is encoded.
_END_STEP = 0.0625  # Ends are rounded outward to this many deviations, so they are no row's own.
# Past its end, a column's slope may become any that it had inside, or change by this share.
_SLOPE_CHANGE, _END_CAUTION = 0.5, 5.0
_MIN_END_LOSS, _MIN_OWN_LOSS = 0.005, 0.002  # A column that seemed useless might not be.
_USUAL_SHARE, _MIN_USUAL_DISTANCE = 0.99, 0.5
_MIN_SIGNAL = 0.02  # Of the outcomes' variance, or entropy.


def measure(
    problem: Problem,
    encoder: Encoder,
    cells: Tensor,
    ask: Ask,
    distances: Tensor,
    *,
    reads_cells: bool,
) -> Ignorance:
    """`distances` are held-out rows' novelty. A user's model never `reads_cells` as filled."""
    effort = _HURRIED_SHARE if problem.deadline < math.inf else 1
    order = torch.randperm(len(cells))
    rows = order[: int(effort * _SAMPLE_ROWS)]
    usual = ask(Variations(cells[rows], rows))
    answers = _answers(usual)
    signal, spread, shares = _signal(problem, usual, answers)
    leads, x = encoder.leads, problem.x[:, : problem.layout.n_plain]
    ends = torch.stack([x.nan_to_num(math.inf).amin(0), x.nan_to_num(-math.inf).amax(0)]).double()
    ends = torch.stack([(ends[0] / _END_STEP).floor(), (ends[1] / _END_STEP).ceil()]) * _END_STEP
    end_loss = torch.zeros_like(ends)
    lost_cells = None
    if leads:
        n_base = int(effort * _SWAPPED_ROWS / (_GRID * len(leads)))
        base = rows[: min(max(n_base, 1), _MAX_BASE_ROWS)]
        curves = _curves(problem, encoder, cells, ask, base, order[:_RANK_ROWS], spread)
        for lead, curve in zip(leads, curves, strict=True):
            if lead.position is not None:
                floor = 0 if isinstance(lead.column, Date) else _MIN_END_LOSS
                end_loss[:, lead.position] = curve.end_loss() + floor
        lost_cells = _lost_cells(encoder, cells, rows, answers / spread, curves)
        if reads_cells:
            lost_cells = _checked(lost_cells, encoder, cells, rows, usual, ask, spread)
        lost_cells = _with_new_levels(lost_cells, curves)
    distance = max(float(distances.quantile(_USUAL_SHARE)), _MIN_USUAL_DISTANCE)
    return Ignorance(signal, lost_cells, ends, end_loss.flatten(), distance, shares)


def _answers(predictive: Predictive) -> Tensor:
    """`[N, P]`: class probabilities, or each target's latent mean."""
    if isinstance(predictive, ClassPredictive):
        return predictive.probs
    assert isinstance(predictive, RegressionPredictive)
    mixture = predictive.mixture
    return mixture.average(mixture.moments()[0]).reshape(len(predictive), -1)


def _signal(
    problem: Problem, usual: Predictive, answers: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The signal, the answers' spread, and any class shares."""
    variances = answers.var(0, correction=0)
    if not problem.head.classifies:
        signal = variances.clamp(min=_MIN_SIGNAL)
        return signal, signal.sqrt(), None
    shares = (problem.weight @ problem.values()).double().clamp(min=1e-12)
    shares /= shares.sum()
    entropy = -(shares * shares.log()).sum()
    signal = (entropy - usual.aleatoric.mean()).maximum(_MIN_SIGNAL * entropy)
    return signal, variances.sum().maximum(_MIN_SIGNAL * (1 - shares @ shares)).sqrt(), shares


@dataclass(frozen=True, eq=False)
class _Curve:
    """Some rows' scaled `answers` (`[rows, grid, P]`) as one column takes each value of a grid.

    `weights` are the values' shares of the rows, and `places` where they lie once encoded.
    """

    answers: Tensor
    weights: Tensor
    places: Tensor
    is_category: bool

    def swap_loss(self, weights: Tensor) -> Tensor:
        centred = self.answers - torch.einsum("g,rgp->rp", weights, self.answers)[:, None]
        return torch.einsum("g,rgp->", weights, centred.square()) / len(centred)

    def new_level_loss(self) -> Tensor:
        """A new level differs from a typical one as the known levels do from each other."""
        count = len(self.weights)
        if not self.is_category or count < 2:
            return self.weights.new_zeros(())
        return self.swap_loss(torch.ones_like(self.weights) / count) * (count + 1) / (count - 1)

    def end_loss(self) -> Tensor:
        if len(self.places) < 2:
            return self.weights.new_zeros(2)
        slopes = self.answers.mean(0).diff(dim=0) / self.places.diff().clamp(min=0.1)[:, None]
        last = slopes[[0, -1]]
        turns = (slopes - last[:, None]).square().mean(1) + (_SLOPE_CHANGE * last).square()
        return _END_CAUTION * turns.sum(1)


def _curves(
    problem: Problem,
    encoder: Encoder,
    cells: Tensor,
    ask: Ask,
    base: Tensor,
    some: Tensor,
    spread: Tensor,
) -> list[_Curve]:
    leads = encoder.leads
    grids = [_grid(problem, lead, cells, some) for lead in leads]
    sizes = [len(base) * len(donors) for donors, _, _ in grids]
    rows = torch.cat([base.repeat_interleave(len(donors)) for donors, _, _ in grids])
    donors = torch.cat([donors.repeat(len(base)) for donors, _, _ in grids])
    columns = torch.tensor([lead.index for lead in leads]).repeat_interleave(torch.tensor(sizes))
    changed = cells[donors].where(encoder.owners == columns[:, None], cells[rows])
    answers = _answers(ask(Variations(changed, rows, columns, donors))) / spread
    return [
        _Curve(own.unflatten(0, (len(base), -1)), weights, places, lead.position is None)
        for own, (_, weights, places), lead in zip(answers.split(sizes), grids, leads, strict=True)
    ]


def _grid(
    problem: Problem, lead: Lead, cells: Tensor, some: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows that hold some of a column's values, those values' shares, and their encoded places."""
    if lead.position is None:
        # An unknown code stands for the rare level, if there is one.
        values = cells[some, lead.cell].nan_to_num(-1)
        levels, counts = values.unique(return_counts=True)
        # Random levels show how a new one may differ, and the commonest holds most of the weight.
        chosen = (torch.rand(len(levels)) + (counts == counts.max())).argsort(descending=True)[
            : 2 * _GRID
        ]
        donors = some[(values == levels[chosen, None]).byte().argmax(1)]
        return donors, counts[chosen].double() / counts[chosen].sum(), levels[chosen]
    known = some[~cells[some, lead.cell].isnan()]
    known = known if len(known) else some[:1]
    values = problem.x[known, lead.position].double().nan_to_num()
    even = torch.linspace(float(values.min()), float(values.max()), _GRID)
    nearest = (values - even[:, None]).abs().argmin(1).unique_consecutive()
    places = values[nearest]
    counts = (values - places[:, None]).abs().argmin(0).bincount(minlength=len(places))
    return known[nearest], counts.double() / len(values), places


def _lost_cells(
    encoder: Encoder, cells: Tensor, rows: Tensor, answers: Tensor, curves: list[_Curve]
) -> LostCells:
    """With losses as if a lost cell were swapped for any other, which `_checked` then refines."""
    leads = encoder.leads
    positions = torch.tensor([lead.cell for lead in leads])
    values = cells[:, positions]
    centred = answers - answers.mean(0)
    main = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -1]
    main = main * (centred.square().sum() / main.square().sum().clamp(min=1e-12)).sqrt()
    is_category = torch.tensor([isinstance(lead.column, Category) for lead in leads])
    filling = Filling.fit(values[rows], is_category, main)
    slopes = filling.precision @ (filling.ranks(values[rows]).T @ main) / len(rows)
    centres = filling.quantiles[:, filling.quantiles.shape[1] // 2]
    reach = (values - centres).abs().nan_to_num().amax(0)
    # A power of two gives no row's value away. A constant's slips are judged by its own size.
    reach = _WILD_RANGES * reach.where(reach > 0, centres.abs() + 1).log2().ceil().exp2() / 1.5
    reach = reach.masked_fill(is_category, math.inf)
    needs_value = torch.tensor([lead.needs_value for lead in leads])
    wild_loss = torch.stack([curve.end_loss().amax() + _MIN_END_LOSS for curve in curves])
    wild_loss = (wild_loss * _WILD_DISTANCE**2).clamp(max=1)
    swaps = torch.stack([curve.swap_loss(curve.weights) for curve in curves])
    limits = torch.stack([centres - reach, centres + reach])
    # A few gaps teach what a gap means, but not how much is lost with it.
    has_few_gaps = ~needs_value & (values.isnan().sum(0) < _MANY_GAPS)
    may_be_rare = [getattr(lead.column, "unknown", None) == "new or rare" for lead in leads]
    # These cells count as lost, but stay unknown, so that members read them as in training.
    stays_unknown = has_few_gaps | torch.tensor(may_be_rare)
    quantiles = filling.quantiles.masked_fill(stays_unknown[:, None], math.nan)
    needs_value |= has_few_gaps
    filling = replace(filling, quantiles=quantiles)
    return LostCells(positions, needs_value, limits, filling, 2 * swaps, slopes, wild_loss)


def _checked(
    found: LostCells,
    encoder: Encoder,
    cells: Tensor,
    rows: Tensor,
    usual: Predictive,
    ask: Ask,
    spread: Tensor,
) -> LostCells:
    """Rescaled so that the losses match how far answers move when random cells are emptied."""
    from scipy.optimize import nnls

    values = cells[rows][:, found.cells]
    lost = torch.rand(values.shape) < torch.rand(len(rows), 1).square() + 1 / values.shape[1]
    filled = encoder.with_leads(cells[rows], found.filling.filled(values, lost))
    after = ask(Variations(filled, rows))
    moves = ((_answers(after) - _answers(usual)) / spread).square().sum(1)
    if isinstance(usual, RegressionPredictive) and isinstance(after, RegressionPredictive):
        # Filled rows look typical, so they may also claim less noise than the real ones.
        claimed = usual.mixture.variance() - after.mixture.variance()
        moves += (claimed.reshape(len(rows), -1) / spread.square()).sum(1)
    unknown = lost.double()
    apart = found.own_loss / found.filling.precision.diagonal().clamp(min=1)
    parts = [
        unknown @ found.own_loss,
        unknown @ apart,
        found.filling.variance_left(found.slopes, unknown),
    ]
    # Each row counts in relation to the size of its loss.
    scale = (sum(parts) + _MIN_SIGNAL).rsqrt()  # type: ignore[union-attr]
    design = torch.stack(parts, 1) * scale[:, None]
    swapped, alone, linear = as_tensor(nnls(design.numpy(), (moves * scale).numpy())[0])
    own_loss = swapped * found.own_loss + alone * apart
    return replace(found, own_loss=own_loss, slopes=found.slopes * linear.sqrt())


def _with_new_levels(found: LostCells, curves: list[_Curve]) -> LostCells:
    """No other column can tell what a new level does."""
    linear = found.slopes.square() / found.filling.precision.diagonal()
    new_levels = torch.stack([curve.new_level_loss() for curve in curves])
    return replace(found, own_loss=found.own_loss.maximum(new_levels - linear) + _MIN_OWN_LOSS)
