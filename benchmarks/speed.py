"""Stacked members, very long tables, and fitting against the clock."""

import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import peers
import torch
from harness import command, fastest, report, run, timed
from sklearn.datasets import make_friedman1
from torch import nn

import dubio
from dubio import metrics
from dubio.likelihoods import Normal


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
            "Stacked, seconds": together,
            "In a loop, seconds": in_turn,
            "Speed-up": in_turn / together,
        }
    report(rows)


def help_text(options):
    report({"`dubio --help`": {"Seconds": min(command("--help")["Seconds"] for _ in range(3))}})


def million(options):
    with tempfile.TemporaryDirectory() as folder:
        X, y = friedman(1_000_000, 20)
        X.assign(y=y).to_parquet(data := Path(folder, "data.parquet"))
        del X, y
        row = command("fit", data, "-t", "y", "-o", Path(folder, "model"))
        X, y = friedman(5000, 20, seed=1)
        row["CRPS"] = metrics.crps(y, dubio.load(Path(folder, "model")).predict_dist(X))
    report({"`dubio fit`": row})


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
                rows[f"{part + 1} million rows"] = command(
                    "predict", folder / "model", folder / "rows", "-o", folder / "out.parquet"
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
            "CRPS over CatBoost's": metrics.crps(split.y_test, model.predict_dist(split.X_test))
            / theirs,
            "Seconds": seconds,
            "CatBoost's seconds": limit,
        }
    report(rows, "Table", geometric=["CRPS over CatBoost's"])


if __name__ == "__main__":
    dubio.Regressor().fit(np.eye(5), np.arange(5))  # Imports are not part of any timing.
    run([stacked, help_text, million, streaming, limited])
