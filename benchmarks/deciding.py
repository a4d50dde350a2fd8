"""Plausibility beside an optimisation for each row, and the abstention guarantee."""

import numpy as np
from harness import report, run, timed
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
                "s": seconds,
                "SciPy s": 100 * peer_seconds,
                "median gap": np.median(abs(gaps)),
                "SciPy ahead by": gaps.max(),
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
            "violated": np.mean(found > best),
            "accepted / best": found.clip(0, 1).mean() / best,
        }
    report(rows)


if __name__ == "__main__":
    run([plausibility, abstention])
