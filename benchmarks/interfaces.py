"""Fitting and predicting through each interface, on data that no default was tuned to."""

import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import peers
import torch
from harness import chosen, command, fastest, geometric_mean, report, run, timed
from sklearn.metrics import log_loss
from torch import nn

import dubio
from dubio import likelihoods, metrics
from dubio.files.writing import write_batches
from dubio.tabular.methods import METHODS
from dubio.tabular.problem import Rows

MANY, ROWS = 100_000, 3000
SHAPES = {
    "10 columns": (10, 0),
    "500 columns": (500, 0),
    "2 classes": (10, 2),
    "100 classes": (10, 100),
}
CATBOOST_COMMAND = """
import sys, catboost, pandas
model, rows = catboost.CatBoost().load_model(sys.argv[1]), pandas.read_csv(sys.argv[2])
answers = model.predict(rows, prediction_type=sys.argv[4])
pandas.concat([rows, pandas.DataFrame(answers)], axis=1).to_csv(sys.argv[3], index=False)
"""


@cache
def table(shape, rows=ROWS):
    return datasets.untuned(rows, *SHAPES[shape], test_rows=MANY if rows == ROWS else 4000)


@cache
def fitted(shape, rows, method="ensemble", time_limit=None):
    """The model, its seconds, and its CRPS or log loss."""
    split, classifies = table(shape, rows), SHAPES[shape][1]
    kind = dubio.Classifier if classifies else dubio.Regressor
    model, seconds = timed(kind(method, time_limit=time_limit).fit, split.X, split.y)
    X, y = scored_rows(split, classifies)
    return model, seconds, (metrics.nll if classifies else metrics.crps)(y, model.predict_dist(X))


@cache
def boosted(shape, rows):
    split, classifies = table(shape, rows), SHAPES[shape][1]
    fit = peers.catboost_classifier if classifies else peers.catboost_regressor
    (model, seconds), (X, y) = timed(fit, split.X, split.y), scored_rows(split, classifies)
    if classifies:
        return model, seconds, log_loss(y, model.predict_proba(X), labels=model.classes_)
    return model, seconds, peers.normal_crps(y, *peers.catboost_normal(model, X))


def scored_rows(split, classifies):
    known = np.flatnonzero(np.isin(split.y_test, split.y) | (not classifies))[:4000]
    return split.X_test.iloc[known], split.y_test[known]


def one_and_many(calls, x):
    """Each call's milliseconds on one row, and seconds on all."""
    return {
        name: {"ms": 1000 * fastest(partial(call, x[:1]), 30), "s": timed(call, x)[1]}
        for name, call in calls.items()
    }


def fitting(options):
    """The time limit doubles from an eighth of CatBoost's time, until dubio scores as well."""
    cases = [(shape, rows) for rows in (500, ROWS) for shape in chosen(SHAPES, options)]
    cases = [(shape, rows) for shape, rows in cases if rows >= 30 * SHAPES[shape][1]]
    rows = {}
    for case in cases + [(shape, MANY) for shape in chosen(["10 columns", "2 classes"], options)]:
        (_, peer_seconds, goal), (_, seconds, score) = boosted(*case), fitted(*case)
        limit, equal = peer_seconds / 8, seconds if score <= goal else np.nan
        while limit < seconds:
            _, spent, reached = fitted(*case, time_limit=limit)
            if reached <= goal:
                equal = spent
                break
            limit *= 2
        rows[case] = {"score": score, "catboost": goal, "s": seconds, "catboost s": peer_seconds}
        rows[case] |= {"equal s": equal, "speed-up": peer_seconds / equal}
    print("speed-up where it is matched:", geometric_mean(report(rows)["speed-up"].dropna()))


