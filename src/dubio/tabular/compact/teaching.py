"""Training the student on its teacher's answers (Hinton et al. 2015)."""

import math
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from dubio.predictive import ClassPredictive, RegressionPredictive
from dubio.predictive.piecewise import pieces
from dubio.tabular.compact.student import Network, Student, as_read
from dubio.tabular.features.layout import Layout
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.training import Soap

KNOTS = (-2.0, -1.25, -0.6, 0.0, 0.6, 1.25, 2.0)
# The quantiles that are taught, as probits, and how much each counts.
_PROBITS = torch.tensor([-2.8, *KNOTS, 2.8], dtype=torch.float64)
_PROBIT_WEIGHTS = (_PROBITS.square() / -4).softmax(0).float()
_MAX_WIDTH, _EMBEDDING_SIZE = 192, 8
# Beside the error of the answer itself: those of its spread, its split, and the lost signal.
_SPREAD_WEIGHT, _SPLIT_WEIGHT, _LOSS_WEIGHT = 0.05, 0.005, 0.1
_CLASS_SPLIT_WEIGHT, _LOG_PROBABILITY_WEIGHT = 0.002, 0.01
_USUAL_MARGIN = 0.05  # Usual rows are taught a loss below zero, so that they get none at all.
_PAST_A_BOUND_WEIGHT = 0.1

_huber = partial(functional.huber_loss, reduction="none", delta=0.5)


class Size(NamedTuple):
    """Of each hidden layer, the cosines of each number and of all, and their cycles a deviation."""

    width: int
    frequencies: int
    max_cosines: int
    max_frequency: float
    batch_rows: int = 256
    learning_rate: float = 0.015


@dataclass(frozen=True, eq=False)
class Lessons:
    """Encoded rows and what the teacher said, in single precision.

    For numbers, `answers` are latent quantiles `[N, D, Q]`, and errors in them count by `weights`.
    `stds` and the log-odds of the `epistemic` share are `[N, D]`. For classes, `answers` are log
    probabilities, and `epistemic` is the log of the nats.
    """

    x: Tensor
    root_loss: Tensor
    answers: Tensor
    epistemic: Tensor
    stds: Tensor
    scales: Tensor
    weights: Tensor

    @classmethod
    def of(cls, teacher: Fitted[Targets], inputs: Inputs) -> Self:
        assert teacher.ignorance is not None
        x, exact_loss, *_ = as_read(teacher.encoder, teacher.ignorance, inputs.cells)
        informed = teacher.informed(inputs)
        root_loss = (informed.loss - exact_loss).clamp(min=0).sqrt()
        belief = informed.widened(None)
        parts: tuple[Tensor, ...]
        if isinstance(belief, ClassPredictive):
            ones = torch.ones(len(x), 1)
            log_probs = belief.probs.clamp(min=1e-12).log()
            parts = log_probs, belief.epistemic.clamp(min=1e-7).log(), ones, ones, ones
        else:
            assert isinstance(belief, RegressionPredictive)
            parts = _of_numbers(belief, informed.loss[:, None] * teacher.ignorance.signal)
        return cls(*(part.float() for part in (x.contiguous(), root_loss, *parts)))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([vars(own)[f.name] for own in parts]) for f in fields(cls)))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    def loss(self, outputs: Tensor, *, classifies: bool) -> Tensor:
        own = self._class_loss(outputs) if classifies else self._number_loss(outputs)
        wanted = self.root_loss.where(self.root_loss > 0, outputs[:, 0].clamp(max=-_USUAL_MARGIN))
        return own + _LOSS_WEIGHT * _huber(outputs[:, 0], wanted.detach()).mean()

    def _class_loss(self, outputs: Tensor) -> Tensor:
        log_probs = outputs[:, 2:].log_softmax(1)
        divergence = (self.answers.exp() * (self.answers - log_probs)).sum(1).mean()
        # A rare class's threshold lies at small probabilities, which the divergence hardly sees.
        logs = (_huber(log_probs, self.answers) * (self.answers > -8)).mean()
        split = _huber(outputs[:, 1], self.epistemic).mean()
        return divergence + _LOG_PROBABILITY_WEIGHT * logs + _CLASS_SPLIT_WEIGHT * split

    def _number_loss(self, outputs: Tensor) -> Tensor:
        each, own = outputs[:, 1:].unflatten(1, (-1, len(KNOTS) + 3)), pieces(KNOTS)
        slopes = each[..., 2:].exp()
        quantiles = each[..., :1] + slopes @ own.at(_PROBITS).T.float()
        errors = _huber(quantiles / self.scales, self.answers / self.scales)
        variance = (slopes @ own.covariance.float() * slopes).sum(-1)
        spread = _huber(variance.log() / 2, self.stds.log()).mean()
        split = _huber(each[..., 1], self.epistemic).mean()
        return (
            (errors * self.weights).sum(-1).mean() + _SPREAD_WEIGHT * spread + _SPLIT_WEIGHT * split
        )


