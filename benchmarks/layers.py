"""Probabilistic layers beside TensorFlow Probability, and the drawn methods on UCI."""

from itertools import product

import datasets
import numpy as np
import torch
from harness import chosen, fastest, mean_of, report, run, tensorflow_probability, timed
from torch import nn

import dubio
from dubio.likelihoods import Normal
from dubio.nn import DenseVariational

LINES = ["Fixed noise", "Predicted noise", "Uncertain weights", "Both"]
PUBLISHED = {
    "boston": 2.40,
    "concrete": 2.93,
    "energy": 1.21,
    "kin8nm": -1.14,
    "power": 2.80,
    "yacht": 1.25,
}


def lines(options):
    """The tutorial's first four models. Both libraries have a prior std of 10."""
    (x, y, _), rows = datasets.wavy(), {}
    peers = tensorflow_probability(options, "lines", x, y)
    for case, peer in enumerate(peers):
        outputs = 1 + case % 2
        layer = DenseVariational(1, outputs, prior=10.0) if case >= 2 else nn.Linear(1, outputs)
        model = dubio.Model(
            layer, Normal(1.0 if outputs == 1 else "predicted", beta=0), prior_std=None
        )
        seconds = timed(dubio.fit, model, x, y, steps=800, batch_size=150, lr=0.1, seed=0)[1]
        nll = -model.likelihood.log_prob(model.outputs(x), y).mean()
        rows[LINES[case]] = {
            "Loss": float(nll + (layer.kl().detach() / len(x) if case >= 2 else 0)),
            "Seconds": seconds,
            "100 draws, seconds": fastest(lambda model=model: model.sample_functions(x, 100)),
        } | {"TFP's loss": peer["loss"], "TFP's seconds": peer["s"], "TFP's draws": peer["draws s"]}
    report(rows, "Model", digits=4)


def generated(seed, n_rows):
    """A random sum of a slope and bends in 1 to 8 inputs. Odd seeds have uneven noise."""
    torch.manual_seed(seed)
    width = 1 + seed % 8
    x = torch.randn(n_rows, width)
    ridges = x @ torch.randn(width, 4) / width**0.5
    bends = torch.stack([ridges[:, 0], ridges[:, 1].sin(), ridges[:, 2].abs(), ridges[:, 3].tanh()])
    truth = torch.randn(4) @ bends
    truth = (truth - truth.mean()) / truth.std()
    noise = (0.15 + 0.35 * torch.rand(())) * (1 + 0.6 * (seed % 2) * x[:, 0].tanh())
    return x, truth + noise * torch.randn(n_rows), truth


def variational_perceptron(width):
    layers = DenseVariational(width, 40), nn.SiLU(), DenseVariational(40, 2)
    return dubio.Model(nn.Sequential(*layers), Normal("predicted"))


def ensemble(width):
    def member():
        return nn.Sequential(nn.Linear(width, 50), nn.ReLU(), nn.Linear(50, 2))

    return dubio.ensemble(member, Normal("predicted"))


def honesty(options):
    """Over ten generated problems, on which no default was chosen, with 2,000 test rows each."""
    rows = {}
    for build, n_rows in product([variational_perceptron, ensemble], [100, 1000]):
        runs = []
        for seed in range(10):
            x, y, truth = generated(seed, n_rows + 2000)
            model = build(x.shape[1])
            dubio.fit(model, x[:n_rows], y[:n_rows])
            predictive = model.predict(x[n_rows:])
            errors = predictive.mean - truth[n_rows:]
            holds = errors.abs() < 2 * predictive.epistemic_std
            covers = dubio.metrics.coverage(y[n_rows:], predictive.credible_interval())
            rmse = errors.square().mean().sqrt()
            runs.append(
                {
                    "Holds the truth": float(holds.float().mean()),
                    "90% covers": covers,
                    "RMSE": float(rmse),
                }
            )
        rows[f"{build.__name__.replace('_', ' ').capitalize()}, {n_rows:,} rows"] = mean_of(runs)
    report(rows)


def drawn(options):
    """Splits 0-4 of the small sets and split 0 of the others."""
    rows = {}
    for name in chosen(PUBLISHED, options):
        splits = datasets.uci(options.data, name, range(1 if name in datasets.LARGE_UCI else 5))
        rows[name] = {"MC dropout as published": PUBLISHED[name]}
        for method in ("dropout", "variational"):
            fitted = ((dubio.Regressor(method).fit(s.X, s.y), s) for s in splits)
            rows[name][method] = np.mean(
                [dubio.metrics.nll(s.y_test, m.predict_dist(s.X_test)) for m, s in fitted]
            )
    report(rows)


if __name__ == "__main__":
    dubio.fit(dubio.Model(nn.Linear(1, 1), Normal(1.0)), *datasets.wavy()[:2], steps=1)
    run([lines, honesty, drawn])
