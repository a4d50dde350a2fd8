import numpy as np
import pytest
import torch
from helpers import houses
from scipy.special import expit, log_expit

import dubio
from dubio.inference.plausibility import Plausibility, support_from_counts


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((0, 0), (1, 0)),
        ((1, 0), (0.3333, 0)),
        ((1, 1), (0.6180, 0.3820)),
        ((8, 2), (0.0845, 0.2370)),
        ((50, 50), (0.1828, 0.8172)),
    ],
)
def test_plausibility_from_counts(counts, expected):
    own = torch.tensor([counts]).double()
    found = Plausibility(support_from_counts(own, own.flip(1)).numpy())
    assert (found.epistemic[0], found.aleatoric[0]) == pytest.approx(expected, abs=1e-4)
    assert found.preference.sum() + found.epistemic + found.aleatoric == pytest.approx(1)


@pytest.mark.parametrize(("noise", "reach"), [(1.0, 7), (0.0, 14)])
def test_logistic_support_matches_a_search_over_hypotheses(noise, reach):
    rng = np.random.default_rng(0)
    x = np.linspace(-2, 2, 8 if noise == 0 else 16)
    y, queries = x + noise * rng.normal(size=len(x)) > 0, np.array([-3, -1, -0.2, 0.1, 0.7, 5])
    axis = np.sinh(np.linspace(-1, 1, 1100) * np.arcsinh(reach if noise else 300))
    slope, offset = axis[:, None], axis
    log_likelihood = sum(
        log_expit((2 * b - 1) * (slope * a + offset)) for a, b in zip(x, y, strict=True)
    )
    ratio = np.exp(log_likelihood - log_likelihood.max())
    expected = [
        [max(np.minimum(ratio, s * (2 * expit(slope * q + offset) - 1)).max(), 0) for s in (-1, 1)]
        for q in queries
    ]
    found = dubio.PlausibilityClassifier().fit(x[:, None], y).plausibility(queries[:, None])
    assert found.support == pytest.approx(np.array(expected), abs=0.004)


@pytest.mark.parametrize("kind", ["logistic", "local"])
def test_plausibility_of_several_classes_loads_whole(kind, tmp_path):
    table, price = houses(300)
    X = table[["area"]].assign(
        garden=np.where(table.garden, "yes", "no"), price=price - 2 * table.area
    )
    model = dubio.PlausibilityClassifier(kind).fit(X, table.town)
    model.save(tmp_path / "model")
    assert dubio.load(tmp_path / "model").predict_frame(X).equals(model.predict_frame(X))
    assert model.score(X, table.town) > 0.85
    assert model.plausibility(X).epistemic.mean() < 0.25
    assert model.plausibility(X[:9].assign(garden="roof")).epistemic == pytest.approx(1, abs=1e-3)


def test_the_gaussian_approximation_is_close_with_many_rows():
    x = torch.randn(400, 1)
    y, queries = torch.bernoulli(x[:, 0].sigmoid()), torch.linspace(-1, 1, 9)[:, None]
    model = dubio.Model(torch.nn.Linear(1, 1), dubio.likelihoods.Bernoulli())
    dubio.fit(model, x, y, steps=300, batch_size=400)
    laplace = dubio.laplace(model.network, model.likelihood, [(x, y)], prior_precision=1e-6)
    found = dubio.approximate_plausibility(laplace.predict(queries))
    exact = dubio.PlausibilityClassifier().fit(x, y).plausibility(queries)
    assert found.approximate
    assert found.support == pytest.approx(exact.support, abs=0.01)
