"""Probabilistic layers beside TensorFlow Probability, and the drawn methods on UCI."""

import datasets
import numpy as np
from harness import chosen, fastest, report, run, tensorflow_probability, timed
from torch import nn

import dubio
from dubio.likelihoods import Normal
from dubio.nn import DenseVariational

PUBLISHED = {
    "boston": 2.40,
    "concrete": 2.93,
    "energy": 1.21,
    "kin8nm": -1.14,
    "power": 2.80,
    "yacht": 1.25,
}


def lines(options):
    """The tutorial's first four models. Both libraries have a prior std of 10."""
    (x, y, _), rows = datasets.wavy(), {}
    peers = tensorflow_probability(options, "lines", x, y)
    for case, peer in enumerate(peers):
        outputs = 1 + case % 2
        layer = DenseVariational(1, outputs, prior=10.0) if case >= 2 else nn.Linear(1, outputs)
        model = dubio.Model(layer, Normal(1.0 if outputs == 1 else "predicted", beta=0))
        seconds = timed(dubio.fit, model, x, y, steps=800, batch_size=150, lr=0.1, seed=0)[1]
        nll = -model.likelihood.log_prob(model.outputs(x), y).mean()
        rows[case + 1] = {
            "loss": float(nll + (layer.kl().detach() / len(x) if case >= 2 else 0)),
            "s": seconds,
            "draws s": fastest(lambda model=model: model.sample_functions(x, 100)),
        } | {f"TFP {name}": value for name, value in peer.items()}
    report(rows)


def drawn(options):
    """Splits 0-4 of the small sets and split 0 of the others."""
    rows = {}
    for name in chosen(PUBLISHED, options):
        splits = datasets.uci(options.data, name, range(1 if name in datasets.LARGE_UCI else 5))
        rows[name] = {"published": PUBLISHED[name]}
        for method in ("dropout", "variational"):
            fitted = ((dubio.Regressor(method).fit(s.X, s.y), s) for s in splits)
            rows[name][method] = np.mean(
                [dubio.metrics.nll(s.y_test, m.predict_dist(s.X_test)) for m, s in fitted]
            )
    report(rows)


if __name__ == "__main__":
    dubio.fit(dubio.Model(nn.Linear(1, 1), Normal(1.0)), *datasets.wavy()[:2], steps=1)
    run([lines, drawn])
