import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import houses

import dubio
from dubio.files.formats import grids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,y\n", "no rows"),
        ("a,a,y\n1,2,3\n", "more than one column named 'a'"),
        ("a,y\n1,2\n3,4,5\n", "more cells"),
        ("a,y\n" + "1,yes\n2,yes\n" * 5, "one class"),
        ("a,y\n" + "1,0.5\ninf,2\n" * 5, "'a' holds an infinite value (inf) in row 2"),
        ("a,y\n" + "01/02/2020,0.5\n03/04/2020,2\n" * 5, "--day-first"),
        ("a;y\n" + "1,234;1\n12;2\n" * 5, "--decimal"),
        ("a,y\n" + "".join(f"{i},{i}.5\n" for i in range(30)) + "ten,1\n", "row 31 has 'ten'"),
        ("a,yy\n1,2\n", "did you mean 'yy'"),
    ],
)
def test_mistakes_are_one_line_that_names_the_cause(text, message, command, tmp_path):
    (tmp_path / "data.csv").write_text(text)
    assert message in command("fit", "data.csv", "--target", "y", "-o", "model", fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_fit_predict_and_evaluate(command, tmp_path, monkeypatch):
    table, price = houses(200)
    table = table.assign(price=price.mask(table.index < 3, -200), code="007")
    table.to_csv("data.csv", index=False)
    summary = command("fit", "data.csv", "--target", "Price", "-o", "model", "--missing", "-200")
    assert "regression of price" in summary
    assert "197 used, 3 left out" in summary
    written = pd.read_csv(io.StringIO(command("predict", "model", "data.csv")), dtype={"code": str})
    assert (written.code == "007").all()
    expected = dubio.load("model").predict_interval(table)
    assert written[["price_lower", "price_upper"]].to_numpy() == pytest.approx(expected)
    scores = json.loads(command("evaluate", "model", "data.csv", "--json"))
    assert scores["coverage"] == pytest.approx(dubio.metrics.coverage(price[3:], expected[3:]))

    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(b"AREA,town,garden,sold,code\n,,,,\n"))
    )
    assert len(command("predict", "model", "-").splitlines()) == 2
    assert "would alter" in command("predict", "model", "data.csv", "-o", "./data.csv", fails=True)
    assert "between 0 and 1" in command("predict", "model", "data.csv", "--level", 90, fails=True)
    written.to_csv("twice.csv", index=False)
    assert "already has 'price_pred'" in command("predict", "model", "twice.csv", fails=True)


@pytest.mark.parametrize("ending", ["csv", "tsv.gz", "csv.zip", "parquet", "xlsx", "jsonl"])
def test_every_format_round_trips_in_batches(ending, command, house_model, monkeypatch):
    monkeypatch.setattr(grids, "BATCH_ROWS", 7)
    table = houses(20, seed=1)[0].assign(note=["=1+1", "-3.5", "@home", "plain"] * 5)
    house_model.save("model")
    table.to_parquet("data.parquet")
    command("predict", "model", "data.parquet", "-o", f"out.{ending}")
    written = dubio.read_table(f"out.{ending}")
    assert written.price_pred.to_numpy() == pytest.approx(house_model.predict(table))
    assert house_model.predict(written) == pytest.approx(house_model.predict(table))
    mark = "'" if "sv" in ending else ""
    assert written.note[:4].tolist() == [f"{mark}=1+1", "-3.5", f"{mark}@home", "plain"]
    if ending == "xlsx":
        assert openpyxl.load_workbook("out.xlsx").active["F2"].data_type == "s"
    if ending == "csv.zip":
        assert zipfile.is_zipfile("out.csv.zip")


@pytest.mark.parametrize("method", ["ensemble", "plausibility"])
def test_labels_come_back_as_typed(method, command):
    labels = ["007", " 007 ", "Yes", "Yes", "YES", "007"] * 10
    x = ["7" in label for label in labels] + np.random.default_rng(0).normal(0, 0.05, 60)
    pd.DataFrame({"x": x, "y": labels}).to_csv("data.csv", index=False)
    command("fit", "data.csv", "-t", "y", "-o", "model", "--method", method)
    written = pd.read_csv(io.StringIO(command("predict", "model", "data.csv")), dtype=str)
    assert written.y.tolist() == labels
    assert written.y_pred.tolist() == [label.strip().title() for label in labels]


def test_a_failure_midway_leaves_the_old_output(command, house_model, tmp_path, monkeypatch):
    monkeypatch.setattr(grids, "BATCH_ROWS", 7)
    house_model.save("model")
    houses(20)[0].assign(area=["80"] * 19 + ["big"]).to_csv("data.csv")
    (tmp_path / "out.csv").write_text("earlier")
    assert "row 20 has 'big'" in command(
        "predict", "model", "data.csv", "-o", "out.csv", fails=True
    )
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 3


def test_compare_ranks_methods(command):
    table, price = houses(120)
    table.assign(price=price).to_csv("data.csv", index=False)
    lines = command(
        "compare", "data.csv", "-t", "price", "--folds", 2, "--method", "gp", "--method", "laplace"
    ).splitlines()
    scores = [float(line.split()[1]) for line in lines[1:]]
    assert 5 < scores[0] <= scores[1] < 25


def test_help_imports_no_torch():
    code = "import sys, dubio.cli; sys.exit('torch' in sys.modules or 'pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_new_ambiguous_number_is_refused_until_settled(command, tmp_path):
    x = np.linspace(1, 9, 60)
    dubio.Regressor("gp").fit(pd.DataFrame({"x": x}), 10 * x).save("model")
    (tmp_path / "new.csv").write_text("x;unused\n5,123;1.5\n")
    assert "--decimal" in command("predict", "model", "new.csv", fails=True)
    written = pd.read_csv(io.StringIO(command("predict", "model", "new.csv", "--decimal", ",")))
    assert written.y_pred[0] == pytest.approx(51.23, abs=0.1)


def test_a_network_is_not_for_the_command_line(command):
    dubio.Energy().save("detector")
    assert "open it in Python" in command("export", "detector", "-o", "graph", fails=True)
