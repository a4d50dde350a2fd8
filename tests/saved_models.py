"""One small model of every kind that can be saved, and the answers that each must keep giving.

`python tests/saved_models.py models` saves them in today's format, and `schema` records its schema.
A released format's files are never rewritten.
"""

import json
import re
import sys
import warnings
from collections import defaultdict
from dataclasses import fields, is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from torch import distributions, nn

import dubio
from dubio import kernels, likelihoods, storage
from dubio.likelihoods import Bernoulli, Categorical, Normal
from dubio.nn import (
    CentreLoss,
    Conv2dVariational,
    DenseVariational,
    DistributionLambda,
    MCDropout,
    VariationalGaussianProcess,
    variational,
)
from dubio.storage import tree
from dubio.tabular import pool
from dubio.tabular.members import boosting
from dubio.tabular.methods import mcmc
from dubio.tabular.networks import recipes

FOLDER = Path(__file__).parent / "saved"
# Constants that only set how closely a fixed formula is worked out.
ACCURACY = {"_WINDOW"}
METHODS = ["ensemble", "gp", "variational", "dropout", "mcmc", "laplace"]


def scattered(*shape, start=0):
    """Values from 0 to 1 that look random, and that no library's generator can change."""
    positions = start + np.arange(np.prod(shape)).reshape(shape)
    return (positions**2 * 2654435761 + positions * 40503) % 1000003 / 1000003


def mixed_table(n, start=0):
    """Every kind of column, and an outcome."""
    u = scattered(10, n, start=start)
    words = np.array(["quiet road", "busy road", "near park", "near school"])
    table = pd.DataFrame(
        {
            "id": np.arange(n),
            "area": 30 + 100 * u[0],
            "debt": np.where(u[1] < 0.2, np.nan, 1 / (u[2] + 1e-3) ** 3),
            "town": np.array(["Ash", "Birch", "Cedar"])[(3 * u[3]).astype(int)],
            "street": [f"s{int(20 * value)}" for value in u[4]],
            "garden": u[5] < 0.5,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta((900 * u[6]).round(), "D"),
            "note": [f"{words[int(4 * v)]} no{int(1e6 * v)}" for v in u[7]],
        }
    )
    return table, 2 * u[0] ** 2 + u[3] + u[4] + 0.3 * (u[8] + u[9])


def new_mixed_rows():
    """A usual row, then one with a gap, an unseen category and a number out of range."""
    table, _ = mixed_table(5, start=7777)
    table.loc[1, "area"] = np.nan
    table.loc[2, ["town", "street"]] = "Oak"
    table.loc[3, "area"] = 400.0
    return table


def new_later_rows():
    table = new_mixed_rows()
    return table.assign(sold=table.sold + pd.to_timedelta([0, 1000, 1200, 1400, 3000], "D"))


def fit_mixed(estimator, outcome=lambda y: y, **guides):
    table, y = mixed_table(80)
    return estimator.fit(table, outcome(y), **guides)


def labels(y):
    return np.array(["low", "middle", "high"])[np.digitize(y, [1.6, 2.3])]


def fit_neighbours():
    X = scattered(600, 2)
    y = scattered(6, 6, start=99)[tuple((6 * X).astype(int).T)] + 0.02 * scattered(600, start=5555)
    model = dubio.Regressor(keep_rows=True).fit(X, y)
    assert model.members_.weight["networks with neighbours"] > 0
    return model


def fit_wide():
    X = scattered(120, 40)
    model = dubio.Regressor().fit(X, 9 * X[:, 7] + scattered(120, start=9999))
    assert model.fitted_.core.members[0].core.inputs is not None
    return model


def fit_every_family(estimator, outcome=lambda y: y):
    """No member is dropped, however little it adds."""
    with mock.patch.multiple(pool, _MIN_GAIN=-1, _MIN_WEIGHT=0):
        model = fit_mixed(estimator, outcome)
    assert len(model.fitted_.core.members) >= 3
    return model


def own_model():
    table, y = mixed_table(80, start=5555)
    return LinearRegression().fit(table[["id", "garden"]], y)


def sparse_rows(n, start=0):
    return sparse.csr_array(scattered(n, 310, start=start).round(1) * (np.arange(310) % 31 == 0))


def fit_sparse():
    X = sparse_rows(80)
    return dubio.Classifier().fit(X, X.sum(1) > 5)


