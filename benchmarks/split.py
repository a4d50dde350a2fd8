"""Is the split right? Problems with known noise, and real tables with a region cut out."""

from operator import attrgetter

import datasets
import numpy as np
import pandas as pd
import peers
from harness import chosen, geometric_mean, mean_of, report, run
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.model_selection import train_test_split

import dubio
from dubio import metrics
from dubio.tabular.methods import METHODS

CUTS = {"concrete": "x0", "power": "x0", "energy": "x0", "boston": "x5", "yacht": "x5"}


def truth(X):
    return np.sin(2 * X[:, 0]) + 0.3 * X[:, 0] + 0.5 * np.cos(X[:, 1])


def noise(X):
    return 0.1 + 0.05 * (X[:, 0] + 3)


def uniform_rows(rng, n, gap=0.0):
    X = rng.uniform(-3, 3, (3 * n, 2))
    return X[abs(X[:, 0]) > gap][:n]


def strange_rows(rng, X):
    """Rows in the gap, and rows beyond the range."""
    in_gap = rng.uniform(-0.4, 0.4, len(X))
    beyond = rng.choice([-1, 1], len(X)) * rng.uniform(3.5, 5, len(X))
    return np.c_[in_gap, X[:, 1]], np.c_[beyond, X[:, 1]]


def by_method(kind, method, X, y, seed):
    if method == "compact":
        return kind(random_state=seed).fit(X, y).compact(X)
    return kind(method, random_state=seed).fit(X, y)


def fitted(method, X, y, seed):
    """A function from rows to their mean, aleatoric std and epistemic std."""
    if method == "catboost":
        model = peers.catboost_regressor(
            pd.DataFrame(X), y, posterior_sampling=True, random_seed=seed
        )
        return lambda X: (lambda p: (p[:, 0], p[:, 2] ** 0.5, p[:, 1] ** 0.5))(
            model.virtual_ensembles_predict(X, "TotalUncertainty")
        )
    model = by_method(dubio.Regressor, method, X, y, seed)
    return lambda X: (lambda p: (p.mean, p.aleatoric_std, p.epistemic_std))(model.predict_dist(X))


def trial(method, seed):
    rng = np.random.default_rng(seed)

    def fit(n, scale=1, gap=0.0):
        X = uniform_rows(rng, n, gap)
        return fitted(method, X, rng.normal(truth(X), scale * noise(X)), seed)

    X, among = uniform_rows(rng, 1000), uniform_rows(rng, 1000, 0.8)
    many = fit(5000)(X)
    noisier = fit(5000, 2)(X)
    few = fit(100)(X)
    more = fit(1600)(X)
    gapped = fit(1000, gap=0.8)
    in_gap, beyond = strange_rows(rng, X)
    mean, _, usual = gapped(among)
    return {
        "Error of the noise": np.mean(abs(many[1] / noise(X) - 1)),
        "Noise doubled": noisier[1].mean() / many[1].mean(),
        "Epistemic falls": few[2].mean() / more[2].mean(),
        "Aleatoric moves": more[1].mean() / few[1].mean() - 1,
        "In a gap": gapped(in_gap)[2].mean() / usual.mean(),
        "Beyond the range": gapped(beyond)[2].mean() / usual.mean(),
        "Holds the truth": np.mean(abs(mean - truth(among)) < 2 * usual),
    }


def over_seeds(trial, options):
    """Five seeds for the default method, and one for the others."""
    rows = {}
    for method in chosen([*METHODS, "compact", "catboost"], options):
        seeds = range(5 if method == "ensemble" else 1)
        rows[method] = mean_of([trial(method, seed) for seed in seeds])
    report(rows, "Method")


def generated(options):
    over_seeds(trial, options)


def chances(X):
    """Three classes' probabilities."""
    return softmax(2 * np.c_[truth(X), -truth(X), X[:, 1] / 3], axis=1)


