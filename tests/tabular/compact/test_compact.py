"""A compact model keeps its teacher's answers, and its caution."""

import copy
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import houses, shop_sales
from scipy import integrate
from sklearn.linear_model import LinearRegression

import dubio
from dubio import metrics
from dubio.predictive.piecewise import PiecewiseNormal


@pytest.fixture(scope="module")
def compact(house_model):
    return house_model.compact(houses(600)[0])


def strange_houses():
    table = houses(200, seed=4)[0]
    numbers = table.select_dtypes("float").columns
    return {
        "a new town": table.assign(town="Atlantis"),
        "a gap": table.assign(**{numbers[0]: np.nan}),
        "beyond the range": table.assign(**{numbers[0]: 2 * table[numbers[0]].max()}),
        "other units": table.assign(**{numbers[0]: 1000 * table[numbers[0]]}),
    }


def test_a_piecewise_normal_has_its_mean_spread_and_quantiles():
    slopes = torch.tensor([3.0, 0.5, 1.0, 2.0], dtype=torch.float64)
    family = PiecewiseNormal.of(torch.tensor(2.0).double(), slopes, (-1.0, 0.0, 1.5))
    z = torch.linspace(-30, 30, 200_001, dtype=torch.float64)
    moments = [integrate.trapezoid(family.log_prob(z).exp() * z**power, z) for power in range(3)]
    assert moments == pytest.approx([1, 2, 4 + float(family.variance)], 1e-3)
    probits = torch.linspace(-4, 4, 17, dtype=torch.float64)
    torch.testing.assert_close(family.cdf(family.at_probit(probits)), torch.special.ndtr(probits))
    torch.testing.assert_close(family.log_mass(z[90_000], z[-1]).exp(), 1 - family.cdf(z[90_000]))


def test_it_follows_its_teacher_and_says_how_closely(house_model, compact):
    X, y = houses(2000, seed=3)
    theirs, own = house_model.predict_dist(X), compact.predict_dist(X)
    assert metrics.crps(y, own) < 1.02 * metrics.crps(y, theirs)
    assert metrics.coverage(y, compact.predict_interval(X)) == pytest.approx(
        metrics.coverage(y, house_model.predict_interval(X)), abs=0.02
    )
    assert np.median(own.aleatoric / theirs.aleatoric) == pytest.approx(1, abs=0.1)
    assert np.median(own.epistemic / theirs.epistemic) == pytest.approx(1, abs=0.4)
    gap = np.sqrt(np.mean(((own.mean - theirs.mean) / theirs.std) ** 2))
    assert compact.fidelity_["gap in standard deviations"] == pytest.approx(gap, 0.5)
    assert house_model.fidelity_ == {}
    np.testing.assert_allclose(own[:3].sample(4000, seed=0).std(0), own.std[:3], 0.1)


@pytest.mark.parametrize("name", strange_houses())
def test_it_stays_cautious(house_model, compact, name):
    rows = strange_houses()[name]
    theirs, own = (np.diff(model.predict_interval(rows)).mean() for model in (house_model, compact))
    assert own == pytest.approx(theirs, 0.2)
    assert (compact.novelty(rows) == house_model.novelty(rows)).all()


def test_rows_that_lack_part_of_the_training_rows_are_refused(house_model):
    table = houses(600)[0]
    for rows in (
        table.nsmallest(300, "area"),
        table.assign(area=12 * table.area),
        table[:1].loc[[0] * 99],
    ):
        with pytest.raises(ValueError, match="hardly have the values of 'area'"):
            house_model.compact(rows)


def test_a_rare_level_that_the_rows_lack_is_still_taught():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"x": rng.normal(size=400), "kind": rng.choice(list("abc"), 400, p=[0.5, 0.46, 0.04])}
    )
    is_rare = X.kind == "c"
    model = dubio.Regressor("gp").fit(X, X.x + 4 * is_rare + rng.normal(0, 0.3, 400))
    small = model.compact(X[~is_rare])
    assert small.predict(X[is_rare]) == pytest.approx(model.predict(X[is_rare]), abs=0.3)


