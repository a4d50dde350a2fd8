"""Fits that `test_distributed.py` runs in one process and under torchrun."""

import sys

import torch
from torch import nn

import dubio
from dubio.likelihoods import Categorical, Normal
from dubio.nn import DenseVariational


def results(rank=0, world=1):
    torch.manual_seed(0)
    x = torch.randn(192, 3).double()
    y = x.sum(1).sin() + 0.1 * torch.randn(192)
    own = [(a[rank::world], b[rank::world]) for a, b in zip(x.split(32), y.split(32), strict=True)]
    found = {}
    for name, data in {"tensors": (x[:101], y[:101]), "loader": (own,)}.items():
        members = dubio.ensemble(
            lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), Normal("learned")
        )
        layers = nn.Sequential(DenseVariational(3, 30), nn.Tanh(), DenseVariational(30, 2))
        for kind, model in {
            "ensemble": members,
            "variational": dubio.Model(layers, Normal("predicted")),
        }.items():
            dubio.fit(model.double(), *data, epochs=4, batch_size=25, seed=1)
            found[f"{kind} from {name}"] = model.predict(x).members
    network, labelled = nn.Linear(3, 2).double(), [(a, (b > 0).long()) for a, b in own]
    found["laplace"] = dubio.laplace(network, Categorical(), labelled).predict(x).epistemic
    found["mahalanobis"] = dubio.Mahalanobis(network).fit(labelled).score(x)
    return found


if __name__ == "__main__":
    import os

    rank = int(os.environ["RANK"])
    torch.save(results(rank, 2), f"{sys.argv[1]}/{rank}.pt")