def class_trial(method, seed):
    rng = np.random.default_rng(seed)

    def fit(n, gap=0.0):
        """A function from rows to their aleatoric and epistemic nats."""
        X = uniform_rows(rng, n, gap)
        y = rng.multinomial(1, chances(X)).argmax(1)
        if method == "catboost":
            model = peers.catboost_classifier(pd.DataFrame(X), y, posterior_sampling=True)
            return lambda X: (
                np.diff(model.virtual_ensembles_predict(X, "TotalUncertainty"), prepend=0).T
            )
        model = by_method(dubio.Classifier, method, X, y, seed)
        return lambda X: attrgetter("aleatoric", "epistemic")(model.predict_dist(X))

    X, among = uniform_rows(rng, 1000), uniform_rows(rng, 1000, 0.8)
    many, few, more, gapped = fit(5000)(X), fit(100)(X), fit(1600)(X), fit(1000, 0.8)
    in_gap, beyond = strange_rows(rng, X)
    usual = gapped(among)[1].mean()
    return {
        "Error of the noise": np.mean(abs(many[0] - entropy(chances(X), axis=1))),
        "Epistemic falls": few[1].mean() / more[1].mean(),
        "Aleatoric moves": more[0].mean() / few[0].mean() - 1,
        "In a gap": gapped(in_gap)[1].mean() / usual,
        "Beyond the range": gapped(beyond)[1].mean() / usual,
    }


def classes(options):
    over_seeds(class_trial, options)


def conformalised(fit, normal, X, y, X_test):
    X_fit, X_cal, y_fit, y_cal = train_test_split(X, y, test_size=0.2, random_state=0)
    model = fit(X_fit, y_fit)
    mean, std = normal(model, X_cal)
    reach = np.sort(abs(y_cal - mean) / std)[int(np.ceil(0.9 * (len(y_cal) + 1))) - 1]
    mean, std = normal(model, X_test)
    return np.c_[mean - reach * std, mean + reach * std]


def cut(options, name):
    """A table whose test rows are the top fifth of an important column."""
    split = datasets.uci(options.data, name, [0])[0]
    top = (split.X[CUTS[name]] > split.X[CUTS[name]].quantile(0.8)).to_numpy()
    return datasets.Split(split.X[~top][:2000], split.y[~top][:2000], split.X[top], split.y[top])


def withheld(options):
    """90% intervals on the rows cut out. dubio's are over five seeds."""
    rows = {}
    for name in chosen(CUTS, options):
        split = cut(options, name)
        data, y = (split.X, split.y, split.X_test), split.y_test
        found = {
            "dubio": [
                dubio.Regressor(random_state=s).fit(*data[:2]).predict_interval(data[2])
                for s in range(5)
            ],
            "CatBoost": [conformalised(peers.catboost_regressor, peers.catboost_normal, *data)],
            "NGBoost": [conformalised(peers.ngboost_regressor, peers.ngboost_normal, *data)],
        }
        rows[name] = {
            f"{who}, {label}": np.mean([metric(y, intervals) for intervals in runs])
            for label, metric in {
                "covers": metrics.coverage,
                "score": metrics.interval_score,
            }.items()
            for who, runs in found.items()
        }
    report(rows)


def withheld_split(options):
    """How often mean +- 1.645 std holds those rows' outcomes, and how far epistemic std rises."""
    rows = {}
    for method in chosen([*METHODS, "catboost"], options):
        covers, rises = {}, []
        for name in CUTS:
            split = cut(options, name)
            predict = fitted(method, split.X.to_numpy(), split.y, 0)
            mean, aleatoric, epistemic = predict(split.X_test.to_numpy())
            covers[name] = np.mean(
                abs(mean - split.y_test) < 1.645 * np.hypot(aleatoric, epistemic)
            )
            rises.append(epistemic.mean() / predict(split.X.to_numpy())[2].mean())
        rows[method] = covers | {"Epistemic rises": geometric_mean(rises)}
    report(rows)


def added_noise(options):
    """Known noise is added to energy, which has almost none of its own."""
    split, rows = datasets.uci(options.data, "energy", [0])[0], {}
    X, rng = split.X.to_numpy(), np.random.default_rng(0)
    for method in chosen([*METHODS, "catboost"], options):
        found = fitted(method, X, rng.normal(split.y, 3), 0)(split.X_test.to_numpy())
        rows[method] = {
            "Aleatoric std": found[1].mean(),
            "Epistemic std": found[2].mean(),
            "RMSE from the true values": np.std(found[0] - split.y_test),
        }
    report(rows)


if __name__ == "__main__":
    run([generated, classes, withheld, withheld_split, added_noise])