def test_it_calibrates_updates_saves_and_exports(house_model, compact, tmp_path):
    (X, y), (new, outcomes) = houses(500, seed=5), houses(1000, seed=6)
    intervals = copy.copy(compact).calibrate(X, 1.1 * y).predict_interval(new)
    assert metrics.coverage(1.1 * outcomes, intervals) == pytest.approx(0.9, abs=0.05)
    theirs, own = (copy.copy(one).update(X, 1.1 * y).predict(new) for one in (house_model, compact))
    assert own.mean() == pytest.approx(theirs.mean(), 0.005)
    assert (own.mean() - compact.predict(new).mean()) / (0.1 * outcomes.mean()) > 0.5
    compact.save(tmp_path / "model")
    rows = pd.concat([own[:3] for own in (new, *strange_houses().values())])
    expected = compact.predict_interval(rows)
    assert (dubio.load(tmp_path / "model").predict_interval(rows) == expected).all()
    dubio.export_onnx(compact, tmp_path / "graph.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    rows["sold"] = rows.sold.to_numpy("datetime64[s]").astype(float)
    inputs = {
        own.name: rows[own.name].to_numpy(object if "string" in own.type else float)
        for own in session.get_inputs()
    }
    np.testing.assert_allclose(session.run(None, inputs)[-1], expected, 1e-4)


def test_classes_keep_their_probabilities_split_and_sets(town_model):
    def rows(n, seed):
        table, price = houses(n, seed=seed)
        return table.drop(columns="town").assign(price=price)

    compact, new = town_model.compact(rows(400, 0)), rows(1000, 1)
    theirs, own = town_model.predict_dist(new), compact.predict_dist(new)
    assert abs(own.probs - theirs.probs).mean() < 0.02
    assert np.median(own.epistemic / theirs.epistemic) == pytest.approx(1, abs=0.2)
    assert (compact.predict_set(new) == town_model.predict_set(new)).mean() > 0.95
    far = new.assign(price=5 * new.price)
    theirs, own = (model.predict_dist(far).epistemic.mean() for model in (town_model, compact))
    assert own == pytest.approx(theirs, 0.3)


@pytest.mark.parametrize("options", [{"method": "gp"}, {"estimator": LinearRegression()}])
def test_any_method_with_several_targets_can_be_compacted(options):
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = X @ [[1, 0], [2, 30]] + np.random.default_rng(1).normal(size=(400, 2))
    model = dubio.Regressor(**options).fit(X[:200], y[:200])
    compact = model.compact(X[:200])
    scores = [metrics.crps(y[200:], own.predict_dist(X[200:])) for own in (model, compact)]
    assert scores[1] < 1.03 * scores[0]
    assert compact.estimator is None
    with pytest.raises(ValueError, match="compact already"):
        compact.compact(X)


def test_forecasts_keep_their_level_and_trend(shops):
    model, later, sales = shops
    compact = model.compact(shop_sales(330)[0][:800])
    theirs, own = (metrics.crps(sales, one.predict_dist(later)) for one in (model, compact))
    assert own < 1.04 * theirs


def test_the_commands_compact_and_describe(house_model, command):
    house_model.save("model")
    houses(600)[0].to_csv("rows.csv", index=False)
    assert "more CRPS" in command("compact", "model", "rows.csv", "-o", "small")
    found = json.loads(command("info", "small", "--json"))
    assert found["format"] == dubio.storage.FORMAT_VERSION
    assert found["columns"] == house_model.columns_
    assert found["held_out"]["CRPS"]["model"] == house_model.held_out_["CRPS"][0]
    assert [member["name"] for member in found["members"]] == ["compact network"]
    assert "It holds no training rows." in command("info", "model")
    assert "fitted on 600 rows" in repr(house_model)


def test_predict_starts_without_the_libraries_that_only_fitting_needs(house_model, tmp_path):
    house_model.save(tmp_path / "model")
    houses(3)[0].to_csv(tmp_path / "rows.csv", index=False)
    arguments = [sys.executable, "-X", "importtime", "-m", "dubio", "predict", "model", "rows.csv"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"sklearn", "scipy", "matplotlib", "catboost"}
