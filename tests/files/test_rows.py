"""No row is lost, merged or shifted, wherever the table lies in its file."""

import gzip
import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from helpers import houses

import dubio
from dubio import Dialect
from dubio.files.formats import grids
from dubio.files.reading import read_batches
from dubio.tabular.answering import predictor


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="data.csv", **options):
        (tmp_path / name).write_text(text)
        return dubio.read_table(tmp_path / name, Dialect(**options))

    return from_text


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("column", [1, 2])
@pytest.mark.parametrize("closing", [None, (11, 0), (510, 0), (510, 1)])
def test_a_stray_quote_is_refused_by_its_line(read, separator, column, closing):
    rows = [[str(i), f"item {i}", f"note {i}"] for i in range(600)]
    rows[10][column] = '"Big sale'
    if closing:
        rows[closing[0]][(column - 1 + closing[1]) % 2 + 1] = 'pipe 12"'
    with pytest.raises(ValueError, match=r"quote.*line 12 |line 12 .*quote"):
        read("\n".join(map(separator.join, [["y", "item", "note"], *rows])))


def test_a_quote_inside_a_cell_is_kept(read):
    assert read('y,item\n1,pipe 12"\n2,nail 3"\n')["item"].tolist() == ['pipe 12"', 'nail 3"']


def test_a_short_row_is_refused(read):
    with pytest.raises(ValueError, match=r"line 3 .* fewer cells"):
        read("age,income,rooms\n30,52000,3\n71000,5\n41,60000,4\n")


@pytest.mark.parametrize("line", ["a;b;c;d", "a,b,c", "1|2", "Springfield, IL", 'say "hi"'])
def test_a_long_quoted_cell_of_many_lines_is_one_cell(read, line):
    table = pd.DataFrame({"id": range(5), "text": "\n".join([line] * 1500), "y": 1.5})
    assert read(table.to_csv(index=False)).shape == (5, 3)


def test_addresses_on_two_lines_are_not_taken_for_rows(read):
    table = pd.DataFrame({"id": range(9), "address": "12 Main St\nSpringfield, IL"})
    assert read(table.to_csv(index=False)).shape == (9, 2)


@pytest.mark.parametrize(
    "text", ["108,392.5\n19,46.2\n13,15.7\n", "  108  392.5\n   19   46.2\n   13   15.7\n"]
)
def test_a_file_without_a_header(read, text):
    with pytest.raises(ValueError, match="--no-header"):
        read(text)
    expected = {"x0": [108, 19, 13], "x1": [392.5, 46.2, 15.7]}
    assert read(text, header=None).to_dict("list") == expected


@pytest.mark.parametrize("names", ["land,2019,2020", "0,1,2", ",0,1", "400,410,420"])
def test_names_may_be_numbers_in_order(read, names):
    assert len(read(f"{names}\n7,1.5,2.5\n8,3.5,4.5\n")) == 2


def test_two_header_rows(read):
    text = ",X1,Y\nid,limit,default\n1,200,0\n2,300,1\n"
    with pytest.raises(ValueError, match="--header 1 or --header 2"):
        read(text)
    assert read(text, header=2).to_dict("list") == {
        "id": [1, 2],
        "limit": [200, 300],
        "default": [0, 1],
    }
    assert read(text, header=1).X1.tolist() == [200, 300]


def test_a_model_without_a_header_takes_all_columns_or_the_inputs(command):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savetxt("all.data", np.c_[x @ [1, -3], x])
    np.savetxt("inputs.data", x)
    assert "40 used" in command("fit", "all.data", "-t", "x0", "-o", "model", "--no-header")
    outputs = (
        command("predict", "model", f"{name}.data", "--no-header") for name in ("all", "inputs")
    )
    whole, alone = (pd.read_csv(io.StringIO(text)).x0_pred for text in outputs)
    assert whole.equals(alone)


def workbook(path, sheets, hidden=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.active = len(sheets) - 1
    book.save(path)
    return path


DATA = [["a", "y"], [1, 2.5], [3, 4.5], [5, 6.5]]


def test_a_table_on_a_later_sheet(tmp_path):
    path = workbook(
        tmp_path / "t.xlsx", {"About": [["a", "an input"], ["y", "a price"]], "Data": DATA}
    )
    with pytest.raises(ValueError, match=r"--sheet.*'Data'"):
        dubio.read_table(path)
    for sheet in ("data", 2):
        assert dubio.read_table(path, Dialect(sheet=sheet)).a.tolist() == [1, 3, 5]


def test_a_missing_column_names_the_other_sheets(command, tmp_path):
    workbook(tmp_path / "t.xlsx", {"Rates": [["year", "rate"], [2020, 0.5]], "Data": DATA})
    assert "--sheet" in command("fit", "t.xlsx", "-t", "y", "-o", "model", fails=True)


def test_a_hidden_sheet_is_passed_over(tmp_path):
    path = workbook(
        tmp_path / "t.xlsx", {"Old": [["a", "y"], [9, 9]], "Data": DATA}, hidden=["Old"]
    )
    assert dubio.read_table(path).a.tolist() == [1, 3, 5]


def test_formulas_need_their_saved_values(tmp_path):
    with pytest.raises(ValueError, match="formula in B5 has no saved value"):
        dubio.read_table(workbook(tmp_path / "t.xlsx", {"Data": [*DATA, [7, "=A5+1.5"]]}))

    def with_result(result):
        with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["a", "y"])
            sheet.write(1, 0, 7)
            sheet.write_formula(1, 1, "=A2+1.5", value=result)
        return dubio.read_table(tmp_path / "t.xlsx")

    assert with_result(8.5).y.tolist() == [8.5]
    with pytest.raises(ValueError, match="no saved value"):
        with_result(0)


