"""An attacker reads a model file, and looks for the rows that it was fitted on."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from scipy.spatial.distance import cdist

import dubio


def patients(n=300):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(size=(n, 6))).add_prefix("test")
    table["name"] = [f"Patient{i} of the clinic" + " at night" * (i % 2) for i in range(n)]
    table["diagnosis"] = [f"Rare{i // 4}" if i < 60 else "usual" for i in range(n)]
    return table, table.test0 + rng.lognormal(size=n)


def opened(path):
    with safe_open(path, "pt") as file:
        names = file.keys()
        return file.metadata()["tree"], [file.get_tensor(name).double() for name in names]


def rows_recovered(model, path, table):
    """Every stored matrix is tried as rows: as they are encoded, or whitened for novelty."""
    fitted = model.fitted_
    x = fitted.layout.coordinates(fitted.encoder.encode(model.read_cells(table))).nan_to_num()
    forms = [x, (x - fitted.novelty.centre) @ fitted.novelty.whitening]
    n_found = 0
    for stored in (t for t in opened(path)[1] if t.ndim == 2 and t.shape[1] == x.shape[1]):
        for rows in forms:
            apart = np.sort(cdist(rows, rows), 1)[:, 1]
            n_found = max(n_found, (cdist(rows, stored).min(1) < apart / 5).sum())
    return n_found


@pytest.mark.parametrize("classifies", [False, True])
def test_a_default_file_gives_no_row_away(classifies, tmp_path, recwarn):
    table, y = patients()
    model = dubio.Classifier().fit(table, y > 2) if classifies else dubio.Regressor().fit(table, y)
    model.save(tmp_path / "model")
    assert not recwarn
    assert rows_recovered(model, tmp_path / "model", table) == 0
    header, tensors = opened(tmp_path / "model")
    assert "usual" in header
    assert not any(word in header.casefold() for word in ("patient1", "rare1"))
    in_header = []
    json.loads(header, parse_float=lambda text: in_header.append(float(text)))
    stored = np.concatenate([in_header, *(t.flatten().numpy() for t in tensors)])
    encoded = model.fitted_.encoder.encode(model.read_cells(table))[:, :2]
    assert not np.isin(np.c_[table.iloc[:, :6], y, encoded], stored).any()
    assert not any(t.shape == (len(y),) and t.equal(torch.tensor(y > 2).double()) for t in tensors)


def test_the_same_attack_succeeds_on_a_gp_which_says_so(tmp_path, command):
    table, y = patients(100)
    model = dubio.Regressor("gp").fit(table, y)
    with pytest.warns(UserWarning, match="holds its training rows"):
        model.save(tmp_path / "model")
    assert rows_recovered(model, tmp_path / "model", table) == 100
    table.assign(y=y).to_csv("t.csv", index=False)
    assert "holds its training rows" in command(
        "fit", "t.csv", "-t", "y", "-o", "m", "--method", "gp"
    )
    assert "Gaussian process" in command("fit", "t.csv", "-t", "y", "-o", "m", "--keep-rows")


@pytest.mark.usefixtures("brief_training")
def test_an_exported_graph_holds_no_rare_value(tmp_path):
    table, y = patients()
    dubio.export_onnx(dubio.Regressor().fit(table.drop(columns="name"), y), tmp_path / "model")
    assert b"rare1" not in onnx.load(tmp_path / "model").SerializeToString().lower()


def test_a_column_that_few_rows_fill_gives_none_of_them_away(tmp_path):
    table, y = patients()
    table = table.assign(lab=np.nan, pay=0.0, dose=None)
    table.loc[9, ["lab", "pay", "dose"]] = 31337.25, 4242.42, "17 methadone"
    dubio.Regressor().fit(table, y).save(tmp_path / "model")
    header, tensors = opened(tmp_path / "model")
    assert not any(text in header for text in ("31337", "4242.4", "methadone"))
    assert not any(np.isclose(t[..., None], [4242.42, 4242.42 / 5]).any() for t in tensors)


def test_every_cluster_has_ten_rows():
    from dubio.tabular.features.novelty import Clusters

    points = torch.cat([torch.randn(500, 3), 1000 + torch.randn(4, 3)])[torch.randperm(504)]
    # Were the four far rows a cluster of their own, its mean would lie among them.
    assert Clusters.fit(points).means.max() < 4 * 1000 / 10 + 5