def fit_updated(estimator, outcomes=None):
    """Rows among the training dates and after them have both updated it."""
    table, y = mixed_table(90, start=3333)
    table["sold"] = table.sold + pd.Timedelta(days=100)
    model = fit_mixed(estimator, *[outcomes] * bool(outcomes), groups="town")
    return model.update(table, outcomes(y) if outcomes else y)


def fit_repeated_values():
    X = (18 * scattered(1900, 1)).round()
    return dubio.Regressor(likelihood="normal").fit(X, X[:, 0] % 3 + scattered(1900, start=5000))


def fit_calibrated_by_group():
    table, y = mixed_table(90, start=3333)
    dialect = dubio.Dialect(missing=[-200])
    model = fit_mixed(dubio.Regressor("laplace", categorical=["garden"], dialect=dialect))
    return model.calibrate(table, y, by="town")


MIXED_ESTIMATORS = {
    **{f"{m}-regressor": lambda m=m: fit_mixed(dubio.Regressor(m)) for m in METHODS},
    **{f"{m}-classifier": lambda m=m: fit_mixed(dubio.Classifier(m), labels) for m in METHODS},
    "gp-weighted-classifier": lambda: fit_mixed(
        dubio.Classifier("gp"), lambda y: y > 2, sample_weight=1 + np.arange(80) % 2
    ),
    "pool-regressor": lambda: fit_every_family(dubio.Regressor()),
    "pool-classifier": lambda: fit_every_family(dubio.Classifier(keep_rows=True), labels),
    "own-model": lambda: fit_mixed(dubio.Regressor(estimator=FrozenEstimator(own_model()))),
    "counts": lambda: fit_mixed(dubio.Regressor(), lambda y: np.floor(y**3)),
    "lognormal": lambda: fit_mixed(dubio.Regressor(likelihood="lognormal"), np.exp),
    "student-t": lambda: fit_mixed(dubio.Regressor(likelihood="student_t", bounds=(0, 9))),
    "compact-regressor": lambda: fit_mixed(dubio.Regressor("dropout")).compact(mixed_table(80)[0]),
    "compact-classifier": lambda: fit_mixed(dubio.Classifier("dropout"), labels).compact(
        mixed_table(80)[0]
    ),
    "labels": lambda: fit_mixed(dubio.Classifier("dropout"), lambda y: np.c_[y > 2, y % 1 > 0.5]),
    "two-targets": lambda: fit_mixed(dubio.Regressor(), lambda y: np.c_[y, -(y**2)], time="sold"),
    "by-group": fit_calibrated_by_group,
    "logistic-plausibility": lambda: fit_mixed(dubio.PlausibilityClassifier(), lambda y: y > 2),
    "local-plausibility": lambda: fit_mixed(dubio.PlausibilityClassifier("local"), labels),
}
# Each has the function that fits it, and the rows that it is asked about.
ESTIMATORS = {name: (fit, new_mixed_rows) for name, fit in MIXED_ESTIMATORS.items()} | {
    "updated-regressor": (lambda: fit_updated(dubio.Regressor("dropout")), new_later_rows),
    "updated-classifier": (
        lambda: fit_updated(dubio.Classifier("dropout"), labels),
        new_later_rows,
    ),
    "neighbours": (fit_neighbours, lambda: 1.2 * scattered(5, 2, start=7777)),
    "wide": (fit_wide, lambda: 1.2 * scattered(5, 40, start=7777)),
    "sparse": (fit_sparse, lambda: sparse_rows(5, start=7777)),
    "repeated-values": (fit_repeated_values, lambda: 20 * scattered(5, 1, start=7777)),
}

ROWS = torch.tensor(4 * scattered(60, 2) - 2).float()
IMAGES = torch.tensor(scattered(60, 1, 6, 6)).float()
NUMBERS = ROWS[:, 0].sin() + torch.tensor(scattered(60, start=555)).float()
CLASSES = torch.bucketize(NUMBERS, torch.tensor([0.0, 1.0]))
MASKS, DEPTHS = (2.2 * IMAGES[:, 0]).long(), torch.cat([IMAGES, -IMAGES], 1)


def segmenter():
    return nn.Conv2d(1, 2, 3, padding=1)


def perceptron(n_outputs=2):
    return nn.Sequential(nn.Linear(2, 6), nn.SiLU(), nn.Dropout(0.2), nn.Linear(6, n_outputs))


