"""Sets, decisions and the report, where one class is rare."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import houses
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import dubio

COSTS = {"bad": {"good": 10}, "good": {"bad": 1}}


def loans(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 2)), columns=["rate", "income"])
    chance = expit(X.rate - 0.5 * X.income - 3.3)
    return X, pd.Series(np.where(rng.random(n) < chance, "bad", "good"), name="loan")


@pytest.fixture(scope="module")
def model():
    return dubio.Classifier().fit(*loans(3000, 0))


def test_the_default_sets_cover_the_rare_class(model):
    X, y = loans(20_000, 1)
    assert model.predict_set(X)[y == "bad", 0].mean() == pytest.approx(0.9, abs=0.06)
    assert model.predict_set(X, per_class=False)[y == "bad", 0].mean() < 0.05
    written = model.predict_frame(X[:500]).loan_set.str.contains("bad")
    assert written.tolist() == model.predict_set(X[:500])[:, 0].tolist()


def test_the_report_fails_the_smallest_sets_and_names_the_class(model):
    X, y = loans(3000, 1)
    report = dubio.evaluate(model, X, y)
    assert "fail" not in [verdict.state for verdict in report.verdicts]
    failed = [v for v in dubio.evaluate(model, X, y, per_class=False).verdicts if v.state == "fail"]
    assert failed[0].answer == "No. They miss 'bad' too often."
    probs, share = model.predict_proba(X), (loans(3000, 0)[1] == "bad").mean()
    assert report.scores["auc"] == pytest.approx(roc_auc_score(y == "bad", probs[:, 0]))
    assert report.baseline["log_loss"] == pytest.approx(log_loss(y == "bad", [share] * 3000))
    assert report.classes.recall["bad"] == pytest.approx(
        (model.predict(X)[y == "bad"] == "bad").mean()
    )
    assert report.classes.expected["bad"] == pytest.approx(probs[:, 0].sum())
    assert "Each class" in report._repr_html_()


def test_the_report_notices_a_class_that_has_become_commoner_and_a_useless_model(model):
    X, y = loans(3000, 1)
    found = {v.question: v for v in dubio.evaluate(model, X, y.mask(X.index < 200, "bad")).verdicts}
    assert "rows of 'bad'" in found["Is it right on average?"].details[0]
    found = {v.question: v for v in dubio.evaluate(model, -X, y).verdicts}
    assert found["Is it better than ignoring the inputs?"].state == "fail"


def test_the_report_shows_a_numbers_bias_beside_the_baseline(house_model):
    X, y = houses(1000, seed=3)
    shift = 0.4 * (house_model.predict(X) - y).std()
    usual, moved = (dubio.evaluate(house_model, X, y + own) for own in (0, shift))
    states = [
        {v.question: v.state for v in own.verdicts}["Is it right on average?"]
        for own in (usual, moved)
    ]
    assert states == ["pass", "fail"]
    assert moved.scores["bias"] == pytest.approx(usual.scores["bias"] - shift)
    training = np.asarray(houses(600)[1])
    assert usual.baseline["bias"] == pytest.approx(training.mean() - y.mean(), abs=1e-5 * y.std())
    crps = (
        abs(training[:, None] - np.asarray(y)).mean() - abs(training[:, None] - training).mean() / 2
    )
    assert usual.baseline["crps"] == pytest.approx(crps, 0.005)


def test_decide_gives_the_cheapest_label_however_the_costs_are_written(model):
    X, y = loans(5000, 1)
    chance = model.predict_proba(X)[:, 0]
    frame = pd.DataFrame([[0, 1], [10, 0]], ["good", "bad"], ["good", "bad"])
    for costs in (COSTS, [[0, 10], [1, 0]], frame.to_dict("index")):
        assert ((model.decide(X, costs) == "bad") == (chance > 1 / 11)).all()
    decided, likeliest = (
        np.where(y == "bad", 10, 1) @ (own != y)
        for own in (model.decide(X, COSTS), model.predict(X))
    )
    assert decided < 0.85 * likeliest
    is_referred = pd.isna(model.decide(X, COSTS, referral_cost=0.5))
    assert (is_referred == ((chance > 0.05) & (chance < 0.5))).all()


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"bad": {"good": 10}}, r"costs\['good'\]\['bad'\] is missing"),
        ({"Bad": {"good": 1}}, "names 'Bad'"),
        ([1, 10], "a row and a column for each class"),
    ],
)
def test_unclear_costs_are_refused(model, costs, message):
    with pytest.raises(ValueError, match=message):
        model.decide(loans(5, 0)[0], costs)


def test_the_command_line_covers_counts_and_explains(model, command):
    X, y = loans(800, 1)
    model.save("model")
    X.assign(loan=y, branch=["north", "south"] * 400).to_csv("new.csv", index=False)
    for option, per_class in (("", None), ("--no-per-class", False)):
        command(*f"predict model new.csv -o out.csv {option}".split())
        assert pd.read_csv("out.csv").loan_set.equals(
            model.predict_frame(X, per_class=per_class).loan_set
        )
        assert ("miss 'bad'" in command(*f"evaluate model new.csv {option}".split())) == bool(
            option
        )
    scores = json.loads(command(*["evaluate", "model", "new.csv", "--json"]))
    assert scores["log_loss"] < scores["baseline_log_loss"]
    command(*["predict", "model", "new.csv", "-o", "totals.csv", "--total", "--by", "branch"])
    totals = pd.read_csv("totals.csv", index_col=["branch", "loan"])
    assert totals.pred["north", "bad"] == pytest.approx(model.predict_proba(X[::2])[:, 0].sum())
    command(*["predict", "model", "new.csv", "-o", "out.csv", "--explain"])
    found = pd.read_csv("out.csv")
    np.testing.assert_allclose(
        found.filter(like="loan_prob_bad_").sum(axis=1), found.loan_prob_bad, 1e-5
    )
    assert "for numbers" in command(*["predict", "model", "new.csv", "--above", "3"], fails=True)


def test_the_command_line_adds_quantiles_and_chances(house_model, command):
    X, y = houses(10, seed=1)
    X.to_csv("new.csv", index=False)
    house_model.save("model")
    limit = round(float(y.mean()))
    command(*f"predict model new.csv -o out.csv --quantile 0.99 --above {limit}".split())
    found, belief = pd.read_csv("out.csv"), house_model.predict_dist(X)
    np.testing.assert_allclose(
        found.filter(like="_quantile_0.99").squeeze(), belief.quantile(0.99), 1e-5
    )
    np.testing.assert_allclose(
        found.filter(like=f"_above_{limit}").squeeze(), 1 - belief.cdf(limit), atol=1e-5
    )
