"""Laplace's method on the last layer of each fold's network (Kristiadi et al. 2020)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dubio.inference.curvature import Block, LastLayerSums
from dubio.inference.laplace import evidence_optimum
from dubio.inference.linearised import last_layer_belief
from dubio.predictive import Predictive
from dubio.predictive.latent import Latent
from dubio.storage import storable
from dubio.tabular.networks.crossfit import FoldMembers, best_of, candidates
from dubio.tabular.networks.network import PASS_ROWS, FrozenNetwork
from dubio.tabular.networks.recipes import flexible_recipe
from dubio.tabular.problem import Head, Problem, Trained

_ROWS_PER_SUM = 2048


@storable("core.last_layers")
@dataclass(frozen=True, eq=False)
class LastLayers:
    """For each member: its curvature's tensors, and its prior precision."""

    head: Head
    network: FrozenNetwork
    blocks: list[dict[str, Tensor]]
    precisions: Tensor

    @classmethod
    def fit(cls, problem: Problem, members: FoldMembers) -> Self:
        network, head = members.network, problem.head
        n_features = network.architecture.width + 1
        sums = [LastLayerSums("auto", head.n_outputs, n_features) for _ in members.folds]
        weights = problem.member_weights(members.folds).split(_ROWS_PER_SUM)
        for x, weight in zip(problem.x.split(_ROWS_PER_SUM), weights, strict=True):
            features, outputs = _last_layer(network, x.double())
            features = features * weight.T.sqrt()[..., None]
            for member, own in enumerate(sums):
                own.add(features[member], head.likelihood.information(outputs[member]))
        blocks = [own.block() for own in sums]
        squares = [weight.square().sum((1, 2)) for weight in network.module.layers[-1].parameters()]
        pairs = zip(blocks, torch.stack(squares).sum(0).tolist(), strict=True)
        precisions = [evidence_optimum(block.values, square, None)[0] for block, square in pairs]
        tensors = [dict(block.state_dict()) for block in blocks]
        return cls(head, network, tensors, torch.tensor(precisions, dtype=torch.float64))

    def predict(self, x: Tensor) -> Predictive:
        beliefs = self.beliefs(x)
        identity = torch.eye(self.head.n_outputs).to(x)
        mixings = [identity if belief.mixing is None else belief.mixing for belief in beliefs]
        latent = Latent(
            torch.stack([belief.mean for belief in beliefs]),
            torch.stack([belief.std for belief in beliefs]),
            torch.stack([mixing if mixing.ndim == 3 else mixing[None] for mixing in mixings]),
        )
        return self.head.likelihood.latent_predictive(latent)

    def beliefs(self, x: Tensor) -> list[Latent]:
        """Each member's, about its outputs."""
        features, outputs = _last_layer(self.network, x)
        return [
            last_layer_belief(Block(**block), self.precisions[i], features[i], outputs[i])
            for i, block in enumerate(self.blocks)
        ]


def train(problem: Problem) -> Trained:
    folds, head = problem.folds, problem.head
    best = best_of(candidates(problem, flexible_recipe(problem, members=1)))
    scoring = LastLayers.fit(problem, best.scoring)
    core = LastLayers.fit(problem, best.final) if folds.ordered else scoring
    parts = []
    for fold in range(folds.count):
        belief = scoring.beliefs(problem.x[folds.scored(fold)].double())[fold]
        mixing = torch.eye(head.n_outputs).double() if belief.mixing is None else belief.mixing
        mixing = mixing.expand(len(belief.mean), -1, -1)
        parts.append(Latent(belief.mean[None], belief.std[None], mixing))
    return Trained(core, best.rows, head.likelihood.latent_predictive(Latent.cat(parts)))


def _last_layer(network: FrozenNetwork, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its inputs, with a one for the bias, and its outputs."""
    hidden = torch.cat([network.module.hidden(rows) for rows in x.split(PASS_ROWS)], 1)
    return functional.pad(hidden, (0, 1), value=1), network.module.layers[-1](hidden)