def convolutional():
    """With the same weights every time, since a detector's file holds none."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 2, 3), nn.Flatten()),
        *(nn.Dropout(0.2), nn.Linear(8, 3)),
    )
    for position, weight in enumerate(network.parameters()):
        weight.data.copy_(torch.tensor(scattered(*weight.shape, start=100 * position) - 0.4))
    return network


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(6, 3)

    def forward(self, images):
        tokens = images[:, 0]
        return self.head(self.attention(tokens, tokens, tokens)[0].mean(1))


def variational_perceptron():
    return nn.Sequential(DenseVariational(2, 40), nn.SiLU(), DenseVariational(40, 2))


def chosen_posteriors():
    return nn.Sequential(
        DenseVariational(2, 30, prior=1.0),
        nn.Tanh(),
        DenseVariational(30, 3, posterior="low_rank"),
        DenseVariational(3, 1, prior="learned", posterior="full"),
    )


def variational_convolution():
    return nn.Sequential(Conv2dVariational(1, 8, 3), nn.Flatten(), DenseVariational(128, 3))


def with_a_code():
    code = DistributionLambda(lambda t: distributions.Normal(t[:, :1], t[:, 1:].exp()))
    end = DistributionLambda(lambda t: distributions.Laplace(t, 1.0))
    return nn.Sequential(nn.Linear(2, 2), code, nn.Linear(1, 1), end)


def with_own_dropout():
    return nn.Sequential(nn.Linear(2, 6), MCDropout(0.3), CentreLoss(6, 3), nn.Linear(6, 6))


def deep_kernel():
    return nn.Sequential(nn.Linear(2, 2), VariationalGaussianProcess(2, inducing=6))


def line():
    return nn.Linear(2, 1)


def kernel():
    return kernels.Periodic(3.0) * kernels.RBF() + kernels.Linear()


def trained(model, x=ROWS, y=NUMBERS):
    dubio.fit(model, x, y, steps=60)
    return model


def of_network(architecture, likelihood, x=ROWS, y=NUMBERS):
    return lambda: trained(dubio.Model(architecture(), likelihood), x, y), architecture, x, y


def bagged():
    model = dubio.ensemble(perceptron, Normal("predicted"), members=4)
    dubio.fit(model, ROWS, NUMBERS)
    return model


def of_laplace(**options):
    loader = [(IMAGES, CLASSES)]
    return (
        lambda: dubio.laplace(convolutional(), Categorical(), loader, **options),
        *(convolutional, IMAGES, CLASSES),
    )


def of_gp_classifier(inference, y):
    return lambda: dubio.gaussian_process_classifier(ROWS, y, inference=inference), None, ROWS, y


# Each has the function that makes it, what `load` needs as `network=`, its inputs and its outcomes.
MODELS = {
    "student-t": of_network(perceptron, likelihoods.StudentT("predicted", df=5)),
    "mixture": of_network(lambda: perceptron(6), likelihoods.NormalMixture(2)),
    "lognormal": of_network(line, likelihoods.LogNormal("learned"), y=NUMBERS.exp()),
    "double-exponential": of_network(line, likelihoods.Laplace(0.5)),
    "poisson": of_network(line, likelihoods.Poisson(), y=CLASSES),
    "negative-binomial": of_network(perceptron, likelihoods.NegativeBinomial(), y=CLASSES),
    "noisy-logits": of_network(with_own_dropout, likelihoods.NoisyLogits(), y=CLASSES),
    "distribution-layers": of_network(with_a_code, None),
    "variational-line": of_network(lambda: DenseVariational(2, 1), Normal("learned")),
    "variational-perceptron": of_network(variational_perceptron, Normal("predicted")),
    "variational-posteriors": of_network(chosen_posteriors, Normal(0.3)),
    "variational-convolution": of_network(variational_convolution, Categorical(), IMAGES, CLASSES),
    "variational-copy": of_network(
        lambda: variational(convolutional()), Categorical(), IMAGES, CLASSES
    ),
    "gp-layer": of_network(deep_kernel, Normal("learned")),
    "gp-layer-classes": of_network(deep_kernel, Bernoulli("probit"), y=CLASSES > 0),
    "ensemble-fused": (
        lambda: trained(dubio.ensemble(perceptron, Normal("predicted"), members=3)),
        *(perceptron, ROWS, NUMBERS),
    ),
    "ensemble-bagged": (bagged, perceptron, ROWS, NUMBERS),
    "ensemble-in-turn": (
        lambda: trained(dubio.ensemble(line, Normal("learned"), members=3)),
        *(line, ROWS, NUMBERS),
    ),
    "dropout": (
        lambda: dubio.mc_dropout(convolutional(), Categorical()),
        *(convolutional, IMAGES, CLASSES),
    ),
    "dropout-attention": (
        lambda: dubio.mc_dropout(Attending(), Categorical()),
        *(Attending, IMAGES, CLASSES),
    ),
    **{
        f"laplace-{weights}-{structure}": of_laplace(weights=weights, structure=structure)
        for weights in ("last_layer", "all")
        for structure in ("full", "kron", "diagonal")
    },
    "laplace-regression": (
        lambda: dubio.laplace(perceptron(1), Normal("learned"), [(ROWS, NUMBERS)]),
        *(lambda: perceptron(1), ROWS, NUMBERS),
    ),
    "laplace-maps": (
        lambda: dubio.laplace(segmenter(), Categorical(ignore_index=2), [(IMAGES, MASKS)]),
        *(segmenter, IMAGES, MASKS),
    ),
    "laplace-depths": (
        lambda: dubio.laplace(segmenter(), Normal(0.5), [(IMAGES, DEPTHS)], structure="kron"),
        *(segmenter, IMAGES, DEPTHS),
    ),
    "mcmc": (
        lambda: dubio.sample_posterior(
            dubio.Model(line(), Normal("learned")), ROWS, NUMBERS, chains=2, draws=10, warmup=20
        ),
        *(line, ROWS, NUMBERS),
    ),
    "gp-exact": (lambda: dubio.gaussian_process(ROWS, NUMBERS, kernel()), kernel, ROWS, NUMBERS),
    "gp-sparse": (
        lambda: dubio.gaussian_process(ROWS, NUMBERS, mean="linear", inducing=8),
        *(None, ROWS, NUMBERS),
    ),
    "gp-changing-noise": (
        lambda: dubio.gaussian_process(ROWS, NUMBERS, noise="predicted"),
        *(None, ROWS, NUMBERS),
    ),
    "gp-network-mean": (
        lambda: dubio.gaussian_process(ROWS, NUMBERS, kernels.RBF(), mean=line()),
        *(lambda: (kernels.RBF(), line()), ROWS, NUMBERS),
    ),
    "gp-ep": of_gp_classifier("ep", CLASSES),
    "gp-laplace": of_gp_classifier("laplace", CLASSES > 0),
    "gp-mcmc": (
        lambda: dubio.gaussian_process_classifier(ROWS[:6], CLASSES[:6] > 0, inference="mcmc"),
        *(None, ROWS, CLASSES > 0),
    ),
}

# Each has its class, its options, and whether it reads a network.
DETECTORS = {
    "detector": (dubio.Detector, {}, True),
    "detector-of-features": (dubio.Detector, {"max_rows": 40}, False),
    "mahalanobis": (dubio.Mahalanobis, {}, True),
    "mahalanobis-options": (
        dubio.Mahalanobis,
        {"layers": ["2", "4"], "relative": True, "normalise": True, "perturbation": 0.01},
        True,
    ),
    "mahalanobis-of-features": (dubio.Mahalanobis, {"shrinkage": 0.1}, False),
    "nearest-neighbours": (dubio.NearestNeighbours, {"k": 3}, True),
    "energy": (dubio.Energy, {}, True),
    "max-softmax": (dubio.MaxSoftmax, {}, True),
}

NAMES = [
    *(f"estimators/{name}" for name in ESTIMATORS),
    *(f"models/{name}" for name in MODELS),
    *(f"detectors/{name}" for name in DETECTORS),
]


def build(path):
    kind, name = path.parent.name, path.stem
    torch.manual_seed(0)
    if kind == "estimators":
        return ESTIMATORS[name][0]()
    if kind == "models":
        make, _, x, y = MODELS[name]
        return make().calibrate(x, y, temperature=name == "dropout")
    detector, options, reads_network = DETECTORS[name]
    network = convolutional() if reads_network else None
    return detector(network, **options).fit(IMAGES, CLASSES).calibrate(1.1 * IMAGES, 0.5)


def load(path):
    kind, name = path.parent.name, path.stem
    if kind == "models":
        return dubio.load(path, network=MODELS[name][1])
    if kind == "detectors" and DETECTORS[name][2]:
        return dubio.load(path, network=convolutional())
    return dubio.load(path, estimator=own_model() if name == "own-model" else None)


def answers(model, path):
    """Lists of plain values, by name."""
    kind, name = path.parent.name, path.stem
    if kind == "estimators":
        found = estimator_answers(model, ESTIMATORS[name][1](), by_group=name == "by-group")
    elif kind == "models":
        found = model_answers(model, 1.3 * MODELS[name][2][:4], MODELS[name][3][:4])
    else:
        found = {"score": model.score(1.1 * IMAGES[:6]), "threshold": model.threshold}
    return {key: np.asarray(values).ravel().tolist() for key, values in found.items()}


def estimator_answers(model, rows, by_group):
    found = dict(model.predict_frame(rows, level=0.8).items())
    found["columns"] = list(model.columns_.values())
    if hasattr(model, "novelty"):
        found["distance"] = model.novelty(rows, raw=True)
        found["held out"] = list(model.held_out_.values())
    if hasattr(model, "predict_proba"):
        found["probabilities"] = model.predict_proba(rows)
    if by_group:
        found["by group"] = model.predict_interval(rows[:2], 0.8, by="town")
    return found


def model_answers(model, x, y):
    predictive = model.predict(x)
    found = {"aleatoric": predictive.aleatoric, "epistemic": predictive.epistemic}
    found["log_prob"] = predictive.log_prob(y)
    if isinstance(predictive, dubio.ClassPredictive):
        return found | {"probs": predictive.probs, "set": model.predict_set(x, 0.8)}
    return found | {"mean": predictive.mean, "interval": model.predict_interval(x, 0.8)}


def check(model, path):
    """The model must give the answers that were recorded beside `path`."""
    found = answers(model, path)
    for key, values in json.loads(path.with_suffix(".json").read_text()).items():
        expected = values if isinstance(values[0], str) else pytest.approx(values, 1e-5, 1e-6)
        assert found[key] == expected, (path.stem, key, found[key], values)


def schema(paths):
    """Each tag's fields, and the keys of every dict and module in these files."""
    found = {}

    def note(place, value):
        if isinstance(value, dict):
            found.setdefault(place, set()).update(re.sub(r"\d+", "N", str(key)) for key in value)
        inner = value.values() if isinstance(value, dict) else value
        for item in inner if isinstance(value, dict | list | tuple) else ():
            note(place, item)

    def note_record(record):
        for name, value in (record.fields or {}).items():
            note(f"{record.tag}.{name}", value)
        return record

    for path in paths:
        with safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["tree"])
        tree.map_records(tree.decode(stored, defaultdict(int)), note_record)
    for tag, cls in tree.CLASSES.items():
        if cls.__module__.startswith("dubio."):
            found[tag] = [field.name for field in fields(cls)] if is_dataclass(cls) else []
    return {place: sorted(names) for place, names in sorted(found.items())}


