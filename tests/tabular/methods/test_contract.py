"""What every method promises, on both tasks."""

import numpy as np
import pytest
import torch
from scipy import stats

import dubio
from dubio import metrics
from dubio.tabular.methods import METHODS

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def table(n, task, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    score = X[:, 0] + np.sin(X[:, 1]) + 0.3 * rng.normal(size=n)
    return X, score if task == "Regressor" else np.array(["a", "b", "c"])[
        np.digitize(score, [-0.6, 0.6])
    ]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.mark.parametrize("task", ["Regressor", "Classifier"])
@pytest.mark.parametrize("method", METHODS)
def test_contract(method, task, device, tmp_path):
    state = torch.get_rng_state()
    model, again = (
        getattr(dubio, task)(method, device=device).fit(*table(150, task)) for _ in range(2)
    )
    X, y = table(600, task, seed=1)
    predictive = model.predict_dist(X)
    assert torch.get_rng_state().equal(state)

    assert (predictive.epistemic > 0).all()
    if task == "Regressor":
        regions = model.predict_interval(X)
        assert predictive[:5].sample(20_000, seed=0).var(0) == pytest.approx(
            predictive.total[:5], rel=0.08
        )
        assert np.median(predictive.aleatoric_std) == pytest.approx(0.3, rel=0.3)
    else:
        regions = model.predict_set(X)
        assert predictive.total == pytest.approx(
            -(predictive.probs * np.log(predictive.probs)).sum(1)
        )
    assert metrics.nll(y, predictive) < 0.55
    assert 0.83 < metrics.coverage(y, regions, classes=getattr(model, "classes_", None)) < 0.97

    is_number = task == "Regressor"
    spreads = predictive.std if is_number else (predictive.probs * (1 - predictive.probs)) ** 0.5
    for rows in (slice(300, 301), slice(None, None, -1), slice(257), slice(0)):
        gaps = abs(model.predict_dist(X[rows]).members - predictive.members[:, rows])
        assert (gaps <= 1e-5 * spreads[rows]).all()
        assert len(model.predict_frame(X[rows])) == len(X[rows])
    gap = model.predict_dist(np.array([[0.0, 0.0], [np.nan, 0.0]])).epistemic
    assert gap[1] > gap[0]

    model.save(tmp_path / "model")
    assert dubio.load(tmp_path / "model").predict_frame(X).equals(model.predict_frame(X))
    if device == "cpu":
        assert (again.predict_dist(X).total == predictive.total).all()


@pytest.mark.parametrize("task", ["Regressor", "Classifier"])
@pytest.mark.parametrize("method", METHODS)
def test_epistemic_uncertainty_falls_with_more_rows(method, task):
    X = table(300, task, seed=1)[0]
    few, many = (getattr(dubio, task)(method).fit(*table(n, task)) for n in (60, 600))
    assert many.predict_dist(X).epistemic.mean() < few.predict_dist(X).epistemic.mean() / 2


@pytest.mark.parametrize(
    ("method", "task"),
    [
        ("ensemble", "Regressor"),
        ("ensemble", "Classifier"),
        ("gp", "Regressor"),
        ("gp", "Classifier"),
    ],
)
def test_a_long_table_reaches_the_noise(method, task):
    """Only some folds are then scored, and a GP has inducing points."""
    model = getattr(dubio, task)(method).fit(*table(5200, task))
    X, y = table(4000, task, seed=1)
    score = X[:, 0] + np.sin(X[:, 1])
    if task == "Regressor":
        regions, best = model.predict_interval(X), -stats.norm(score, 0.3).logpdf(y).mean()
    else:
        below = stats.norm(score, 0.3).cdf([[-np.inf], [-0.6], [0.6], [np.inf]])
        probs = np.diff(below, axis=0).T[y[:, None] == model.classes_]
        regions, best = model.predict_set(X), -np.log(probs).mean()
    assert model.rows_["held out"] < 3000
    assert metrics.nll(y, model.predict_dist(X)) == pytest.approx(best, abs=0.02)
    covered = metrics.coverage(y, regions, classes=getattr(model, "classes_", None))
    assert covered == pytest.approx(0.9, abs=0.03)
    if method == "gp":
        assert len(model.fitted_.core.posteriors[0].points) < 1000


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("brief_training")
def test_a_constant_target_and_a_single_row(method):
    X = table(30, "Regressor")[0]
    predictive = dubio.Regressor(method).fit(X, np.full(30, 7.5)).predict_dist(X)
    assert predictive.mean == pytest.approx(7.5)
    assert (predictive.std < 1e-3).all()
    with pytest.raises(ValueError, match="at least 5 rows"):
        dubio.Regressor(method).fit(X[:1], [7.5])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("brief_training")
def test_answers_follow_the_units(method):
    X, y = table(60, "Regressor")
    y = (y + 1e9) - 1e9  # Shifted or not, it then has the same digits.
    results = []
    for scale, shift in [(1e6, 0), (1e-6, 0), (1, 1e9)]:
        model = dubio.Regressor(method, likelihood="normal", bounds=None)
        predictive = model.fit(
            X, (y * scale + shift)[:, None] if shift else y * scale
        ).predict_dist(X)
        results.append(np.stack([predictive.mean - shift, predictive.std]) / scale)
    assert results[1] == pytest.approx(results[0], abs=1e-6)
    assert results[2] == pytest.approx(results[0], abs=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_time_order_and_two_targets(method):
    X, y = table(400, "Regressor")
    y = np.stack([y, 10 * X[:, 1] - y], 1)
    model = dubio.Regressor(method).fit(X[:120], y[:120], time=np.arange(120))
    assert 0.8 < metrics.coverage(y[120:], model.predict_interval(X[120:])) < 0.98


@pytest.mark.parametrize("task", ["Regressor", "Classifier"])
@pytest.mark.parametrize("method", METHODS)
def test_a_model_with_no_time_to_train_still_covers(method, task):
    model = getattr(dubio, task)(method, time_limit=1e-6).fit(*table(400, task))
    X, y = table(1000, task, seed=1)
    regions_of = model.predict_interval if task == "Regressor" else model.predict_set
    classes = getattr(model, "classes_", None)
    # Untrained members disagree, so pooled they cover more than each did alone on its fold.
    assert metrics.coverage(y, regions_of(X), classes=classes) > 0.84
    model.calibrate(*table(1000, task, seed=2))
    assert metrics.coverage(y, regions_of(X), classes=classes) == pytest.approx(0.9, abs=0.045)
