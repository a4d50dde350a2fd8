"""Prediction on the business tables: the default model, its compact form, and CatBoost."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import peers
from harness import chosen, command, fastest, progress, report, run, timed

import dubio
from dubio import metrics

ROWS = 100_000
CATBOOST_SCRIPT = """
import sys, catboost, pandas
table = pandas.read_csv(sys.argv[2])
table.assign(pred=catboost.CatBoost().load_model(sys.argv[1]).predict(table)).to_csv(sys.argv[3])
"""


def business_tables(options):
    """Each with 100,000 rows drawn from its test rows."""
    for name in chosen(datasets.BUSINESS_NUMBERS | datasets.BUSINESS_CLASSES, options):
        split = datasets.business(options.data, name)
        split = split.validation() if options.validation else split
        kind = dubio.Classifier if name in datasets.BUSINESS_CLASSES else dubio.Regressor
        yield name, kind(), split, split.X_test.sample(ROWS, replace=True, random_state=0)


def regions_of(model):
    return model.predict_set if isinstance(model, dubio.Classifier) else model.predict_interval


def default(options):
    """It runs on any release. `tables` calls it on the one in --baseline."""
    for name, model, split, rows in business_tables(options):
        predict = regions_of(model.fit(split.X, split.y))
        predict(rows[:1000])
        print(json.dumps({name: timed(predict, rows)[1]}))


def baseline_seconds(options, name):
    if not options.baseline:
        return np.nan
    arguments = [sys.executable, __file__, "default", "--data", options.data, "--only", name]
    environment = os.environ | {"PYTHONPATH": str(options.baseline)}
    done = subprocess.run(arguments, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])[name]


def catboost_seconds(split, rows, classifies):
    """One classifier, or three quantile models. Filling the gaps in its text is not timed."""
    rows = peers.as_categories(rows)[0]
    if classifies:
        model = peers.catboost_classifier(split.X, split.y)
        return fastest(lambda: model.predict_proba(rows))
    models = peers.catboost_quantiles(split.X, split.y)
    return fastest(lambda: [model.predict(rows) for model in models])


def tables(options):
    found = {"Numbers": {}, "Classes": {}}
    for name, model, split, rows in business_tables(options):
        classifies = isinstance(model, dubio.Classifier)
        fitting = timed(model.fit, split.X, split.y)[1]
        compact, compacting = timed(model.compact, split.X)
        score = metrics.nll if classifies else metrics.crps
        scores = [score(split.y_test, own.predict_dist(split.X_test)) for own in (model, compact)]
        regions, classes = regions_of(compact), getattr(model, "classes_", None)
        smallest = {"per_class": False} if classifies else {}
        regions_of(model)(rows[:1000])
        seconds = timed(regions_of(model), rows)[1], fastest(lambda: regions(rows))  # noqa: B023
        row = found["Classes" if classifies else "Numbers"][name] = {
            "Default, seconds": seconds[0],
            "Speed-up over 0.1.0": baseline_seconds(options, name) / seconds[0],
            "Compact, seconds": seconds[1],
            "Speed-up over CatBoost": catboost_seconds(split, rows, classifies) / seconds[1],
            "Score over the original's": scores[1] / scores[0],
            "Compacting over fitting": compacting / fitting,
            "90% covers": metrics.coverage(
                split.y_test, regions(split.X_test, **smallest), classes=classes
            ),
        }
        progress(name, row)
    for heading, rows in found.items():
        if rows:
            report(rows, heading, geometric=list(row)[:-1], mean=["90% covers"])


def one_row(options):
    """In milliseconds, at ten columns."""
    import onnxruntime

    rows = {}
    for name, kind, classes in (
        ("An interval", dubio.Regressor, 0),
        ("A set", dubio.Classifier, 2),
    ):
        split = datasets.untuned(3000, 10, classes)
        model, row = kind().fit(split.X, split.y), split.X_test[:1]
        compact = model.compact(split.X)
        with tempfile.TemporaryDirectory() as folder:
            dubio.export_onnx(compact, Path(folder, "graph.onnx"))
            session = onnxruntime.InferenceSession(Path(folder, "graph.onnx"))
        inputs = {"input": row.to_numpy()}
        trees = peers.catboost_classifier if classes else peers.catboost_regressor
        works = {
            "One CatBoost model": partial(trees(split.X, split.y).predict, row),
            "Default": lambda: regions_of(model)(row),  # noqa: B023
            "Compact": lambda: regions_of(compact)(row),  # noqa: B023
            "Compact, through ONNX": lambda: session.run(None, inputs),  # noqa: B023
        }
        rows[name] = {
            key: 1e3 * np.median([timed(work)[1] for _ in range(500)])
            for key, work in works.items()
        }
    report(rows)


def commands(options):
    """`dubio predict` from CSV to CSV, in seconds, beside its imports or a CatBoost script."""

    def python(*arguments):
        return subprocess.run([sys.executable, "-c", *map(str, arguments)], check=True)

    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        model, trees, new, out = (
            Path(folder, name) for name in ("model", "trees", "new.csv", "out.csv")
        )
        for n_rows, n_columns in ((1, 10), (ROWS, 500)):
            split = datasets.untuned(3000, n_columns, test_rows=n_rows)
            dubio.Regressor().fit(split.X, split.y).save(model)
            split.X_test.to_csv(new, index=False)
            repeats = 5 if n_rows == 1 else 1
            own = min(command("predict", model, new, "-o", out)["Seconds"] for _ in range(repeats))
            if n_rows == 1:
                other = fastest(lambda: python("import torch, pandas"), repeats)
            else:
                peers.catboost_quantiles(split.X, split.y, levels=[0.5])[0].save_model(trees)
                other = timed(python, CATBOOST_SCRIPT, trees, new, out)[1]
            rows[f"{n_rows:,} by {n_columns}"] = {
                "Seconds": own,
                "Beside it": other,
                "Ratio": own / other,
            }
    report(rows, "Rows by columns")


if __name__ == "__main__":
    run([tables, one_row, commands, default])
