import numpy as np
import pytest
import torch
from conftest import houses
from scipy.special import expit, log_expit

import dubio
from dubio import decisions, metrics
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


@pytest.mark.parametrize("risk", [0.1, 0.2])
def test_the_abstention_guarantee(risk):
    """The error rate at doubt d is d / 2, so accepting up to t has risk t / 4."""
    doubt, luck = np.random.default_rng(0).random((2, 300, 2000))
    thresholds = np.array(
        [
            decisions.abstention_threshold(d, u < d / 2, risk)
            for d, u in zip(doubt, luck, strict=True)
        ]
    )
    assert np.mean(thresholds / 4 > risk) <= 0.05
    assert thresholds.clip(0).mean() > 0.7 * 4 * risk


def test_too_few_rows_accept_nothing():
    assert decisions.abstention_threshold(np.arange(20), np.zeros(20), 0.05) == -np.inf


def test_risk_and_coverage_keep_ties_together():
    shares, risks = decisions.risk_coverage([3, 1, 1, 2], [1, 0, 1, 0])
    assert (shares.tolist(), risks.tolist()) == ([0.5, 0.75, 1], [0.5, 1 / 3, 0.5])


def test_rows_to_label_are_doubtful_and_distinct(house_model):
    table, _ = houses(200, seed=1)
    table.iloc[:6] = table.iloc[[0] * 6].assign(area=600.0)
    table.loc[6, "town"] = "Oak"
    picks = house_model.label_next(table, 5)
    assert 6 in picks
    assert (picks < 6).sum() == 1


def test_coverage_holds_for_each_class(town_model):
    model = dubio.Classifier()
    model.fitted_ = town_model.fitted_
    table, price = houses(8000, seed=1)
    X, y = table.assign(price=price - 25), table.town
    sets = model.calibrate(X[:4000], y[:4000]).predict_set(X[4000:], per_class=True)
    for position, town in enumerate(model.classes_):
        assert sets[y[4000:] == town, position].mean() > 0.87


def test_coverage_holds_in_each_group(house_model):
    model = dubio.Regressor()
    model.fitted_ = house_model.fitted_
    table, price = houses(6000, seed=1)
    price += 30 * (table.town == "Ash")
    intervals = model.calibrate(table[:3000], price[:3000], by="town").predict_interval(
        table, by="town"
    )
    for town in ("Ash", "Birch"):
        rows = (table.town == town) & (table.index >= 3000)
        assert metrics.coverage(price[rows], intervals[rows]) == pytest.approx(0.9, abs=0.035)
    assert model.predict_interval(table[:1], by=["new"])[0, 1] == np.inf
