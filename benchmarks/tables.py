"""The default estimators beside CatBoost, NGBoost and conformalised quantiles."""

import datasets
import numpy as np
import pandas as pd
import peers
from harness import chosen, mean_of, progress, report, run, timed
from lightgbm import LGBMRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import dubio
from dubio import metrics

COVERAGE, OVER_QUANTILES = "90% covers", "Interval score over CQR's"


def regression_scores(split):
    model, seconds = timed(dubio.Regressor().fit, split.X, split.y)
    boosted, boosted_seconds = timed(peers.catboost_regressor, split.X, split.y)
    normal = peers.catboost_normal(boosted, split.X_test)
    intervals = model.predict_interval(split.X_test)
    return {
        "CRPS": metrics.crps(split.y_test, model.predict_dist(split.X_test)),
        "CatBoost's": peers.normal_crps(split.y_test, *normal),
        COVERAGE: metrics.coverage(split.y_test, intervals),
        "Interval score": metrics.interval_score(split.y_test, intervals),
        "Seconds": seconds,
        "CatBoost's seconds": boosted_seconds,
    }


def classification_scores(split):
    model, seconds = timed(dubio.Classifier().fit, split.X, split.y)
    boosted, boosted_seconds = timed(peers.catboost_classifier, split.X, split.y)
    probs = boosted.predict_proba(peers.as_categories(split.X_test)[0])
    sets = model.predict_set(split.X_test, per_class=False)
    return {
        "Log loss": metrics.nll(split.y_test, model.predict_dist(split.X_test)),
        "CatBoost's": log_loss(split.y_test, probs, labels=boosted.classes_),
        COVERAGE: metrics.coverage(split.y_test, sets, classes=model.classes_),
        "Set size": metrics.width(sets),
        "Seconds": seconds,
        "CatBoost's seconds": boosted_seconds,
    }


def beside_quantiles(split):
    scores = regression_scores(split)
    theirs = peers.conformalised_quantiles(split.X, split.y, split.X_test)
    ratio = scores.pop("Interval score") / metrics.interval_score(split.y_test, theirs)
    return scores | {OVER_QUANTILES: ratio}


def beside_ngboost(split):
    with_rows = dubio.Regressor(keep_rows=True).fit(split.X, split.y)
    natural, seconds = timed(peers.ngboost_regressor, split.X, split.y)
    return beside_quantiles(split) | {
        "With `keep_rows`": metrics.crps(split.y_test, with_rows.predict_dist(split.X_test)),
        "NGBoost's": peers.normal_crps(split.y_test, *peers.ngboost_normal(natural, split.X_test)),
        "NGBoost's seconds": seconds,
    }


def report_ratios(rows, heading):
    """The first two columns are dubio's score and CatBoost's."""
    for name, row in rows.items():
        (own, score), (peer, theirs), *others = row.items()
        rows[name] = {own: score, peer: theirs, "Ratio": score / theirs, **dict(others)}
    if rows:
        columns = next(iter(rows.values()))
        ratios = [name for name in ("Ratio", OVER_QUANTILES) if name in columns]
        report(rows, heading, geometric=ratios, mean=[COVERAGE])


def uci(options):
    found = {}
    for name in chosen(datasets.UCI, options):
        splits = datasets.uci(options.data, name, range(1 if name in datasets.LARGE_UCI else 5))
        found[name] = mean_of([beside_ngboost(split) for split in splits])
        progress(name, found[name])
    table = pd.DataFrame(found).T
    scores = table[["CRPS", "With `keep_rows`", "CatBoost's", "NGBoost's", COVERAGE]]
    report(scores.to_dict("index"), "Table", mean=[COVERAGE])
    better = table[["CatBoost's", "NGBoost's"]].min(axis=1)
    ratios = {
        "CRPS over the better peer's": table["CRPS"] / better,
        "The same with `keep_rows`": table["With `keep_rows`"] / better,
        OVER_QUANTILES: table[OVER_QUANTILES],
        "Seconds over CatBoost's": table["Seconds"] / table["CatBoost's seconds"],
        "Seconds over NGBoost's": table["Seconds"] / table["NGBoost's seconds"],
    }
    without_naval = pd.DataFrame(ratios).drop("naval", errors="ignore")
    report(without_naval.to_dict("index"), "Table", geometric=ratios)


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
            scores.append({"NLL": losses.mean(), "Off the common values": losses[plain].mean()})
        rows[name] = mean_of(scores) | {"Standard error": pd.DataFrame(scores)["NLL"].sem()}
    report(rows, "Table")


def mixed(options):
    def scores(names, score):
        splits = {
            name: datasets.table_splits(options.data, name) for name in chosen(names, options)
        }
        return {name: mean_of(list(map(score, own))) for name, own in splits.items()}

    report_ratios(scores(datasets.REGRESSION, beside_quantiles), "Numbers")
    report_ratios(scores(datasets.CLASSIFICATION, classification_scores), "Classes")
    report_ratios(scores(datasets.ONE_INPUT, beside_quantiles), "One input")


def business(options):
    """Noisy, mixed tables, beside CatBoost alone."""

    def scores(names, score):
        return {
            name: score(datasets.business(options.data, name)) for name in chosen(names, options)
        }

    report_ratios(scores(datasets.BUSINESS_NUMBERS, regression_scores), "Numbers")
    report_ratios(scores(datasets.BUSINESS_CLASSES, classification_scores), "Classes")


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
            COVERAGE: metrics.coverage(split.y_test, ours),
            "Over MAPIE's": score / metrics.interval_score(split.y_test, mapie),
            "Over crepes'": score / metrics.interval_score(split.y_test, crepes),
        }
    report(rows, "Table", geometric=["Over MAPIE's", "Over crepes'"], mean=[COVERAGE])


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
        "TF-IDF and logistic regression": (
            make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=1000)),
            "text",
        ),
    }
    rows = {}
    for name, (model, column) in models.items():
        seconds = timed(model.fit, train[column], train["category"])[1]
        rows[name] = {"Accuracy": model.score(test[column], test["category"]), "Seconds": seconds}
    report(rows, "Model")


def novelty(options):
    split = datasets.table_splits(options.data, "letter")[0]
    known = split.y < "U"
    model = dubio.Classifier().fit(split.X[known], split.y[known])
    scores = {
        "`novelty`": model.novelty(split.X_test),
        "`epistemic`": model.predict_dist(split.X_test).epistemic,
    }
    report({name: {"AUROC": roc_auc_score(split.y_test >= "U", s)} for name, s in scores.items()})


if __name__ == "__main__":
    dubio.Regressor().fit(np.eye(5), np.arange(5))  # Imports are not part of any timing.
    run([business, uci, nll, mixed, frozen, text, novelty])
