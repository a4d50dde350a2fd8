"""The default estimators beside CatBoost, NGBoost and conformalised quantiles."""

import datasets
import numpy as np
import pandas as pd
import peers
from harness import chosen, geometric_mean, mean_of, report, run, timed
from lightgbm import LGBMRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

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
        with_rows = dubio.Regressor(keep_rows=True).fit(X, y)
        scores["keep_rows"] = metrics.crps(y_test, with_rows.predict_dist(X_test))
        natural, scores["ngboost s"] = timed(peers.ngboost_regressor, X, y)
        scores["ngboost"] = peers.normal_crps(y_test, *peers.ngboost_normal(natural, X_test))
    return scores


def classification_scores(split):
    model, seconds = timed(dubio.Classifier().fit, split.X, split.y)
    boosted, boosted_seconds = timed(peers.catboost_classifier, split.X, split.y)
    probs = boosted.predict_proba(peers.as_categories(split.X_test)[0])
    sets = model.predict_set(split.X_test, per_class=False)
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
    with_rows = (table["ratio"] * table["keep_rows"] / table["crps"]).drop("naval", errors="ignore")
    print("  and with keep_rows:", geometric_mean(with_rows))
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


def business(options):
    """Noisy, mixed tables, beside CatBoost alone."""
    numbers, classes = {}, {}
    for name in chosen(datasets.BUSINESS_NUMBERS, options):
        split = datasets.business(options.data, name)
        model, seconds = timed(dubio.Regressor().fit, split.X, split.y)
        boosted, boosted_seconds = timed(peers.catboost_regressor, split.X, split.y)
        numbers[name] = {
            "crps": metrics.crps(split.y_test, model.predict_dist(split.X_test)),
            "catboost": peers.normal_crps(
                split.y_test, *peers.catboost_normal(boosted, split.X_test)
            ),
            "cover": metrics.coverage(split.y_test, model.predict_interval(split.X_test)),
            "s": seconds,
            "catboost s": boosted_seconds,
        }
    for name in chosen(datasets.BUSINESS_CLASSES, options):
        classes[name] = classification_scores(datasets.business(options.data, name))
    for rows in filter(None, (numbers, classes)):
        for row in rows.values():
            row["ratio"] = row.get("crps", row.get("log loss")) / row["catboost"]
        table = report(rows)
        print(
            "over CatBoost's:", geometric_mean(table["ratio"]), "coverage:", table["cover"].mean()
        )


def frozen(options):
    """Intervals around a LightGBM model, from the 40% of the training rows that it did not see."""
    rows = {}
    for name in chosen(datasets.BUSINESS_NUMBERS, options):
        split = datasets.business(options.data, name)
        X, X_test = peers.with_category_types(split.X, split.X_test)
        X_fit, X_fresh, y_fit, y_fresh = train_test_split(X, split.y, test_size=0.4, random_state=0)
        trained = LGBMRegressor(verbose=-1).fit(X_fit, y_fit)
        model = dubio.Regressor(estimator=FrozenEstimator(trained)).fit(X_fresh, y_fresh)
        ours = model.predict_interval(X_test)
        score = metrics.interval_score(split.y_test, ours)
        mapie = peers.split_conformal(trained, X_fresh, y_fresh, X_test)
        crepes = peers.normalised_conformal(trained, X_fit, y_fit, X_fresh, y_fresh, X_test)
        rows[name] = {
            "cover": metrics.coverage(split.y_test, ours),
            "score/mapie": score / metrics.interval_score(split.y_test, mapie),
            "score/crepes": score / metrics.interval_score(split.y_test, crepes),
        }
    table = report(rows)
    print("coverage:", table["cover"].mean(), table.iloc[:, 1:].apply(geometric_mean).to_dict())


def text(options):
    """The first 20 of Banking77's intents."""
    train, test = (
        pd.read_csv(options.data / "text" / f"banking77_{part}.csv.gz")
        for part in ("train", "test")
    )
    intents = train["category"].unique()[:20]
    train, test = (part[part["category"].isin(intents)] for part in (train, test))
    models = {
        "dubio": (dubio.Classifier(), ["text"]),
        "dubio after TF-IDF": (make_pipeline(TfidfVectorizer(), dubio.Classifier()), "text"),
        "TF-IDF and logistic": (
            make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=1000)),
            "text",
        ),
    }
    rows = {}
    for name, (model, column) in models.items():
        seconds = timed(model.fit, train[column], train["category"])[1]
        rows[name] = {"accuracy": model.score(test[column], test["category"]), "s": seconds}
    report(rows)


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
    run([business, uci, nll, mixed, frozen, text, novelty])
