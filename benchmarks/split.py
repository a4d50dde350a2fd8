"""Is the split right? Problems with known noise, and real tables with a region cut out."""

import datasets
import numpy as np
import pandas as pd
import peers
from harness import chosen, mean_of, report, run
from sklearn.model_selection import train_test_split

import dubio
from dubio import metrics
from dubio.tabular.methods import METHODS

CUTS = {"concrete": "x0", "power": "x0", "energy": "x0", "boston": "x5", "yacht": "x5"}


def truth(X):
    return np.sin(2 * X[:, 0]) + 0.3 * X[:, 0] + 0.5 * np.cos(X[:, 1])


def noise(X):
    return 0.1 + 0.05 * (X[:, 0] + 3)


def fitted(method, X, y, seed):
    """A function from rows to their mean, aleatoric std and epistemic std."""
    if method == "catboost":
        model = peers.catboost_regressor(
            pd.DataFrame(X), y, posterior_sampling=True, random_seed=seed
        )
        return lambda X: (lambda p: (p[:, 0], p[:, 2] ** 0.5, p[:, 1] ** 0.5))(
            model.virtual_ensembles_predict(X, "TotalUncertainty")
        )
    model = dubio.Regressor(method, random_state=seed).fit(X, y)
    return lambda X: (lambda p: (p.mean, p.aleatoric_std, p.epistemic_std))(model.predict_dist(X))


def trial(method, seed):
    rng = np.random.default_rng(seed)

    def rows(n, gap=0.0):
        X = rng.uniform(-3, 3, (3 * n, 2))
        return X[abs(X[:, 0]) > gap][:n]

    def fit(n, scale=1, gap=0.0):
        X = rows(n, gap)
        return fitted(method, X, rng.normal(truth(X), scale * noise(X)), seed)

    X, among = rows(1000), rows(1000, 0.8)
    many, noisier, few, more, cut = (
        fit(5000)(X),
        fit(5000, 2)(X),
        fit(100)(X),
        fit(1600)(X),
        fit(1000, gap=0.8),
    )
    in_gap = np.c_[rng.uniform(-0.4, 0.4, 1000), X[:, 1]]
    beyond = np.c_[rng.choice([-1, 1], 1000) * rng.uniform(3.5, 5, 1000), X[:, 1]]
    mean, _, usual = cut(among)
    return {
        "noise error": np.mean(abs(many[1] / noise(X) - 1)),
        "noise doubled": noisier[1].mean() / many[1].mean(),
        "epistemic falls": few[2].mean() / more[2].mean(),
        "aleatoric moves": more[1].mean() / few[1].mean() - 1,
        "gap": cut(in_gap)[2].mean() / usual.mean(),
        "beyond": cut(beyond)[2].mean() / usual.mean(),
        "holds truth": np.mean(abs(mean - truth(among)) < 2 * usual),
    }


def generated(options):
    """Five seeds for the default method, and one for the others."""
    methods = chosen([*METHODS, "catboost"], options)
    report(
        {
            m: mean_of([trial(m, seed) for seed in range(5 if m == "ensemble" else 1)])
            for m in methods
        }
    )


def conformalised(fit, normal, X, y, X_test):
    X_fit, X_cal, y_fit, y_cal = train_test_split(X, y, test_size=0.2, random_state=0)
    model = fit(X_fit, y_fit)
    mean, std = normal(model, X_cal)
    reach = np.sort(abs(y_cal - mean) / std)[int(np.ceil(0.9 * (len(y_cal) + 1))) - 1]
    mean, std = normal(model, X_test)
    return np.c_[mean - reach * std, mean + reach * std]


def withheld(options):
    """90% intervals on the top fifth of an important column. dubio's are over five seeds."""
    rows = {}
    for name in chosen(CUTS, options):
        split = datasets.uci(options.data, name, [0])[0]
        top = (split.X[CUTS[name]] > split.X[CUTS[name]].quantile(0.8)).to_numpy()
        data, y = (split.X[~top][:2000], split.y[~top][:2000], split.X[top]), split.y[top]
        found = {
            "dubio": [
                dubio.Regressor(random_state=s).fit(*data[:2]).predict_interval(data[2])
                for s in range(5)
            ],
            "catboost": [conformalised(peers.catboost_regressor, peers.catboost_normal, *data)],
            "ngboost": [conformalised(peers.ngboost_regressor, peers.ngboost_normal, *data)],
        }
        rows[name] = {
            f"{who} {metric.__name__[:8]}": np.mean([metric(y, intervals) for intervals in runs])
            for metric in (metrics.coverage, metrics.interval_score)
            for who, runs in found.items()
        }
    report(rows)


def added_noise(options):
    """Known noise is added to energy, which has almost none of its own."""
    split, rows = datasets.uci(options.data, "energy", [0])[0], {}
    X, rng = split.X.to_numpy(), np.random.default_rng(0)
    for method in chosen([*METHODS, "catboost"], options):
        found = fitted(method, X, rng.normal(split.y, 3), 0)(split.X_test.to_numpy())
        rows[method] = {
            "aleatoric std, truly 3": found[1].mean(),
            "epistemic std": found[2].mean(),
            "error": np.std(found[0] - split.y_test),
        }
    report(rows)


if __name__ == "__main__":
    run([generated, withheld, added_noise])
