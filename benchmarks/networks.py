"""Uncertainty for a small CNN trained on Fashion-MNIST, with MNIST digits as strange inputs."""

import copy
import gzip
import os
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from harness import fastest, mean_of, report, run, timed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubio
from dubio import adversarial, metrics
from dubio.likelihoods import Categorical

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@cache
def fashion(part, size):
    def read(kind, skip):
        return torch.tensor(
            np.frombuffer(
                gzip.decompress(next(FASHION.glob(f"{part}-{kind}*")).read_bytes()),
                np.uint8,
                offset=skip,
            )
        )

    return read("images", 16).view(-1, 1, 28, 28)[:size] / 255, read("labels", 8)[:size].long()


def loader(size):
    return list(zip(*(part.split(256) for part in fashion("train", size)), strict=True))


@cache
def trained(seed, size=20_000, epochs=3, sam=False):
    torch.manual_seed(seed)
    blocks = [
        part
        for a, b in [(1, 16), (16, 32)]
        for part in (nn.Conv2d(a, b, 3), nn.MaxPool2d(2), nn.ReLU())
    ]
    network = nn.Sequential(
        *blocks, nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)
    )
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    optimizer = dubio.SAM(optimizer) if sam else optimizer
    dubio.fit(
        dubio.Model(network, Categorical()),
        *fashion("train", size),
        epochs=epochs,
        optimizer=optimizer,
        seed=seed,
    )
    return network.eval()


def detection(options):
    """AUROC against 1,000 test images, over three seeds."""
    (x, y), data, runs = fashion("t10k", 1000), loader(20_000), []
    digits = np.loadtxt(options.data / "images" / "mnist_5k.csv.gz", delimiter=",")[::5, :-1]
    for seed in range(3):
        network = trained(seed)
        laplace = dubio.laplace(network, Categorical(), data)
        dropout = dubio.mc_dropout(network, Categorical())
        strange = {
            "digits": torch.tensor(digits).float().view(-1, 1, 28, 28) / 255,
            "noise 0.2": (x + 0.2 * torch.randn_like(x)).clamp(0, 1),
            "FGSM 0.1": adversarial.fgsm(network, x, y, 0.1, limits=(0, 1)),
            "PGD 0.1": adversarial.pgd(network, x, y, 0.1, limits=(0, 1)),
        }
        scorers = {
            "Mahalanobis": dubio.Mahalanobis(network).fit(data).score,
            "  last layer alone": dubio.Mahalanobis(network, layers="8").fit(data).score,
            "  relative": dubio.Mahalanobis(network, relative=True).fit(data).score,
            "  normalised": dubio.Mahalanobis(network, normalise=True).fit(data).score,
            "NearestNeighbours": dubio.NearestNeighbours(network).fit(data).score,
            "MaxSoftmax": dubio.MaxSoftmax(network).score,
            "Energy": dubio.Energy(network).score,
            "Laplace": lambda x, model=laplace: model.predict(x).epistemic,
            "dropout": lambda x, model=dropout: model.predict(x).epistemic,
            "sharpness": lambda x, network=network: dubio.sharpness(
                dubio.Model(network, Categorical()), x[:300]
            ),
        }
        usual = {name: score(x) for name, score in scorers.items()}
        runs.append(
            {
                n: {k: metrics.auroc(usual[n], score(v)) for k, v in strange.items()}
                for n, score in scorers.items()
            }
        )
    report({name: mean_of([own[name] for own in runs]) for name in scorers})


def likelihood(options):
    (x, y), rows = fashion("t10k", 10_000), {}
    for name, settings in {
        "20,000 images": (),
        "overfitted": (1000, 60),
        "SAM": (20_000, 3, True),
    }.items():
        network = trained(0, *settings)
        plain = dubio.Model(network, Categorical()).predict(x)
        laplace = dubio.laplace(network, Categorical(), loader(settings[0] if settings else 20_000))
        accuracy = float((plain.probs.argmax(1) == y).float().mean())
        rows[name] = {
            "accuracy": accuracy,
            "nll": metrics.nll(y, plain),
            "Laplace": metrics.nll(y, laplace.predict(x)),
        }
    report(rows)


def agreement(options):
    """The largest relative gap from laplace-torch's variance of the logits, at a fixed prior."""
    from laplace import Laplace

    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, y = torch.randn(200, 4).double(), torch.arange(200) % 3
    data, rows = DataLoader(TensorDataset(x, y), 50), {}
    for weights, structure in product(["last_layer", "all"], ["full", "diagonal", "kron"]):
        ours = dubio.laplace(
            network, Categorical(), data, weights=weights, structure=structure, prior_precision=2.0
        )
        peer = Laplace(
            copy.deepcopy(network), "classification", weights, structure[:4], prior_precision=2.0
        )
        peer.fit(data)
        theirs = peer._glm_predictive_distribution(x)[1].diagonal(0, 1, 2)
        rows[f"{weights}, {structure}"] = {
            "gap": float((ours.outputs(x).variance[0] / theirs - 1).abs().max())
        }
    report(rows)


def speed(options):
    from laplace import Laplace

    # laplace-torch cannot take channels-last weights, so every timing uses the default layout.
    network = copy.deepcopy(trained(0)).to(memory_format=torch.contiguous_format)
    data = DataLoader(TensorDataset(*fashion("train", 20_000)), 256)

    def peer(structure):
        fitted = Laplace(network, "classification", "last_layer", structure)
        fitted.fit(data)
        fitted.optimize_prior_precision(pred_type="glm", method="marglik")

    with torch.no_grad():
        seconds = {"forward pass": fastest(lambda: [network(x) for x, _ in data])}
    seconds["Mahalanobis"] = fastest(lambda: dubio.Mahalanobis(network).fit(data))
    for structure in ("kron", "full"):
        seconds[structure] = fastest(
            lambda s=structure: dubio.laplace(network, Categorical(), data, structure=s)
        )
        seconds[f"laplace-torch {structure}"] = timed(peer, structure)[1]
    x = fashion("t10k", 2000)[0]
    for name, dropped in {
        "head": network,
        "input": nn.Sequential(nn.Dropout(0.1), network),
    }.items():
        model = dubio.mc_dropout(dropped, Categorical())
        seconds[f"30 draws, {name}"] = timed(model.predict, x)[1]
        with torch.no_grad():
            seconds[f"30 passes, {name}"] = timed(
                lambda d=dropped: [d.train()(rows) for _ in range(30) for rows in x.split(256)]
            )[1]
    report({name: {"s": value} for name, value in seconds.items()})


if __name__ == "__main__":
    run([detection, likelihood, agreement, speed])
