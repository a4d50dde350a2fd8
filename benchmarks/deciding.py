"""Sets for rare classes, decisions by cost, the abstention guarantees, and plausibility."""

import datasets
import numpy as np
from harness import chosen, report, run, timed
from scipy.optimize import minimize
from scipy.special import expit, log_expit

import dubio
from dubio import decisions


def plausibility(options):
    """SciPy's SLSQP, with exact gradients and a warm start, is timed on 100 of the 10,000 rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_500, 20))
    y = rng.random(500) < expit(X[:500] @ rng.normal(0, 0.4, 20))
    found, seconds = timed(dubio.PlausibilityClassifier().fit(X[:500], y).plausibility, X[500:])
    design = np.c_[X, np.ones(len(X))]
    signed = design[:500] * (2 * y[:, None] - 1)
    best = minimize(
        lambda w: -log_expit(signed @ w).sum(),
        np.zeros(21),
        jac=lambda w: -expit(-signed @ w) @ signed,
    )

    def support(x):
        def slack(w):
            return log_expit(signed @ w).sum() + best.fun - np.log(np.tanh(max(x @ w, 1e-12) / 2))

        def slope(w):
            return expit(-signed @ w) @ signed - x / np.sinh(max(x @ w, 1e-12))

        start = best.x + x * max(0.1 - x @ best.x, 0) / (x @ x)
        limit = {"type": "ineq", "fun": slack, "jac": slope}
        w = minimize(lambda w: -x @ w, start, jac=lambda w: -x, constraints=limit, method="SLSQP").x
        return max(np.tanh(x @ w / 2), 0)

    peer, peer_seconds = timed(
        lambda: np.array([[support(-x), support(x)] for x in design[500:600]])
    )
    gaps = peer - found.support[:100]  # Support is a supremum, so more is better.
    report(
        {
            "10,000 rows": {
                "Seconds": seconds,
                "SciPy's seconds": 100 * peer_seconds,
                "Median gap in support": np.median(abs(gaps)),
                "SciPy is ahead by at most": gaps.max(),
            }
        }
    )


def abstention(options):
    """1,000 calibration sets of 2,000 rows. Doubt d is uniform, and the error rate is d^p / 2."""
    doubt, luck = np.random.default_rng(0).random((2, 1000, 2000))
    rows = {}
    for power, risk in [(1, 0.1), (1, 0.2), (3, 0.02), (3, 0.05), (1, 0.05)]:
        found = np.array(
            [
                decisions.abstention_threshold(d, u < d**power / 2, risk)
                for d, u in zip(doubt, luck, strict=True)
            ]
        )
        best = (2 * (power + 1) * risk) ** (1 / power)
        rows[f"p {power}, risk {risk}"] = {
            "Share of broken promises": np.mean(found > best),
            "Accepted, over the best": found.clip(0, 1).mean() / best,
        }
    report(rows)


def misses(options):
    """The same sets, of which a twentieth is the class. Its error rate is (1 + d) / 2."""
    doubt, luck, kind = np.random.default_rng(0).random((3, 1000, 2000))
    rows = {}
    for risk in (0.05, 0.1, 0.3):
        found = np.array(
            [
                decisions.abstention_threshold(d, u < (1 + d) / 2, risk, among=k < 0.05)
                for d, u, k in zip(doubt, luck, kind, strict=True)
            ]
        ).clip(0, 1)
        missed = found / 2 + found**2 / 4
        rows[f"risk {risk}"] = {
            "Share of broken promises": np.mean(missed > risk),
            "Share missed": missed.mean(),
        }
    report(rows)


def sets(options):
    """The least coverage of a class with 50 test rows, also in standard errors from 0.9."""
    rows = {}
    for name in chosen(datasets.BUSINESS_CLASSES | datasets.CLASSIFICATION, options):
        if name in datasets.BUSINESS_CLASSES:
            split = datasets.business(options.data, name)
        else:
            split = datasets.table_splits(options.data, name)[0]
        split = split.validation() if options.validation else split
        model = dubio.Classifier().fit(split.X, split.y)
        is_class = split.y_test[:, None] == model.classes_
        counts = is_class.sum(0)
        rows[name] = {"Rarest class over the mean": counts.min() / counts.mean()}
        for kind, per_class in (("Default", None), ("Smallest", False)):
            found = model.predict_set(split.X_test, per_class=per_class)
            shares = (found & is_class).sum(0)[counts >= 50] / counts[counts >= 50]
            rows[name][f"{kind}: worst class"] = min(shares, default=np.nan)
            if per_class is None:
                errors = (shares - 0.9) / (0.09 / counts[counts >= 50]) ** 0.5
                rows[name]["In standard errors"] = min(errors, default=np.nan)
            rows[name][f"{kind}: size"] = found.sum(1).mean()
    report(rows, "Table")


def costs(options):
    """On lending_club, where a missed bad loan costs ten times a false alarm."""
    split = datasets.business(options.data, "lending_club")
    model, is_bad = dubio.Classifier().fit(split.X, split.y), split.y_test == "bad"
    decided = model.decide(split.X_test, {"bad": {"good": 10}, "good": {"bad": 1}})
    found = {"`predict`": model.predict(split.X_test), "`decide`": decided}
    report(
        {
            "Cost": {
                name: np.where(is_bad, 10, 1) @ (own != split.y_test) for name, own in found.items()
            }
        }
    )


if __name__ == "__main__":
    run([sets, costs, abstention, misses, plausibility])
