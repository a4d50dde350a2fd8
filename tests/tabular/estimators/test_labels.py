"""A `Classifier` of several yes/no columns."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import dubio
from dubio import metrics


def tagged(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
    truth = expit(2 * X.to_numpy() - [0, 1, 2])
    has = rng.random((n, 3)) < truth
    y = {"late": has[:, 0], "lost": has[:, 1] * 1, "torn": np.where(has[:, 2], "Yes", "no")}
    return X, pd.DataFrame(y), truth


@pytest.fixture(scope="module")
def model():
    X, y, _ = tagged(500, 0)
    return dubio.Classifier("gp", keep_rows=True).fit(X, y.assign(lost=y.lost.mask(X.index < 5)))


def test_each_label_gets_its_probability_and_its_own_spelling(model):
    X, y, truth = tagged(3000, 1)
    assert model.classes_.tolist() == ["late", "lost", "torn"]
    assert model.rows_["left out"] == 5
    assert np.abs(model.predict_proba(X) - truth).mean() < 0.04
    assert (model.predict(X) == y.to_numpy()).mean() > 0.78
    belief = model.predict_dist(X)
    assert belief.epistemic.shape == (3000, 3)
    assert metrics.nll(y, belief) == pytest.approx(model.held_out_["log loss"][0], 0.1)
    backwards = y[y.columns[::-1]]
    assert (
        metrics.nll(backwards, belief)
        == -metrics.scorer("nll")(model, X, backwards)
        == metrics.nll(y, belief)
    )
    assert model.score(X, backwards) == (model.predict(X) == y.to_numpy()).all(1).mean()
    frame = model.predict_frame(X)
    np.testing.assert_allclose(frame.torn_prob, belief.probs[:, 2])
    assert set(frame.torn_pred) == {"Yes", "no"}


def test_sets_hold_their_share_of_a_rows_labels(model):
    X, y, _ = tagged(3000, 1)
    assert metrics.coverage(y, model.predict_set(X)) == pytest.approx(0.9, abs=0.03)
    fresh, outcomes, _ = tagged(3000, 2)
    calibrated = copy.copy(model).calibrate(fresh, outcomes[["torn", "late", "lost"]])
    assert metrics.coverage(y, calibrated.predict_set(X, 0.8)) == pytest.approx(0.8, abs=0.02)
    with pytest.raises(ValueError, match="training rows"):
        calibrated.calibrate(*tagged(500, 0)[:2])


def test_an_update_corrects_the_label_that_moved(model):
    X, y, _ = tagged(600, 3)
    updated = copy.copy(model).update(X, y.assign(torn="Yes"))
    change = (updated.predict_proba(X) - model.predict_proba(X)).mean(0)
    assert abs(change[0]) < 0.05 < 0.4 < change[2]


def test_other_classes_in_several_columns_are_refused():
    X, y, _ = tagged(60, 0)
    with pytest.raises(ValueError, match=r"in 'lost' a label must be.*got '2'"):
        dubio.Classifier().fit(X, y.assign(lost=2 * y.lost))


def test_the_command_line_fits_predicts_and_calibrates_labels(command):
    for seed, name in enumerate(["train.csv", "new.csv"]):
        pd.concat(tagged(200, seed)[:2], axis=1).to_csv(name, index=False)
    options = "-t late -t torn --drop lost --method gp --keep-rows -o model"
    assert "the labels 'late', 'torn'" in command("fit", "train.csv", *options.split())
    command("calibrate", "model", "new.csv", "-o", "model")
    command("predict", "model", "new.csv", "-o", "out.csv")
    found = pd.read_csv("out.csv")
    sets = found[["late_in_set", "torn_in_set"]].to_numpy()
    assert metrics.coverage(found[["late", "torn"]], sets) == pytest.approx(0.9, abs=0.02)
    assert "several labels" in command("evaluate", "model", "new.csv", fails=True)
