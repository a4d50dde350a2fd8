"""The default estimators beside CatBoost, NGBoost and conformalised quantiles."""

import datasets
import numpy as np
import pandas as pd
import peers
from harness import chosen, geometric_mean, mean_of, report, run, timed
from sklearn.metrics import log_loss, roc_auc_score

import dubio
from dubio import metrics


def regression_scores(split, *, ngboost):
    X, y, X_test, y_test = split.X, split.y, split.X_test, split.y_test
    model, seconds = timed(dubio.Regressor().fit, X, y)
    boosted, boosted_seconds = timed(peers.catboost_regressor, X, y)
    ours, theirs = model.predict_interval(X_test), peers.conformalised_quantiles(X, y, X_test)
    scores = {
        "crps": metrics.crps(y_test, model.predict_dist(X_test)),
        "catboost": peers.normal_crps(y_test, *peers.catboost_normal(boosted, X_test)),
        "cover": metrics.coverage(y_test, ours),
        "cqr cover": metrics.coverage(y_test, theirs),
        "width/cqr": metrics.width(ours) / metrics.width(theirs),
        "score/cqr": metrics.interval_score(y_test, ours) / metrics.interval_score(y_test, theirs),
        "s": seconds,
        "catboost s": boosted_seconds,
    }
    if ngboost:
        natural, scores["ngboost s"] = timed(peers.ngboost_regressor, X, y)
        scores["ngboost"] = peers.normal_crps(y_test, *peers.ngboost_normal(natural, X_test))
    return scores


def classification_scores(split):
    model, seconds = timed(dubio.Classifier().fit, split.X, split.y)
    boosted, boosted_seconds = timed(peers.catboost_classifier, split.X, split.y)
    probs = boosted.predict_proba(peers.as_categories(split.X_test)[0])
    sets = model.predict_set(split.X_test)
    return {
        "log loss": metrics.nll(split.y_test, model.predict_dist(split.X_test)),
        "catboost": log_loss(split.y_test, probs, labels=boosted.classes_),
        "cover": metrics.coverage(split.y_test, sets, classes=model.classes_),
        "set size": metrics.width(sets),
        "smallest set": sets.sum(1).min(),
        "s": seconds,
        "catboost s": boosted_seconds,
    }


def uci(options):
    rows = {}
    for name in chosen(datasets.UCI, options):
        splits = datasets.uci(options.data, name, range(1 if name in datasets.LARGE_UCI else 5))
        rows[name] = mean_of([regression_scores(split, ngboost=True) for split in splits])
        rows[name]["ratio"] = rows[name]["crps"] / min(
            rows[name]["catboost"], rows[name]["ngboost"]
        )
    table = report(rows)
    print("CRPS over the better peer's:", geometric_mean(table["ratio"]))
    print("  without naval:", geometric_mean(table["ratio"].drop("naval", errors="ignore")))
    print("time over NGBoost's:", geometric_mean(table["s"] / table["ngboost s"]))
    print("time over CatBoost's:", geometric_mean(table["s"] / table["catboost s"]))


def nll(options):
    """Also without the rows on a value that training repeats, where a spike could gain."""
    rows = {}
    for name in chosen([name for name in datasets.UCI if name != "wine"], options):
        scores = []
        for split in datasets.uci(
            options.data, name, range(3 if name in datasets.LARGE_UCI else 20)
        ):
            model = dubio.Regressor().fit(split.X, split.y)
            losses = -model.predict_dist(split.X_test).log_prob(split.y_test)
            counts = (
                pd.Series(split.y).value_counts().reindex(split.y_test, fill_value=0).to_numpy()
            )
            plain = counts <= max(5 * np.median(counts), 5)
            scores.append({"nll": losses.mean(), "off common values": losses[plain].mean()})
        rows[name] = mean_of(scores) | {"se": pd.DataFrame(scores)["nll"].sem()}
    report(rows)


def mixed(options):
    numbers, classes = {}, {}
    for name in chosen(datasets.REGRESSION | datasets.ONE_INPUT | datasets.CLASSIFICATION, options):
        splits = datasets.table_splits(options.data, name)
        if name in datasets.CLASSIFICATION:
            row = classes[name] = mean_of([classification_scores(split) for split in splits])
        else:
            row = numbers[name] = mean_of([regression_scores(s, ngboost=False) for s in splits])
        row["ratio"] = row.get("crps", row.get("log loss")) / row["catboost"]
        distinct = len(pd.concat([s.X_test.assign(y=s.y_test) for s in splits]).drop_duplicates())
        row["cover z"] = (row["cover"] - 0.9) / np.sqrt(0.09 / distinct)
    for rows in filter(None, (numbers, classes)):
        ratios = report(rows)["ratio"].drop(list(datasets.ONE_INPUT), errors="ignore")
        print("over CatBoost's:", geometric_mean(ratios))
    print("mean coverage:", np.mean([row["cover"] for row in (numbers | classes).values()]))


def novelty(options):
    split = datasets.table_splits(options.data, "letter")[0]
    known = split.y < "U"
    model = dubio.Classifier().fit(split.X[known], split.y[known])
    scores = {
        "novelty": model.novelty(split.X_test),
        "epistemic": model.predict_dist(split.X_test).epistemic,
    }
    report({name: {"AUROC": roc_auc_score(split.y_test >= "U", s)} for name, s in scores.items()})


if __name__ == "__main__":
    dubio.Regressor().fit(np.eye(5), np.arange(5))  # Imports are not part of any timing.
    run([uci, nll, mixed, novelty])