RECORDS = [{"a": 1, "b": "x"}, {"a": 2.5, "b": "y"}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps({"rows": RECORDS, "count": 2}),
        pd.DataFrame(RECORDS).to_json(orient="split"),
        "\n".join(map(json.dumps, RECORDS)),
        pd.DataFrame(RECORDS).to_json(),
        json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    ],
)
def test_json_in_each_usual_shape(read, text):
    assert read(text, "data.json").to_dict("records") == RECORDS


def test_one_json_object_from_standard_input(command, house_model, monkeypatch):
    house_model.save("model")
    record = {"area": 80.5, "town": "Ash", "garden": True, "sold": "2020-05-01"}
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(record, indent=1).encode()))
    )
    command("predict", "model", "-", "-o", "out.json")
    (answer,) = pd.read_json("out.json").to_dict("records")
    assert answer["price_pred"] == pytest.approx(house_model.predict(record)[0])


def test_records_and_series_are_tables(house_model):
    table = houses(3)[0]
    expected = house_model.predict(table)
    assert house_model.predict(table.to_dict("records")) == pytest.approx(expected)
    assert house_model.predict(table.to_dict("list")) == pytest.approx(expected)
    assert house_model.predict(table.iloc[1]) == pytest.approx(expected[1:2])
    assert house_model.predict(table.iloc[1].to_dict()) == pytest.approx(expected[1:2])


@pytest.mark.parametrize("start", [b"a,b\n1,", b'a,b\n1,"'])
@pytest.mark.parametrize("filler", [b"x", b"xxxxxxx\n"])
def test_an_endless_cell_is_refused_before_the_file_ends(tmp_path, start, filler):
    part = gzip.compress(filler * (1_000_000 // len(filler)))
    # Reading to the end would find the damage there, and blame that.
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(start) + part * 40 + b"damage")
    with pytest.raises(ValueError, match=r"characters|fewer cells"):
        dubio.read_table(tmp_path / "t.csv.gz")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_wide_tables_come_in_fewer_rows_at_a_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr(grids, "BATCH_CELLS", 2000)
    table = pd.DataFrame(np.arange(5000.0).reshape(25, 200)).add_prefix("c")
    getattr(table, f"to_{name[2:]}")(tmp_path / name, index=False)
    frames = [batch.frame.astype(float) for batch in read_batches(tmp_path / name)]
    assert list(map(len, frames)) == [10, 10, 5]
    assert (pd.concat(frames) == table).all(axis=None)


def test_answers_are_the_same_in_small_chunks(house_model, town_model, monkeypatch):
    table, price = houses(50)
    table = table.assign(price=price, area=table.area.mask(table.index > 40, 900))
    models = house_model, town_model
    whole = [(m.predict_dist(table).to_frame(), m.label_next(table[:40]).tolist()) for m in models]
    monkeypatch.setattr(predictor, "_READ_CELLS", 100)
    monkeypatch.setattr(predictor, "_CHUNK_CELLS", 40)
    for model, (answers, chosen) in zip(models, whole, strict=True):
        pd.testing.assert_frame_equal(model.predict_dist(table).to_frame(), answers)
        assert model.label_next(table[:40]).tolist() == chosen


def test_readings_below_a_limit_are_not_a_second_header(read):
    assert len(read("g,x,z\nnorth,<0.5,<1\n" + "south,1,2\n" * 5, header=1)) == 6


def test_a_title_of_several_cells_is_not_taken_for_the_header(read):
    with pytest.raises(ValueError, match="--header 3"):
        read("Sales, by region, 2024\n\ng,h,y\n" + "north,a,2\n" * 5)


@pytest.mark.parametrize(("label", "summary"), [("Total", sum), ("", sum), ("Average", np.mean)])
def test_a_row_that_sums_up_the_others_is_refused(command, label, summary):
    y = np.arange(20) * 1.5
    table = pd.DataFrame({"kind": ["a"] * 20 + [label], "y": [*y, summary(y)]})
    table.to_csv("t.csv", index=False)
    assert "row 21 sums up" in command("fit", "t.csv", "-t", "y", "-o", "model", fails=True)
