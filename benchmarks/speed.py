"""Time and memory, on generated data."""

import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import pandas as pd
import peers
import torch
from harness import fastest, geometric_mean, report, run, timed
from sklearn.datasets import make_classification, make_friedman1
from sklearn.metrics import log_loss
from torch import nn

import dubio
from dubio import metrics
from dubio.likelihoods import Normal

MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def command(*arguments):
    """Seconds and peak gigabytes of one run of the command line."""
    # A child's peak starts at its parent's size, so a small process stands between.
    launch = [sys.executable, "-c", MEASURE, sys.executable, "-m", "dubio", *map(str, arguments)]
    seconds, kilobytes = subprocess.run(launch, capture_output=True, check=True).stdout.split()[-2:]
    return {"s": float(seconds), "GB": int(kilobytes) / 1e6}


def friedman(rows, columns, seed=0):
    X, y = make_friedman1(rows, columns, noise=1, random_state=seed)
    return pd.DataFrame(X).add_prefix("x"), y


def stacked(options):
    x, y = torch.randn(6400, 8, device=options.device), torch.randn(6400, device=options.device)

    def network():
        return nn.Sequential(
            nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )

    def train(models):
        for model in models:
            dubio.fit(model, x, y, steps=200, batch_size=64, checks=1, device=options.device)

    rows = {}
    for size in (10, 16):
        together = fastest(
            lambda size=size: train([dubio.ensemble(network, Normal("predicted"), members=size)])
        )
        in_turn = fastest(
            lambda size=size: train(
                [dubio.Model(network(), Normal("predicted")) for _ in range(size)]
            ),
            2,
        )
        rows[f"{size} members"] = {
            "stacked s": together,
            "loop s": in_turn,
            "ratio": in_turn / together,
        }
    report(rows | {"dubio --help": {"stacked s": min(command("--help")["s"] for _ in range(3))}})


def million(options):
    with tempfile.TemporaryDirectory() as folder:
        X, y = friedman(1_000_000, 20)
        X.assign(y=y).to_parquet(data := Path(folder, "data.parquet"))
        del X, y
        report({"fit": command("fit", data, "-t", "y", "-o", Path(folder, "model"))})
        X, y = friedman(5000, 20, seed=1)
        print(
            "CRPS, where 0.564 is the best possible:",
            metrics.crps(y, dubio.load(Path(folder, "model")).predict_dist(X)),
        )


def scoring(options):
    X, y = friedman(102_000, 10)
    model, X, rows = dubio.Regressor().fit(X[:2000], y[:2000]), X[2000:], {}
    fitted = model.fitted_
    encoded = fitted.encoder.encode(model.read_cells(X))
    with tempfile.TemporaryDirectory() as folder:
        dubio.export_onnx(model, Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    calls = {
        "members' forward pass": lambda n: [
            network(encoded[:n]) for network in fitted.core.networks
        ],
        "predict": lambda n: model.predict(X[:n]),
        "predict_interval": lambda n: model.predict_interval(X[:n]),
        "predict_frame": lambda n: model.predict_frame(X[:n]),
        "ONNX": lambda n: [
            session.run(None, {"input": part})
            for part in np.array_split(X[:n].to_numpy(), n // 256 + 1)
        ],
    }
    for name, call in calls.items():
        rows[name] = {
            "one row, ms": 1000 * fastest(lambda call=call: call(1), 100),
            "100,000 rows, s": fastest(lambda call=call: call(100_000), 2),
        }
    report(rows)


def streaming(options):
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), {}
        dubio.Regressor().fit(*friedman(1000, 10)).save(folder / "model")
        (folder / "rows").mkdir()
        for part in range(10):
            friedman(1_000_000, 10)[0].astype("float32").to_parquet(
                folder / "rows" / f"{part}.parquet", row_group_size=100_000
            )
            if part in (0, 9):
                rows[f"{part + 1} million"] = command(
                    "predict", folder / "model", folder / "rows", "-o", folder / "out.parquet"
                )
    report(rows)


def shapes(options):
    """3,000 training rows. Scores are CRPS or log loss."""
    rows = {}
    for columns in (10, 500):
        X, y = friedman(5000, columns)
        (ours, seconds), (peer, peer_seconds) = (
            timed(fit, X[:3000], y[:3000])
            for fit in (dubio.Regressor().fit, peers.catboost_regressor)
        )
        scores = (
            metrics.crps(y[3000:], ours.predict_dist(X[3000:])),
            peers.normal_crps(y[3000:], *peers.catboost_normal(peer, X[3000:])),
        )
        rows[f"{columns} columns"] = dict(
            zip(
                ["score", "catboost", "s", "catboost s"],
                [*scores, seconds, peer_seconds],
                strict=True,
            )
        )
    for classes in (2, 100):
        X, y = make_classification(5000, 20, n_informative=12, n_classes=classes, random_state=0)
        X = pd.DataFrame(X).add_prefix("x")
        (ours, seconds), (peer, peer_seconds) = (
            timed(fit, X[:3000], y[:3000])
            for fit in (dubio.Classifier().fit, peers.catboost_classifier)
        )
        scores = (log_loss(y[3000:], model.predict_proba(X[3000:])) for model in (ours, peer))
        rows[f"{classes} classes"] = dict(
            zip(
                ["score", "catboost", "s", "catboost s"],
                [*scores, seconds, peer_seconds],
                strict=True,
            )
        )
    report(rows)


def limited(options):
    """dubio is given the time that CatBoost took."""
    rows = {}
    for name in datasets.LARGE_UCI:
        split = datasets.uci(options.data, name, [0])[0]
        peer, limit = timed(peers.catboost_regressor, split.X, split.y)
        model, seconds = timed(dubio.Regressor(time_limit=limit).fit, split.X, split.y)
        theirs = peers.normal_crps(split.y_test, *peers.catboost_normal(peer, split.X_test))
        rows[name] = {
            "ratio": metrics.crps(split.y_test, model.predict_dist(split.X_test)) / theirs,
            "s": seconds,
            "catboost s": limit,
        }
    print("CRPS over CatBoost's:", geometric_mean(report(rows)["ratio"]))


if __name__ == "__main__":
    dubio.Regressor().fit(np.eye(5), np.arange(5))  # Imports are not part of any timing.
    run([stacked, million, scoring, streaming, shapes, limited])