def estimators(options):
    for shape in chosen(SHAPES, options):
        model, peer, X = fitted(shape, ROWS)[0], boosted(shape, ROWS)[0], table(shape).X_test
        core, encoded = model.fitted_.core, model.fitted_.encoder.encode(model.read_cells(X))
        with tempfile.TemporaryDirectory() as folder:
            dubio.export_onnx(model, Path(folder, "model.onnx"))
            session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

        def onnx(X, session=session):
            for part in np.array_split(X.to_numpy(), len(X) // 256 + 1):
                session.run(None, {"input": part})

        classifies, compact = SHAPES[shape][1], model.compact(table(shape).X)
        calls = {
            "catboost": peer.predict_proba if classifies else peer.predict,
            "forward pass": lambda X, core=core, x=encoded: [
                core.predict(Rows(rows)) for rows in x[: len(X)].split(2048)
            ],
            "predict": model.predict,
            "interval or set": model.predict_set if classifies else model.predict_interval,
            "novelty": model.novelty,
            "predict_frame": model.predict_frame,
            "ONNX": onnx,
            "compact": compact.predict_set if classifies else compact.predict_interval,
        }
        print(shape)
        report(one_and_many(calls, X))


def methods(options):
    """Fits are on 500 rows, or 3,000 for 100 classes. Predictions are of one and of 4,000."""
    for shape in chosen(SHAPES, options):
        X, classifies, rows = table(shape).X_test[:4000], SHAPES[shape][1], {}
        for method in METHODS:
            model, seconds, score = fitted(shape, ROWS if classifies > 2 else 500, method)
            ask = model.predict_set if classifies else model.predict_interval
            times = one_and_many({"": ask}, X)[""]
            rows[shape, method] = {"score": score, "fit s": seconds} | times
        report(rows)


def commands(options):
    """CSV in and out, with start-up. The peer is a three-line script around CatBoost."""
    rows = {}
    for shape in chosen(SHAPES, options):
        split, kind = table(shape), "Probability" if SHAPES[shape][1] else "RMSEWithUncertainty"
        with tempfile.TemporaryDirectory() as name:
            model, peer, data, out = (Path(name, part) for part in ("m", "p", "in.csv", "out.csv"))
            boosted(shape, ROWS)[0].save_model(peer)
            write_batches(data, [split.X.assign(y=split.y)])
            task = "classification" if SHAPES[shape][1] else "regression"
            row = rows[shape] = {
                "fit": command("fit", data, "-t", "y", "--task", task, "-o", model)["s"]
            }
            for size in (1, MANY):
                write_batches(data, [split.X_test[:size]])
                script = [sys.executable, "-c", CATBOOST_COMMAND, peer, data, out, kind]
                row[f"predict {size}"] = command("predict", model, data, "-o", out)["s"]
                row[f"catboost {size}"] = timed(subprocess.run, script, check=True)[1]
            known = np.isin(split.y_test, split.y) | (not SHAPES[shape][1])
            write_batches(data, [split.X_test.assign(y=split.y_test)[known]])
            row["evaluate"] = command("evaluate", model, data)["s"]
    report(rows)


def networks(options):
    """Each is beside its floor: as many plain forward passes, or steps, as it has networks."""
    for shape in chosen(SHAPES, options):
        print(shape)
        report(network_times(table(shape), *SHAPES[shape]))


def network_times(split, columns, classes):
    x, x_test = (torch.tensor(X.to_numpy(), dtype=torch.float32) for X in (split.X, split.X_test))
    y = torch.tensor(split.y) if classes else torch.tensor(split.y).float()
    likelihood = likelihoods.Categorical() if classes else likelihoods.Normal("predicted")
    loader = list(zip(x.split(256), y.split(256), strict=True))

    def build(*between):
        first = [nn.Linear(columns, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        return nn.Sequential(*first, *between, nn.Linear(64, classes or 2))

    def bare_loop(network):
        optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
        for rows in torch.randint(len(x), (500, 128)):
            output = network(x[rows])
            if classes:
                loss = nn.functional.cross_entropy(output, y[rows])
            else:
                loss = nn.functional.gaussian_nll_loss(output[:, 0], y[rows], output[:, 1].exp())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def trained(model):
        dubio.fit(model, x, y, steps=500, checks=5)
        return model

    plain = build()
    makers = {
        "Model": lambda: trained(dubio.Model(plain, likelihood)),
        "ensemble of 10": lambda: trained(dubio.ensemble(build, likelihood)),
        "mc_dropout, 30 draws": lambda: trained(dubio.mc_dropout(build(nn.Dropout()), likelihood)),
        "variational, 100 draws": lambda: trained(
            dubio.Model(dubio.nn.variational(build()), likelihood)
        ),
        "laplace": lambda: dubio.laplace(plain, likelihood, loader),
        "Mahalanobis": lambda: dubio.Mahalanobis(plain).fit(loader),
    }
    seconds, calls = {"bare": timed(bare_loop, build())[1]}, {"bare": torch.no_grad()(plain)}
    for name, make in makers.items():
        model, seconds[name] = timed(make)
        calls[name] = getattr(model, "score", lambda x, model=model: model.predict(x).epistemic)
    return {
        name: {"fit s": seconds[name]} | row for name, row in one_and_many(calls, x_test).items()
    }


if __name__ == "__main__":
    dubio.Regressor().fit(np.eye(5), np.arange(5))  # Imports are not part of any timing.
    run([fitting, estimators, commands, methods, networks])
