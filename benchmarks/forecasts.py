"""Rows later than training, with and without updates, beside LightGBM and MAPIE."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from datasets import Split
from harness import chosen, fastest, mean_of, progress, report, run, timed
from lightgbm import LGBMRegressor
from mapie.regression import TimeSeriesRegressor
from mapie.subsample import BlockBootstrap

import dubio
from dubio import metrics

LEVELS = (0.8, 0.9, 0.95)
ACI_STEPS = (0.005, 0.02, 0.05)


@dataclass
class Dated:
    """Rows in order of their `times`, which only the peers are given apart from `X`."""

    X: pd.DataFrame
    y: np.ndarray
    times: pd.Series

    @classmethod
    def of(cls, table, target, times):
        table = table[table[target].notna()]
        times = pd.to_datetime(times)[table.index].sort_values(kind="stable")
        table = table.loc[times.index].reset_index(drop=True)
        return cls(
            table.drop(columns=target), table[target].to_numpy(float), times.reset_index(drop=True)
        )

    def first(self, share):
        """Up to a new day."""
        days = self.times.dt.floor("D")
        n_rows = int((days < days.iloc[int(share * len(days))]).sum())
        return type(self)(self.X[:n_rows], self.y[:n_rows], self.times[:n_rows])

    def days_from(self, start):
        days = self.times[start:].dt.floor("D")
        return [rows + start for rows in days.groupby(days.to_numpy()).indices.values()]

    def with_calendar(self):
        parts = ("year", "month", "day", "day_of_year", "day_of_week", "hour")
        X = self.X.select_dtypes(exclude="datetime").drop(
            columns=["No", "instant"], errors="ignore"
        )
        text = X.select_dtypes(exclude="number")
        X = X.assign(**{name: pd.factorize(text[name])[0] for name in text})
        return np.c_[
            X.to_numpy(float), np.transpose([getattr(self.times.dt, own) for own in parts])
        ]


def dated(data, name):
    if name == "bike_hour":
        table = dubio.read_table(data / "time/bike_hour.csv.gz").drop(
            columns=["casual", "registered"]
        )
        return Dated.of(table, "cnt", table["dteday"] + pd.to_timedelta(table["hr"], "h"))
    if name == "beijing_pm25":
        table = dubio.read_table(data / "time/beijing_pm25.csv.gz")
        return Dated.of(table, "pm2.5", table[["year", "month", "day", "hour"]])
    if name == "ETTh1":
        table = dubio.read_table(data / "time/ETTh1.csv.gz")
        return Dated.of(table, "OT", table["date"])
    if name == "co2":
        table = dubio.read_table(data / "tables/co2.csv")
        return Dated.of(table, "co2", table["date"])
    if name == "seoul":
        table = dubio.read_table(data / "untidy/SeoulBikeData.csv")
        return Dated.of(table, "y", table["Date"] + pd.to_timedelta(table["Hour"], "h"))
    if name == "air_quality":
        table = dubio.read_table(data / "untidy/AirQualityUCI.csv").replace(-200, np.nan)
        return Dated.of(table, "C6H6(GT)", table["Date"] + pd.to_timedelta(table["Time"], "h"))
    table = dubio.read_table(data / "untidy/norway_new_car_sales_by_model.csv")
    return Dated.of(table, "Quantity", table[["Year", "Month"]].assign(day=1))


def tables(options):
    names = ["bike_hour", "beijing_pm25", "ETTh1", "co2", "seoul", "air_quality", "norway_cars"]
    for name in chosen(names, options):
        table = dated(options.data, name)
        yield name, table.first(0.7) if options.validation else table


def lightgbm_scores(table, start):
    """Split conformal on the last quarter of the training rows, and ACI at its best step."""
    X, y, n_fit = table.with_calendar(), table.y, int(0.75 * start)
    means = LGBMRegressor(verbose=-1).fit(X[:n_fit], y[:n_fit]).predict(X)
    errors = abs(y - means)

    def score(radii):
        return metrics.interval_score(
            y[start:], np.c_[means[start:] - radii, means[start:] + radii]
        )

    def adaptive(step):
        alpha, radii = 0.1, []
        for rows in table.days_from(start):
            # Its infinite intervals are cut to the largest error so far, which flatters it.
            radius = np.quantile(errors[n_fit : rows[0]], np.clip(1 - alpha, 0, 1))
            alpha += step * (0.1 - np.mean(errors[rows] > radius))
            radii += [radius] * len(rows)
        return score(np.array(radii))

    return score(np.quantile(errors[n_fit:start], 0.9)), min(map(adaptive, ACI_STEPS))


def enbpi_score(table, start):
    X, y = np.nan_to_num(table.with_calendar(), nan=-200), table.y
    warnings.filterwarnings("ignore", module="mapie")
    blocks = BlockBootstrap(n_resamplings=20, n_blocks=10, overlapping=False, random_state=0)
    model = TimeSeriesRegressor(LGBMRegressor(verbose=-1), "enbpi", blocks, agg_function="mean")
    model.fit(X[:start], y[:start])
    intervals = []
    for rows in table.days_from(start):
        intervals.append(model.predict(X[rows], ensemble=True, confidence_level=0.9)[1][..., 0])
        model.update(X[rows], y[rows], ensemble=True)
    return metrics.interval_score(y[start:], np.concatenate(intervals))


def with_updates(model, table, start):
    """Each day's intervals at every level, `[levels, N, 2]`, before its outcomes are given."""
    found = []
    for rows in table.days_from(start):
        X = table.X.iloc[rows]
        found.append([model.predict_interval(X, level) for level in LEVELS])
        model.update(X, table.y[rows])
    return np.concatenate(found, 1)


