import json
from datetime import datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from dubio.files.reading import read_batches, read_cells, read_table
from dubio.files.writing import write_batches


def test_parquet_cells_reach_a_csv_whole(tmp_path):
    cells = {
        "long": [list(range(2000)), [0.123456789012345]],
        "bytes": [b"\xff\x00", None],
        "id": [4006381333931.0, None],
        "text": ["=1+1", 'a,"b"'],
        "number": ["-2.5", "-2+3"],
    }
    parquet.write_table(pa.table(cells), tmp_path / "in.parquet")
    write_batches(tmp_path / "out.csv", [read_cells(tmp_path / "in.parquet").frame])
    found = pd.read_csv(tmp_path / "out.csv", dtype=str, na_filter=False).to_dict("list")
    assert [json.loads(text) for text in found.pop("long")] == cells["long"]
    assert found == {
        "bytes": ["ff00", ""],
        "id": ["4006381333931", ""],
        "text": ["'=1+1", 'a,"b"'],
        "number": ["-2.5", "'-2+3"],
    }


def copied(source, target):
    write_batches(target, (batch.frame for batch in read_batches(source)))
    return target


def awkward_parquet(tmp_path):
    cells = {
        "id": [1234567890123456789, 1234567890123456788, None],
        "small": [1.23456789e-13, 0.1 + 0.2, None],
        "bound": [float("inf"), -float("inf"), 1.0],
        "moment": [datetime(2020, 1, 2, 3, 4, 5, 678901), datetime(1899, 5, 1), None],
        "usual": [datetime(2020, 1, 2, 3, 4, 5), None, None],
        "zoned": [pd.Timestamp("2020-06-01 12:00", tz="America/New_York"), None, None],
        "price": [Decimal("19.99"), Decimal("12345678901234567.89"), None],
        "text": ["=1+1", "Zoë\n", None],
    }
    parquet.write_table(pa.table(cells), tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


@pytest.mark.parametrize("name", ["out.json", "out.jsonl"])
def test_json_is_exact(tmp_path, name):
    text = copied(awkward_parquet(tmp_path), tmp_path / name).read_text("utf-8")
    rows = json.loads(text) if name == "out.json" else list(map(json.loads, text.splitlines()))
    assert {key: [row[key] for row in rows] for key in rows[0]} == {
        "id": [1234567890123456789, 1234567890123456788, None],
        "small": [1.23456789e-13, 0.1 + 0.2, None],
        "bound": ["inf", "-inf", 1.0],
        "moment": ["2020-01-02T03:04:05.678901", "1899-05-01T00:00:00", None],
        "usual": ["2020-01-02T03:04:05", None, None],
        "zoned": ["2020-06-01T12:00:00-04:00", None, None],
        "price": ["19.99", "12345678901234567.89", None],
        "text": ["=1+1", "Zoë\n", None],
    }


def test_a_sheet_is_exact(tmp_path):
    sheet = openpyxl.load_workbook(copied(awkward_parquet(tmp_path), tmp_path / "out.xlsx")).active
    assert {name: cells for name, *cells in sheet.iter_cols(values_only=True)} == {
        "id": ["1234567890123456789", "1234567890123456788", None],
        "small": [1.23456789e-13, 0.1 + 0.2, None],
        "bound": ["inf", "-inf", 1],
        "moment": ["2020-01-02T03:04:05.678901", "1899-05-01T00:00:00", None],
        "usual": [datetime(2020, 1, 2, 3, 4, 5), None, None],
        "zoned": ["2020-06-01T12:00:00-04:00", None, None],
        "price": [19.99, "12345678901234567.89", None],
        "text": ["=1+1", "Zoë\n", None],
    }
    assert sheet["H2"].data_type == "s"


ENDINGS = ["csv", "tsv.gz", "jsonl", "xlsx", "parquet"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_random_floats_come_back_equal(tmp_path, ending):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=200) * 10.0 ** rng.integers(-30, 30, 200)
    frames = [pd.DataFrame({"x": part, "kind": "a"}) for part in np.split(numbers, 2)]
    write_batches(tmp_path / f"out.{ending}", frames)
    assert list(map(float, read_cells(tmp_path / f"out.{ending}").frame["x"])) == list(numbers)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_folders_files_are_matched_by_name(tmp_path, ending):
    (folder := tmp_path / "rows").mkdir()
    parts = [{"a": [1], "b": [2], "c": [3]}, {"c": [6], "b": [5], "a": [4]}, {"b": [8], "a": [7]}]
    for number, part in enumerate(parts):
        parquet.write_table(pa.table(part), folder / f"{number}.parquet")
    found = read_table(copied(folder, tmp_path / f"out.{ending}")).astype(float).fillna(0)
    assert found.to_dict("list") == {"a": [1, 4, 7], "b": [2, 5, 8], "c": [3, 6, 0]}
    parquet.write_table(pa.table({"d": [9]}), folder / "9.parquet")
    with pytest.raises(ValueError, match="'d' is in some files"):
        copied(folder, tmp_path / f"other.{ending}")


def test_categories_may_grow_in_a_later_batch(tmp_path):
    levels = [["a", "b"], [f"level {number}" for number in range(300)]]
    frames = [pd.DataFrame({"kind": pd.Categorical(own)}) for own in levels]
    write_batches(tmp_path / "out.parquet", frames)
    assert pd.read_parquet(tmp_path / "out.parquet")["kind"].tolist() == levels[0] + levels[1]


@pytest.mark.parametrize("name", ["out.xls", "out.feather", "out.xlsx.gz"])
def test_an_unknown_ending_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="cannot tell a format"):
        write_batches(tmp_path / name, [pd.DataFrame({"a": [1]})])
    assert not list(tmp_path.iterdir())


def test_no_rows_make_an_empty_array(tmp_path):
    write_batches(tmp_path / "out.json", [pd.DataFrame({"a": []})])
    assert json.loads((tmp_path / "out.json").read_text()) == []
