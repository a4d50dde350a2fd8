import gzip
import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from conftest import houses
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import dubio
from dubio.tabular import reading
from dubio.tabular.encoder import Encoder
from dubio.tabular.reading import read_batches
from dubio.tabular.writing import write_batches

CLEAN = "town,price,sold,code\nZürich,1234.5,2020-03-25,007\nBern,-2,2020-04-01,010\nChur,,,011\n"
EUROPEAN = (
    "town;price;sold;code\nZürich;1.234,50 €;25.03.2020;007\n"
    "Bern;-2,00 €;01.04.2020;010\nChur;n/a;?;011\n"
)
VARIANTS = {
    "tabs.tsv": CLEAN.replace(",", "\t").encode(),
    "pipes.txt": CLEAN.replace(",", "|").encode(),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": EUROPEAN.encode("cp1252"),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "title.csv": f"Sales\nby town, 2020\n\n{CLEAN}".encode(),
    "padded.csv": f"Sales,,,\n{CLEAN}\n,,,\n".replace("\n", ",,\n").encode(),
    "blanks.csv": CLEAN.replace(",", " , ").encode(),
    "dollars.csv": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2,", "($2),").encode(),
    "short_years.csv": CLEAN.replace("2020-03-25", "3/25/20")
    .replace("2020-04-01", "4/1/20")
    .encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(VARIANTS[name])
    table = dubio.read_table(tmp_path / name)
    assert table.town.tolist() == ["Zürich", "Bern", "Chur"]
    assert table.price.tolist() == pytest.approx([1234.5, -2, np.nan], nan_ok=True)
    assert table.sold[:2].tolist() == [pd.Timestamp("2020-03-25"), pd.Timestamp("2020-04-01")]
    assert table.code.tolist() == ["007", "010", "011"]


def test_decimal_commas_in_every_column(tmp_path):
    (tmp_path / "data.csv").write_text("Report, 2020\na;b\n1,5;2,5\n3,5;4,25\n")
    assert dubio.read_table(tmp_path / "data.csv").to_dict("list") == {
        "a": [1.5, 3.5],
        "b": [2.5, 4.25],
    }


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
    monkeypatch.setattr(reading, "BATCH_ROWS", 7)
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
    monkeypatch.setattr(reading, "BATCH_ROWS", 7)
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


@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(-1e9, 1e9).map(lambda v: round(v, 3)),
            st.sampled_from(["a b", "c", None]),
        ),
        min_size=1,
    ),
    st.sampled_from([".", ","]),
)
def test_encoding_is_the_same_from_text_and_for_any_batch(rows, mark):
    frame = pd.DataFrame([(0.5, "c"), *rows], columns=["n", "c"])
    typed = frame.assign(
        n=[None if pd.isna(v) else f" {v:.4f}".replace(".", mark) for v in frame.n],
        c=frame.c.str.upper(),
    )
    encoder = Encoder.fit(frame, True, [], dubio.Dialect(), {})
    expected = encoder.encode(encoder.read(frame)).numpy()
    assert not np.isinf(expected).any()
    assert encoder.encode(encoder.read(typed)).numpy() == pytest.approx(expected, nan_ok=True)
    assert encoder.encode(encoder.read(typed[-1:])).numpy() == pytest.approx(
        expected[-1:], nan_ok=True
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["01.02.20", "15.03.20"], [pd.Timestamp("2020-02-01"), pd.Timestamp("2020-03-15")]),
        (["18.00.00", "09.30.00"], [18, 9.5]),
        (["12:30 AM", "1:15 pm"], [0.5, 13.25]),
        (["9007199254740993", "9007199254740995"], ["9007199254740993", "9007199254740995"]),
        (["NA", "EU", "AS"], ["NA", "EU", "AS"]),
        (["+", "-"], ["+", "-"]),
        (["Yes", "yes ", "Yes"], ["Yes"] * 3),
    ],
)
def test_cells_that_look_like_something_else(cells, expected, tmp_path):
    pd.DataFrame({"a": cells}, pd.MultiIndex.from_arrays([range(len(cells))] * 2)).to_csv(
        tmp_path / "data.csv"
    )
    assert dubio.read_table(tmp_path / "data.csv").a.tolist() == expected


def test_a_new_ambiguous_number_is_refused_until_settled(command, tmp_path):
    x = np.linspace(1, 9, 60)
    dubio.Regressor("gp").fit(pd.DataFrame({"x": x}), 10 * x).save("model")
    (tmp_path / "new.csv").write_text("x;unused\n5,123;1.5\n")
    assert "--decimal" in command("predict", "model", "new.csv", fails=True)
    written = pd.read_csv(io.StringIO(command("predict", "model", "new.csv", "--decimal", ",")))
    assert written.y_pred[0] == pytest.approx(51.23, abs=0.1)


def test_parquet_cells_reach_a_csv_whole(tmp_path):
    cells = {
        "long": [list(range(2000)), [0.123456789012345]],
        "bytes": [b"\xff\x00", None],
        "id": [4006381333931.0, None],
        "text": ["=1+1", 'a,"b"'],
        "number": ["-2.5", "-2+3"],
    }
    parquet.write_table(pa.table(cells), tmp_path / "in.parquet")
    write_batches(tmp_path / "out.csv", read_batches(tmp_path / "in.parquet"))
    found = pd.read_csv(tmp_path / "out.csv", dtype=str, na_filter=False).to_dict("list")
    assert [json.loads(text) for text in found.pop("long")] == cells["long"]
    assert found == {
        "bytes": ["ff00", ""],
        "id": ["4006381333931", ""],
        "text": ["'=1+1", 'a,"b"'],
        "number": ["-2.5", "'-2+3"],
    }