def numbers(options):
    rows = {}
    for name, table in tables(options):
        past = table.first(0.7)
        start = len(past.y)
        model, y = dubio.Regressor().fit(past.X, past.y), table.y[start:]
        fixed = model.predict_interval(table.X[start:])
        updated = with_updates(model, table, start)
        split, aci = lightgbm_scores(table, start)
        score = metrics.interval_score(y, updated[1])
        rows[name] = {
            "No updates, over split conformal": metrics.interval_score(y, fixed) / split,
            "No updates, 90% covers": metrics.coverage(y, fixed),
            "Updated, over ACI": score / aci,
            "Updated, over EnbPI": score / enbpi_score(table, start),
        }
        for level, own in zip(LEVELS, updated, strict=True):
            rows[name][f"Updated, {level:.0%} covers"] = metrics.coverage(y, own)
        progress(name, rows[name])
    report(rows, "Table", geometric=[column for column in rows[name] if ", over" in column])


def bike(options):
    """Fitted on 2011, the mean hourly rentals of March to May."""
    table = dated(options.data, "bike_hour")
    is_past, is_spring = table.times.dt.year == 2011, table.times.dt.month.isin([3, 4, 5])
    model = dubio.Regressor().fit(table.X[is_past], table.y[is_past])
    X, y = table.X[is_spring & ~is_past], table.y[is_spring & ~is_past]
    found = {"Mean in 2011": table.y[is_spring & is_past].mean(), "Mean in 2012": y.mean()}
    found |= {
        "Mean forecast": model.predict(X).mean(),
        "Share of novel rows": (model.novelty(X) > 0.95).mean(),
    }
    report({"Spring": found | {"90% covers": metrics.coverage(y, model.predict_interval(X))}})