def write_schema():
    with TemporaryDirectory() as folder:
        paths = {old: Path(folder, f"{i}") for i, old in enumerate(FOLDER.glob("*/*/*.dubio"))}
        for old, new in paths.items():
            load(old).save(new)
        lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in schema(paths.values()).items()]
    path = FOLDER / str(storage.FORMAT_VERSION) / "schema.json"
    path.parent.mkdir(exist_ok=True)
    with path.open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def write_models():
    """Networks are made narrow, to keep the files small."""
    with (
        mock.patch.object(recipes, "_MAX_WIDTH", 7),
        mock.patch.object(recipes, "_ANCHORED_WIDTH", 4),
        mock.patch.multiple(boosting, _MAX_TREES=15, _DEPTH=3),
        mock.patch.object(mcmc, "_WIDTH", 2),
        warnings.catch_warnings(action="ignore"),
    ):
        for name in NAMES:
            path = FOLDER / str(storage.FORMAT_VERSION) / f"{name}.dubio"
            path.parent.mkdir(parents=True, exist_ok=True)
            model = build(path)
            model.save(path)
            path.with_suffix(".json").write_text(json.dumps(answers(model, path)) + "\n")


if __name__ == "__main__":
    {"models": write_models, "schema": write_schema}[sys.argv[1]]()
