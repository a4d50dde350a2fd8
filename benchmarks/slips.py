"""Slips that users make every day, on the business tables, beside conformalised CatBoost."""

import datasets
import numpy as np
import pandas as pd
import peers
from harness import chosen, geometric_mean, report, run
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import dubio
from dubio import metrics

TABLES = datasets.BUSINESS_NUMBERS | datasets.BUSINESS_CLASSES


def split_of(options, name):
    split = datasets.business(options.data, name)
    return split.validation() if options.validation else split


class Peer:
    """CatBoost, with split conformal intervals on its own standard deviations."""

    def __init__(self, X, y, classifies):
        if classifies:
            self.model, self.reach = peers.catboost_classifier(X, y), None
            return
        X_fit, X_cal, y_fit, y_cal = train_test_split(X, y, test_size=0.2, random_state=1)
        self.model = peers.catboost_regressor(X_fit, y_fit)
        mean, std = peers.catboost_normal(self.model, X_cal)
        self.reach = np.sort(abs(y_cal - mean) / std)[int(np.ceil(0.9 * (len(y_cal) + 1))) - 1]

    def score(self, X, y):
        if self.reach is None:
            probs = self.model.predict_proba(peers.as_categories(X)[0])
            return log_loss(y, probs, labels=self.model.classes_)
        mean, std = peers.catboost_normal(self.model, X)
        return metrics.interval_score(y, np.c_[mean - self.reach * std, mean + self.reach * std])

    def most_useful(self, names):
        importance = pd.Series(self.model.feature_importances_, self.model.feature_names_)
        return importance[list(names)].idxmax()


def fitted(X, y, classifies):
    return (dubio.Classifier if classifies else dubio.Regressor)().fit(X, y), Peer(X, y, classifies)


def scores(model, peer, X, y):
    """Coverage at 90%, and the interval score or log loss over the peer's."""
    if peer.reach is None:
        cover = metrics.coverage(y, model.predict_set(X, per_class=False), classes=model.classes_)
        return cover, metrics.nll(y, model.predict_dist(X)) / peer.score(X, y)
    intervals = model.predict_interval(X)
    return metrics.coverage(y, intervals), metrics.interval_score(y, intervals) / peer.score(X, y)


def slipped_tables(X, peer):
    emptied = np.random.default_rng(0).permutation(X.columns)[: round(X.shape[1] / 3)]
    tables = {
        "None": X,
        "A third of the columns emptied": X.assign(
            **{name: X[name].where(X.index < 0) for name in emptied}
        ),
    }
    if len(texts := X.select_dtypes(exclude="number").columns):
        name = peer.most_useful(texts)
        tables["The most useful category renamed"] = X.assign(
            **{name: "new " + X[name].astype(str)}
        )
    if len(numbers := X.select_dtypes("number").columns):
        name = peer.most_useful(numbers)
        tables["The most useful number times 1,000"] = X.assign(**{name: 1000 * X[name]})
    return tables


def with_counter(split, classifies):
    """Training rows are numbered in the order of their target, and new rows carry on from there."""
    order = np.argsort(split.y, kind="stable")
    X = split.X.iloc[order].assign(No=np.arange(len(order)))
    X_test = split.X_test.assign(No=len(order) + np.arange(len(split.y_test)))
    return scores(*fitted(X, split.y[order], classifies), X_test, split.y_test)


def slips(options):
    covers, ratios = {}, {}
    for name in chosen(TABLES, options):
        split, classifies = split_of(options, name), name in datasets.BUSINESS_CLASSES
        model, peer = fitted(split.X, split.y, classifies)
        tables = slipped_tables(split.X_test, peer)
        found = {slip: scores(model, peer, X, split.y_test) for slip, X in tables.items()}
        if not options.validation:
            found["A counter, in a table sorted by its target"] = with_counter(split, classifies)
        covers[name] = {slip: own[0] for slip, own in found.items()}
        ratios[name] = {slip: own[1] for slip, own in found.items()}
    summary = {
        "90% covers": pd.DataFrame(covers).mean(axis=1),
        "On the worst table": pd.DataFrame(covers).min(axis=1),
        "Score over CatBoost's": pd.DataFrame(ratios).T.apply(lambda s: geometric_mean(s.dropna())),
    }
    report(pd.DataFrame(summary).to_dict("index"), "Slip")


def generated_targets():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(105_000, 3)), columns=list("abc"))
    events = rng.poisson(0.3 * np.exp(0.4 * X.a + 0.3 * X.b))
    outcomes = {
        "claims": rng.gamma(0.8 * events, 1500),
        "lognormal": rng.lognormal(0.5 * X.a, 1.2),
    }
    return {name: datasets.Split.at(X, y, np.arange(5000, len(X))) for name, y in outcomes.items()}


def bias(options):
    """The mean prediction over the mean outcome, and their difference in standard errors."""
    splits = generated_targets()
    splits |= {name: split_of(options, name) for name in datasets.BUSINESS_NUMBERS}
    splits |= {name: datasets.table_splits(options.data, name)[0] for name in datasets.REGRESSION}
    rows = {}
    for name in chosen(splits, options):
        split = splits[name]
        mean = dubio.Regressor().fit(split.X, split.y).predict(split.X_test)
        errors = pd.Series(mean - split.y_test)
        rows[name] = {
            "Mean prediction over mean outcome": mean.mean() / split.y_test.mean(),
            "Gap in standard errors": errors.mean() / errors.sem(),
        }
    report(rows, "Table")


if __name__ == "__main__":
    run([slips, bias])
