"""Intervals for sums of rows: generated problems, real tables by category, and days of bikes."""

import datasets
import numpy as np
import pandas as pd
from forecasts import dated
from harness import chosen, mean_of, report, run
from scipy import stats

import dubio

NEW_ROWS = 3000
PROBLEMS = 200


def problem(seed, n_rows):
    """Half are linear with even noise. The rest bend, under noise that grows or is skewed."""
    rng = np.random.default_rng(seed)
    width = rng.integers(2, 11)
    weights = rng.normal(size=(3, width)) / width**0.5
    X = rng.normal(size=(n_rows + NEW_ROWS, width))
    y, noise = 5 + X @ weights[0], rng.uniform(0.3, 1.5) * rng.normal(size=len(X))
    if seed % 2:
        y += np.sin(2 * X @ weights[1]) + (X[:, 0] > 0.5) * X[:, 1]
        noise = noise * np.exp(X @ weights[2] / 2) if seed % 4 == 1 else np.exp(noise / 1.5)
    return X[:n_rows], (y + noise)[:n_rows], X[n_rows:], (y + noise)[n_rows:]


def linear_width(X, y, new):
    """Of Bayesian linear regression's 90% interval for the total, under a flat prior."""
    design, total = np.c_[X, np.ones(len(X))], np.append(new.sum(0), len(new))
    degrees = len(X) - design.shape[1]
    noise = np.linalg.lstsq(design, y)[1][0] / degrees
    variance = noise * (len(new) + total @ np.linalg.solve(design.T @ design, total))
    return 2 * stats.t.ppf(0.95, degrees) * variance**0.5


def covered(totals, truth):
    return float(np.mean((totals.lower <= truth) & (truth <= totals.upper)))


def generated(options):
    """Also the totals of the two halves that the first input splits the new rows into."""
    rows = {}
    for n_rows in map(int, chosen(["200", "5000"], options)):
        found = []
        for seed in range(1000, 1040) if options.validation else range(PROBLEMS):
            X, y, new, outcomes = problem(seed, n_rows)
            model, is_high = dubio.Regressor().fit(X, y), new[:, 0] > 0
            whole, halves = model.predict_total(new), model.predict_total(new, by=is_high)
            width = (whole.upper - whole.lower).item() / linear_width(X, y, new)
            found.append(
                {
                    "Total covered": covered(whole, outcomes.sum()),
                    "Halves covered": covered(halves, np.bincount(is_high, outcomes)),
                    "Usual width": np.nan if seed % 2 else width,
                }
            )
        widest = np.nanmax([own["Usual width"] for own in found])
        rows[n_rows] = {"Problems": len(found), **mean_of(found), "Widest": widest}
    report(rows, "Training rows")


def categories(options):
    """Totals of the test rows for each value of every column that has up to 30 values."""
    rows = {}
    for name in chosen(datasets.BUSINESS_NUMBERS | datasets.BUSINESS_CLASSES, options):
        split = datasets.business(options.data, name)
        split = split.validation() if options.validation else split
        classifies = name in datasets.BUSINESS_CLASSES
        model = (dubio.Classifier if classifies else dubio.Regressor)().fit(split.X, split.y)
        outcomes = pd.DataFrame(
            split.y_test[:, None] == model.classes_ if classifies else split.y_test
        )
        totals, truths = [], []
        for column in split.X_test.columns[split.X_test.nunique() <= 30][:12]:
            keys = split.X_test[column].to_numpy()
            totals.append(model.predict_total(split.X_test, by=column).reset_index(drop=True))
            truths.append(outcomes.groupby(keys, dropna=False).sum().to_numpy().ravel())
        if totals:
            totals = pd.concat(totals)
            rows[name] = {
                "Totals": len(totals),
                "90% covers": covered(totals, np.concatenate(truths)),
            }
    report(rows, "Table", mean=["90% covers"])


def days(options):
    """Daily totals on the last 30% of the days, with no updates and with one each day."""
    rows = {}
    for name in chosen(["bike_hour", "beijing_pm25", "ETTh1", "air_quality"], options):
        table = dated(options.data, name)
        table = table.first(0.7) if options.validation else table
        past = table.first(0.7)
        start, model = len(past.y), dubio.Regressor().fit(past.X, past.y)
        each = table.days_from(start)
        truth = np.array([table.y[own].sum() for own in each])
        fixed = model.predict_total(table.X[start:], by=table.times[start:].dt.floor("D"))
        updated = []
        for own in each:
            updated.append(model.predict_total(table.X.iloc[own]))
            model.update(table.X.iloc[own], table.y[own])
        rows[name] = {}
        for kind, totals in (("No updates", fixed), ("Updated", pd.concat(updated))):
            rows[name][f"{kind}, 90% covers"] = covered(totals, truth)
            rows[name][f"{kind}, relative width"] = (
                totals.upper - totals.lower
            ).mean() / truth.mean()
    report(rows, "Table")


if __name__ == "__main__":
    run([generated, categories, days])
