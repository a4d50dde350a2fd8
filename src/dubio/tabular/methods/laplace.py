"""Laplace's method on the last layer of each fold's network."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dubio.inference.curvature import Block, LastLayerSums
from dubio.inference.laplace import evidence_optimum, last_layer_belief
from dubio.predictive import Predictive
from dubio.predictive.latent import Latent
from dubio.storage import storable
from dubio.tabular.methods.ensemble import best_single
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.problem import Head, Problem, Trained


@storable
@dataclass(frozen=True, eq=False)
class LastLayers:
    """For each member: its curvature's tensors, and its prior precision."""

    head: Head
    network: FrozenNetwork
    blocks: list[dict[str, Tensor]]
    precisions: Tensor

    def predict(self, x: Tensor) -> Predictive:
        return self.head.likelihood().latent_predictive(self.belief(x))

    def belief(self, x: Tensor) -> Latent:
        beliefs = [
            last_layer_belief(Block(**block), *parts)
            for block, *parts in zip(
                self.blocks, self.precisions, *_last_layer(self.network, x), strict=True
            )
        ]
        size = beliefs[0].mean.shape[1]
        mixings = [torch.eye(size).to(x) if b.mixing is None else b.mixing for b in beliefs]
        return Latent(
            torch.stack([belief.mean for belief in beliefs]),
            torch.stack([belief.std for belief in beliefs]),
            torch.stack([mixing if mixing.ndim == 3 else mixing[None] for mixing in mixings]),
        )


def train(problem: Problem) -> Trained:
    best = best_single(problem)
    scoring, folds = _posteriors(problem, best.scoring, best.scoring_folds), problem.folds
    core = _posteriors(problem, best.network, best.folds) if folds.ordered else scoring
    parts = []
    for fold in range(folds.count):
        belief = scoring.belief(problem.x[folds.scored(fold)].double())
        assert belief.mixing is not None
        mixing = belief.mixing[fold].expand(belief.mean.shape[1], -1, -1)
        parts.append(Latent(belief.mean[fold, None], belief.std[fold, None], mixing))
    return Trained(core, best.rows, problem.head.likelihood().latent_predictive(Latent.cat(parts)))


def _posteriors(problem: Problem, network: FrozenNetwork, member_folds: Tensor) -> LastLayers:
    likelihood, size = problem.head.likelihood(), problem.head.n_outputs
    sums = [LastLayerSums("auto", size, network.shape.width + 1) for _ in member_folds]
    shares = problem.folds.trains(member_folds) * problem.weight[:, None]
    for x, share in zip(problem.x.split(2048), shares.split(2048), strict=True):
        for own, features, output, weight in zip(
            sums, *_last_layer(network, x.double()), share.T, strict=True
        ):
            own.add(features * weight.sqrt()[:, None], likelihood.information(output))
    blocks = [own.block() for own in sums]
    norms = sum(p.square().sum((1, 2)) for p in network.module.layers[-1].parameters())
    pairs = zip(blocks, norms.tolist(), strict=True)  # type: ignore[union-attr]
    precisions = [evidence_optimum(block.values, norm, None)[0] for block, norm in pairs]
    tensors = [dict(block.state_dict()) for block in blocks]
    return LastLayers(problem.head, network, tensors, torch.tensor(precisions, dtype=torch.float64))


def _last_layer(network: FrozenNetwork, x: Tensor) -> tuple[Tensor, Tensor]:
    hidden = torch.cat([network.module.hidden(rows) for rows in x.split(256)], 1)
    return functional.pad(hidden, (0, 1), value=1), network.module.layers[-1](hidden)
