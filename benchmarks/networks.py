"""Laplace's method, MC dropout and SAM on trained networks."""

import copy
from functools import partial
from itertools import product

import pandas as pd
import torch
from harness import chosen, fastest, report, run, timed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trained import SETTINGS, fashion, fashion_images, forward_pass, small_resnet, two_convolutions

import dubio
from dubio import metrics
from dubio.likelihoods import Categorical


def scores(model, x, y):
    predictive = model.predict(x, batch_size=256)
    accuracy = float((predictive.probs.argmax(1) == y).float().mean())
    return {"Accuracy": accuracy, "NLL": metrics.nll(y, predictive)}


def likelihood(options):
    """On the test rows. The last model is calibrated on the validation rows."""
    rows = {}
    for name in chosen(SETTINGS, options):
        setting = SETTINGS[name](options.data)
        rows[name] = scores(dubio.Model(setting.network, Categorical()), *setting.test)
        laplace = dubio.laplace(setting.network, Categorical(), setting.loader())
        rows[f"{name}, Laplace"] = scores(laplace, *setting.test)
        laplace.calibrate(*setting.validation, temperature=True)
        rows[f"{name}, calibrated"] = scores(laplace, *setting.test)
    report(rows)


def sam(options):
    rows = {}
    for name, wrap in {"Adam": lambda adam: adam, "SAM": dubio.SAM}.items():
        torch.manual_seed(0)
        model = dubio.Model(two_convolutions(), Categorical())
        optimizer = wrap(torch.optim.Adam(model.parameters(), 0.005))
        dubio.fit(model, *fashion_images("train", 20_000), epochs=3, optimizer=optimizer)
        rows[name] = scores(model, *fashion_images("t10k", 10_000))
    report(rows)


def passes(options):
    """Each fit as a multiple of one plain forward pass. They take turns, nine times over."""
    rows = {}
    layouts = {"default": torch.contiguous_format, "channels last": torch.channels_last}
    for build, layout in product([small_resnet, fashion], layouts):
        setting = build(options.data)
        network, loader = setting.network.to(memory_format=layouts[layout]), setting.loader()
        jobs = {
            "forward pass": partial(forward_pass, network, loader),
            "laplace": partial(dubio.laplace, network, Categorical(), loader),
            "Detector": partial(dubio.Detector(network).fit, loader),
            "Mahalanobis": partial(dubio.Mahalanobis(network).fit, loader),
        }
        turns = [{name: timed(job)[1] for name, job in jobs.items()} for _ in range(9)]
        seconds = pd.DataFrame(turns).median()
        forward = seconds.pop("forward pass")
        rows[f"{build.__name__}, {layout}"] = {"One pass, seconds": forward, **(seconds / forward)}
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
            "Largest relative gap": float((ours.outputs(x).variance[0] / theirs - 1).abs().max())
        }
    report(rows)


def speed(options):
    from laplace import Laplace

    # laplace-torch cannot take channels-last weights, so every timing uses the default layout.
    network = fashion(options.data).network.to(memory_format=torch.contiguous_format)
    data = DataLoader(TensorDataset(*fashion_images("train", 20_000)), 256)

    def peer(structure):
        fitted = Laplace(network, "classification", "last_layer", structure)
        fitted.fit(data)
        fitted.optimize_prior_precision(pred_type="glm", method="marglik")

    seconds = {}
    for structure in ("kron", "full"):
        seconds[structure] = fastest(
            lambda s=structure: dubio.laplace(network, Categorical(), data, structure=s)
        )
        seconds[f"laplace-torch {structure}"] = timed(peer, structure)[1]
    x = fashion_images("t10k", 2000)[0]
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
    report({name: {"Seconds": value} for name, value in seconds.items()})


if __name__ == "__main__":
    run([likelihood, sam, passes, agreement, speed])
