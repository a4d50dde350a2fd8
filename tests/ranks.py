"""Fits that `test_distributed.py` runs in one process and under torchrun."""

import sys

import pytest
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
    # Each process has the same labels, and other inputs.
    line = dubio.Model(nn.Linear(3, 1).double(), Normal(1.0))
    rows, targets = x[:64][rank::world], y[:32].repeat_interleave(2)[rank::world]
    dubio.fit(line, rows, targets, steps=5, batch_size=64, seed=1)
    found["equal labels"] = line.predict(x).mean
    found["fisher"] = dubio.fisher_information(line, own).matrix
    parallel = nn.parallel.DistributedDataParallel(network) if world > 1 else network
    found["parallel"] = dubio.laplace(parallel, Categorical(), labelled).predict(x).epistemic
    return found


def check_separate_work(rank):
    torch.manual_seed(rank)
    x = torch.randn(200, 2)
    y = x[:, 0] * (1 - 2 * rank)
    assert dubio.Regressor().fit(x.numpy(), y.numpy()).score(x.numpy(), y.numpy()) > 0.98
    line = dubio.Model(nn.Linear(2, 1), Normal(0.1))
    with dubio.single_process():
        dubio.fit(line, x, y, steps=200)
        fisher = dubio.fisher_information(line, [(x, y)])
    assert (line.predict(x).mean - y).abs().max() < 0.05
    assert fisher.matrix[-1, -1].item() == pytest.approx(200 / 0.1**2)
    for shared in (
        lambda: dubio.laplace(line.network, Normal(0.1), [(x, y)]),
        lambda: dubio.Mahalanobis(line.network).fit(x),
        lambda: dubio.fit(dubio.Model(nn.Linear(2, 2 + rank), Categorical()), x, y > 0, steps=1),
    ):
        with pytest.raises(ValueError, match=r"different networks.*single_process"):
            shared()


if __name__ == "__main__":
    import os

    rank = int(os.environ["RANK"])
    torch.save(results(rank, 2), f"{sys.argv[1]}/{rank}.pt")
    check_separate_work(rank)
