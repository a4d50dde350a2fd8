"""Fitting and predicting through each interface, on data that no default was tuned to."""

import copy
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import peers
import torch
from harness import chosen, command, fastest, progress, report, run, timed
from sklearn.metrics import log_loss
from torch import nn

import dubio
from dubio import likelihoods, metrics
from dubio.files.writing import write_batches
from dubio.tabular.methods import METHODS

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
    """Each call's milliseconds on one row, and its seconds on all."""
    one = {name: 1000 * fastest(partial(call, x[:1]), 30) for name, call in calls.items()}
    return {
        "One row, ms": one,
        f"{len(x):,} rows, s": {n: timed(c, x)[1] for n, c in calls.items()},
    }


def report_by_shape(measure, options):
    """`measure(shape)` gives `{quantity: {row: value}}`. Each quantity gets a table."""
    tables = defaultdict(lambda: defaultdict(dict))
    for shape in chosen(SHAPES, options):
        for quantity, values in measure(shape).items():
            progress(f"{shape}, {quantity}", values)
            for row, value in values.items():
                tables[quantity][row][shape] = value
    for quantity, rows in tables.items():
        report(rows, quantity)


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
        name = "{}, {:,} rows".format(*case)
        rows[name] = {
            "Score": score,
            "CatBoost's": goal,
            "Seconds": seconds,
            "CatBoost's seconds": peer_seconds,
            "Seconds to its score": equal,
            "Speed-up": peer_seconds / equal,
        }
        progress(name, rows[name])
    report(rows, "Table", geometric=["Speed-up"])


def estimators(options):
    report_by_shape(estimator_times, options)


def estimator_times(shape):
    split, classifies = table(shape), SHAPES[shape][1]
    model, peer = fitted(shape, ROWS)[0], boosted(shape, ROWS)[0]
    compact = model.compact(split.X)
    calls = {
        "CatBoost": peer.predict_proba if classifies else peer.predict,
        "`predict`": model.predict,
        "Intervals or sets": model.predict_set if classifies else model.predict_interval,
        "`novelty`": model.novelty,
        "`predict_frame`": model.predict_frame,
        "`predict_total`": model.predict_total,
        "Compact: intervals or sets": compact.predict_set
        if classifies
        else compact.predict_interval,
        "Compact: `predict_frame`": compact.predict_frame,
        "Compact: ONNX": served(compact),
    }
    times = one_and_many(calls, split.X_test)
    X, y = (part[:1000] for part in scored_rows(split, classifies))
    others = {
        "`predict_frame`": timed(model.predict_frame, X)[1],
        "`evaluate`": timed(dubio.evaluate, model, X, y)[1],
        "`update`": timed(copy.copy(model).update, X, y)[1],
        "`calibrate`": timed(copy.copy(model).calibrate, X, y)[1],
        "`explain`, ten of the rows": timed(model.explain, X[:10])[1],
    }
    return times | {"1,000 rows, s": others}


def served(model):
    with tempfile.TemporaryDirectory() as folder:
        dubio.export_onnx(model, Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

    def answer(X):
        for part in np.array_split(X.to_numpy(), len(X) // 1024 + 1):
            session.run(None, {"input": part})

    return answer


def methods(options):
    """Fits are on 500 rows, or 3,000 for 100 classes."""
    report_by_shape(method_times, options)


def method_times(shape):
    classifies = SHAPES[shape][1]
    fits = {method: fitted(shape, ROWS if classifies > 2 else 500, method) for method in METHODS}
    name = "predict_set" if classifies else "predict_interval"
    calls = {method: getattr(own[0], name) for method, own in fits.items()}
    return {
        "Score": {method: own[2] for method, own in fits.items()},
        "Fit, s": {method: own[1] for method, own in fits.items()},
        **one_and_many(calls, table(shape).X_test[:4000]),
    }


def commands(options):
    """CSV in and out, with start-up. The peer is a three-line script around CatBoost."""
    report_by_shape(command_times, options)


def command_times(shape):
    split, classifies = table(shape), SHAPES[shape][1]
    kind = "Probability" if classifies else "RMSEWithUncertainty"
    task = "classification" if classifies else "regression"
    with tempfile.TemporaryDirectory() as name:
        model, small, peer = (Path(name, part) for part in ("model", "small", "trees"))
        data, out = Path(name, "in.csv"), Path(name, "out.csv")
        boosted(shape, ROWS)[0].save_model(peer)
        write_batches(data, [split.X.assign(y=split.y)])
        found = {
            "`fit`": command("fit", data, "-t", "y", "--task", task, "-o", model)["Seconds"],
            "`compact`": command("compact", model, data, "-o", small)["Seconds"],
            "`info`": command("info", model)["Seconds"],
        }
        for label, size in {"one row": 1, f"{MANY:,} rows": MANY}.items():
            write_batches(data, [split.X_test[:size]])
            script = [sys.executable, "-c", CATBOOST_COMMAND, peer, data, out, kind]
            found[f"CatBoost, {label}"] = timed(subprocess.run, script, check=True)[1]
            found[f"`predict`, {label}"] = command("predict", model, data, "-o", out)["Seconds"]
        known = np.isin(split.y_test, split.y) | (not classifies)
        write_batches(data, [split.X_test.assign(y=split.y_test)[known]])
        found[f"`evaluate`, {label}"] = command("evaluate", model, data)["Seconds"]
    return {"Seconds": found}


def networks(options):
    """Each is beside its floor: as many plain forward passes, or steps, as it has networks."""
    report_by_shape(lambda shape: network_times(table(shape), *SHAPES[shape]), options)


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
        "Detector": lambda: dubio.Detector(plain).fit(loader),
        "Mahalanobis": lambda: dubio.Mahalanobis(plain).fit(loader),
    }
    seconds, calls = (
        {"The bare network": timed(bare_loop, build())[1]},
        {"The bare network": torch.no_grad()(plain)},
    )
    for name, make in makers.items():
        model, seconds[name] = timed(make)
        calls[name] = getattr(model, "score", lambda x, model=model: model.predict(x).epistemic)
    return {"Fit, s": seconds, **one_and_many(calls, x_test)}


if __name__ == "__main__":
    dubio.Regressor().fit(np.eye(5), np.arange(5))  # Imports are not part of any timing.
    run([fitting, estimators, commands, methods, networks])