def _of_numbers(
    belief: RegressionPredictive, added: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A row that is to get `added` variance needs its own distribution less exactly."""
    n_rows, mixture = len(belief), belief.mixture
    quantiles = belief.latent_quantiles(_PROBITS, rough=True).reshape(len(_PROBITS), n_rows, -1)
    variance = mixture.variance()
    noise = mixture.average(mixture.moments()[1])
    noise = noise * (1 if belief.epistemic_share is None else 1 - belief.epistemic_share)
    share = (1 - noise / variance).reshape(n_rows, -1)
    slopes = (quantiles.diff(dim=0).movedim(0, -1) / _PROBITS.diff()).clamp(min=1e-9)
    stds = pieces(KNOTS).std(slopes)
    target_map, values = belief.target_map, belief.target_map.unrounded(quantiles)
    margin = target_map.whole.double()  # The step to the next whole number matters too.
    is_within = (values >= target_map.lower - margin) & (values <= target_map.upper + margin)
    weights = _PROBIT_WEIGHTS * torch.where(is_within, 1, _PAST_A_BOUND_WEIGHT).movedim(0, -1)
    scales = (stds.square() + added).sqrt()[..., None]
    return quantiles.movedim(0, -1), share.logit(1e-5), stds, scales, weights


def taught(
    lessons: Lessons, layout: Layout, size: Size, n_steps: int, *, classifies: bool
) -> Student:
    network, trained = _untrained(lessons, layout, size, classifies=classifies)
    optimizer = Soap(trained, size.learning_rate, weight_decay=0.003)

    def current() -> Network:
        # Soap rotates weights of the shape [members, inputs, outputs].
        return replace(network, weights=[own[0].T for own in network.weights])

    for step in range(n_steps):
        share = step / n_steps
        optimizer.param_groups[0]["lr"] = size.learning_rate * min(
            20 * share + 0.1, 1, 1.6 * (1 - share)
        )
        batch = lessons[torch.randint(len(lessons.x), [size.batch_rows])]
        with torch.enable_grad():
            optimizer.zero_grad()
            batch.loss(current()(batch.x.T).T, classifies=classifies).backward()
        optimizer.step()
    for weight in trained:
        weight.requires_grad_(False).grad = None
    network = replace(network, weights=[own.contiguous() for own in current().weights])
    return Student(network, None if classifies else KNOTS)


def _untrained(
    lessons: Lessons, layout: Layout, size: Size, *, classifies: bool
) -> tuple[Network, list[Tensor]]:
    """The network, whose outputs start at the teacher's typical ones, and its tensors to train."""
    x, n_codes = lessons.x, len(layout.code_sizes)
    limits = torch.stack([x.nan_to_num(0.0).amin(0), x.nan_to_num(0.0).amax(0)])
    limits[:, layout.n_plain :] = torch.tensor([[0] * n_codes, layout.code_sizes])
    count = min(size.frequencies, size.max_cosines // max(layout.n_numbers, 1))
    periodic = torch.arange(layout.n_numbers).repeat(count)
    bands = torch.logspace(-1, math.log10(size.max_frequency), count).repeat_interleave(
        layout.n_numbers
    )
    if classifies:
        start = torch.cat([lessons.epistemic.mean()[None], lessons.answers.mean(0)])
    else:
        log_slopes = lessons.stds.log().mean(0)[:, None].expand(-1, len(KNOTS) + 1)
        means, shares = lessons.answers.mean((0, 2)), lessons.epistemic.mean(0)
        start = torch.cat([means[:, None], shares[:, None], log_slopes], 1).flatten()
    width = min(max(size.width, 2 * len(start)), _MAX_WIDTH)
    n_inputs = layout.n_plain + len(periodic) + n_codes * _EMBEDDING_SIZE
    sizes = [n_inputs, width, width, 1 + len(start)]
    weights = [torch.randn(1, a, b) / math.sqrt(2 * a) for a, b in pairwise(sizes)]
    weights[-1] *= 0.1
    network = Network(
        limits=limits[..., None],
        periodic=periodic,
        frequencies=(torch.randn(len(periodic)) * bands * math.tau)[:, None],
        phases=torch.rand(len(periodic), 1) * math.tau,
        first_levels=torch.tensor([0, *accumulate(layout.code_sizes)][:-1], dtype=torch.long)[
            :, None
        ],
        embeddings=0.1 * torch.randn(sum(layout.code_sizes), _EMBEDDING_SIZE),
        gaps=torch.zeros(width, x.shape[1]),
        weights=weights,
        biases=[
            torch.zeros(width, 1),
            torch.zeros(width, 1),
            functional.pad(start, (1, 0))[:, None],
        ],
    )
    trained = [network.frequencies, network.phases, network.embeddings, network.gaps]
    return network, [own.requires_grad_() for own in (*trained, *weights, *network.biases)]
