"""`explain` beside shap's permutation explainer, and on columns whose part is known."""

import datasets
import numpy as np
import pandas as pd
import shap
from harness import report, run, timed
from sklearn.datasets import make_friedman1

import dubio

PARTS = ("prediction", "aleatoric", "epistemic", "novelty")
JUDGED_ROWS, PEER_ROWS, TIMED_ROWS = 20, 100, 1000


def by_permutations(model, typical, X, n_passes):
    """`[rows, columns, parts]`. A pass adds the columns in one order, and then in its reverse."""

    def answers(values):
        rows = pd.DataFrame(values, columns=X.columns)
        belief = model.predict_dist(rows)
        return np.c_[belief.mean, belief.aleatoric, belief.epistemic, model.novelty(rows)]

    explainer = shap.PermutationExplainer(answers, typical.to_numpy(float), seed=n_passes)
    count = n_passes * (2 * X.shape[1] + 1)
    return explainer(X.to_numpy(), max_evals=count, batch_size=count, silent=True).values


def speed(options):
    """shap's passes grow until its error is dubio's, against an answer from 300 passes.

    shap explains each row on its own, so it is timed on a tenth of them.
    """
    seed = 5 if options.validation else 6
    X, y = make_friedman1(3000 + TIMED_ROWS, 20, noise=1, random_state=seed)
    tables = {
        "steps and ridges": datasets.untuned(3000, 20, test_rows=TIMED_ROWS, seed=seed),
        "Friedman": datasets.Split.at(pd.DataFrame(X).add_prefix("x"), y, np.arange(3000, len(y))),
    }
    rows = {}
    for name, split in tables.items():
        model, some = dubio.Regressor().fit(split.X, split.y), split.X_test[:JUDGED_ROWS]
        found, seconds = timed(model.explain, split.X_test)
        truth = by_permutations(model, found.typical, some, 300)

        def error(values, truth=truth):
            shares = np.square(values - truth).mean((0, 1)) / np.square(truth).mean((0, 1))
            return np.exp(np.log(shares).mean() / 2)

        own = error(np.stack([getattr(found, part)[:JUDGED_ROWS] for part in PARTS], -1))
        for n_passes in (4, 6, 8, 10, 12, 14, 17, 20, 24, 28, 33, 40, 50):
            if (theirs := error(by_permutations(model, found.typical, some, n_passes))) <= own:
                break
        peer = timed(by_permutations, model, found.typical, split.X_test[:PEER_ROWS], n_passes)[1]
        peer *= TIMED_ROWS / PEER_ROWS
        rows[name] = {
            "Error": own,
            "Seconds": seconds,
            "shap's error": theirs,
            "shap's passes": n_passes,
        }
        rows[name] |= {"shap's seconds": peer, "Speed-up": peer / seconds}
    report(rows)


def naming(options):
    """One column sets the noise, and in the new rows another is out of range."""
    rows = {}
    for seed in range(10, 13) if options.validation else range(3):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(rng.uniform(-1, 1, (2300, 5)), columns=["a", "far", "noisy", "d", "e"])
        y = X.a + np.sin(2 * X.far) + X.d * X.e + np.exp(X.noisy - 1) * rng.normal(size=len(X))
        new = X[2000:].assign(far=rng.uniform(2, 4, 300))
        found = dubio.Regressor().fit(X[:2000], y[:2000]).explain(new)
        wanted = {"aleatoric": "noisy", "epistemic": "far", "novelty": "far"}
        rows[seed] = {
            part: (getattr(found, part).abs().idxmax(axis=1) == name).mean()
            for part, name in wanted.items()
        }
        # Near its median, the column adds nothing to the noise.
        is_named = found.aleatoric.abs().idxmax(axis=1) == "noisy"
        rows[seed]["aleatoric, off the median"] = is_named[new.noisy.abs() > 0.2].mean()
    report(rows, "Seed")


if __name__ == "__main__":
    run([speed, naming])
