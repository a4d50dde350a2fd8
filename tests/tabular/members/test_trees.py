from dataclasses import replace

import numpy as np
import pytest
import torch
from catboost import CatBoost

from dubio.tabular.members import boosting
from dubio.tabular.problem import Rows


@pytest.mark.parametrize("loss", ["RMSE", "Logloss", "MultiClass", "MultiRMSE"])
def test_a_forest_answers_as_catboost_does(loss):
    rng = np.random.default_rng(0)
    x, new = (rng.normal(size=(2, 200, 3)) * 4096).round().astype(np.float32) / 4096
    y = {"RMSE": x[:, 0] ** 2, "Logloss": x[:, 0] > 0, "MultiClass": x.argmax(1), "MultiRMSE": x}
    options = {"loss_function": loss, "iterations": 20, "depth": 4, "allow_writing_files": False}
    model = CatBoost(options | {"verbose": False}).fit(x, y[loss] * 1)
    expected = model.predict(new, "RawFormulaVal", ntree_end=15).reshape(200, -1)
    forest = boosting._forest(model, 15, torch.zeros(3))
    assert forest(Rows(torch.tensor(new).double())).numpy() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="do not match"):
        replace(forest, inputs=forest.inputs + 3)