def shifted_problem(seed, classifies):
    """Noise grows along one input, and new rows move along it and along a random direction."""
    rng = np.random.default_rng(seed)
    n_rows, width = rng.choice([500, 1500, 4000]), rng.integers(3, 9)
    weights, shift = rng.normal(size=(2, width)) / width**0.5, rng.normal(0, 0.3, width)
    shift[0] = rng.choice([-1, 1]) * rng.uniform(0.6, 1.3)

    def draw(n, centre, spread):
        X = rng.normal(centre, spread, (n, width))
        signal = 2 * X @ weights[0] + np.sin(2 * X @ weights[1])
        y = signal + np.exp(0.6 * X[:, 0]) * rng.normal(size=n)
        return X, y > 0 if classifies else y

    return Split(*draw(n_rows, 0, 1), *draw(2000, shift, 0.8))


def expectations(options):
    rows = {}
    for name, kind in (("accuracy", dubio.Classifier), ("rmse", dubio.Regressor)):
        found = []
        for seed in range(100, 120) if options.validation else range(20):
            split = shifted_problem(seed, kind is dubio.Classifier)
            model = kind().fit(split.X, split.y)
            middle, lower, upper = dubio.evaluate(model, split.X_test).scores.values()
            truth = dubio.evaluate(model, split.X_test, split.y_test).scores[name]
            error, held_out = abs(middle - truth), next(iter(model.held_out_.values()))[0]
            found.append(
                {
                    "Truth within the interval": lower <= truth <= upper,
                    "Nearer than the held-out score": error < abs(held_out - truth),
                    "Relative error": error / truth,
                    "The held-out score's": abs(held_out - truth) / truth,
                    "Relative width": (upper - lower) / truth,
                }
            )
        rows[name] = mean_of(found)
    report(rows)


def classes(options):
    rows = {}
    for name, target, day in (("elec2", "class", 48), ("noaa_weather", "target", 1)):
        X = pd.read_csv(options.data / "time" / f"{name}.csv.gz")
        X = X[: int(0.7 * len(X))] if options.validation else X
        y, start = X.pop(target).to_numpy(), int(0.7 * len(X))
        model = dubio.Classifier().fit(X[:start], y[:start])
        fixed = metrics.nll(y[start:], model.predict_dist(X[start:]))
        probs, sets = [], []
        for first in range(start, len(y), day):
            own = X[first : first + day]
            probs.append(model.predict_proba(own))
            sets.append([model.predict_set(own, level, per_class=False) for level in LEVELS])
            model.update(own, y[first : first + day])
        covered = np.concatenate(sets, 1)[:, np.arange(len(y) - start), y[start:]].mean(1)
        updated = -np.log(np.concatenate(probs)[np.arange(len(y) - start), y[start:]]).mean()
        rows[name] = {"Log loss": fixed, "With updates": updated}
        rows[name] |= {f"{level:.0%} covers": c for level, c in zip(LEVELS, covered, strict=True)}
    report(rows, "Table")


def shuffled(options):
    """A quarter of the rows, at random. It runs on any release, to compare them."""
    rows = {}
    for name, table in tables(options):
        order = np.random.RandomState(0).permutation(len(table.y))
        split = Split.at(table.X, table.y, order[: len(order) // 4])
        model, seconds = timed(dubio.Regressor().fit, split.X, split.y)
        rows[name] = {
            "CRPS": metrics.crps(split.y_test, model.predict_dist(split.X_test)),
            "Seconds": seconds,
        }
    report(rows)


def speed(options):
    rows = {}
    for name, table in tables(options):
        past = table.first(0.7)
        model = dubio.Regressor().fit(past.X, past.y)
        batches = [
            slice(first, first + 100) for first in range(len(past.y), len(past.y) + 600, 100)
        ]
        predicting = min(fastest(lambda: model.predict(table.X[own])) for own in batches)  # noqa: B023
        updating = min(timed(model.update, table.X[own], table.y[own])[1] for own in batches)
        rows[name] = {
            "Predicting, ms": 1e3 * predicting,
            "Updating, ms": 1e3 * updating,
            "Ratio": updating / predicting,
        }
    report(rows)


if __name__ == "__main__":
    run([numbers, bike, classes, shuffled, speed, expectations])
