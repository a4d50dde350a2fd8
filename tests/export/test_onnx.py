import numpy as np
import onnxruntime
import pytest
import saved_models
from helpers import houses

import dubio


def test_onnx_serves_a_mixed_table(command, house_model):
    house_model.save("model")
    command("export", "model", "-o", "model.onnx", "--level", 0.8)
    table = houses(50, seed=1)[0]
    table.loc[0, "town"], table.loc[1, "area"] = "Oak", np.nan
    inputs = {
        "area": table.area.to_numpy(),
        "town": table.town.to_numpy(object),
        "garden": table.garden.to_numpy(float),
        "sold": table.sold.to_numpy("datetime64[s]").astype(float),
    }
    belief = house_model.predict_dist(table)
    expected = (
        belief.mean,
        belief.aleatoric_std,
        belief.epistemic_std,
        house_model.predict_interval(table, 0.8),
    )
    for found, wanted in zip(
        onnxruntime.InferenceSession("model.onnx").run(None, inputs), expected, strict=True
    ):
        assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("kind", ["counts", "two targets", "classes"])
@pytest.mark.usefixtures("brief_training")
def test_onnx_serves_a_matrix(kind, tmp_path):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=300) + 1e6, rng.lognormal(0, 2, 300)]
    y = rng.poisson(np.exp(1.5 * (X[:, 0] - 1e6)))
    y = np.c_[y, np.log(X[:, 1]) + rng.normal(size=300)] if kind == "two targets" else y
    model = (
        dubio.Classifier().fit(X, y.clip(max=2))
        if kind == "classes"
        else dubio.Regressor().fit(X, y)
    )
    dubio.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (X[:1] + 0.1, X + 0.1):
        belief = model.predict_dist(rows)
        if kind != "classes":
            expected = (
                belief.mean,
                belief.aleatoric_std,
                belief.epistemic_std,
                model.predict_interval(rows),
            )
        else:
            expected = belief.probs, belief.aleatoric, belief.epistemic, model.predict_set(rows)
        for found, wanted in zip(session.run(None, {"input": rows}), expected, strict=True):
            assert found == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(ValueError, match="method='gp'"):
        dubio.export_onnx(dubio.Regressor("gp").fit(*houses(30)), tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["neighbours", "repeated-values", "wide"])
def test_onnx_serves_every_step_that_has_a_graph_form(name, tmp_path):
    model = dubio.load(saved_models.FOLDER / "1" / "estimators" / f"{name}.dubio")
    rows = saved_models.ESTIMATORS[name][1]()
    dubio.export_onnx(model, tmp_path / "model.onnx")
    *_, epistemic_std, interval = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"input": rows}
    )
    assert epistemic_std == pytest.approx(model.predict_dist(rows).epistemic_std, rel=1e-4)
    assert interval == pytest.approx(model.predict_interval(rows), rel=1e-4, abs=1e-5)
