import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

import dubio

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


def test_a_zip_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.mkdir("tables")
        archive.writestr("__MACOSX/tables/._a.csv", b"\0\5")
        archive.writestr("tables/a.csv", "x,y\n1,2\n")
    assert dubio.read_table(tmp_path / "t.zip").to_dict("list") == {"x": [1], "y": [2]}
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("tables/b.csv", "x,y\n3,4\n")
    with pytest.raises(ValueError, match=r"one table.*a\.csv.*b\.csv"):
        dubio.read_table(tmp_path / "t.zip")


def test_the_default_partition_is_a_gap(tmp_path):
    table = pd.DataFrame({"x": [1, 2], "year": pd.array([2020, None], "Int64")})
    table.to_parquet(tmp_path / "rows", partition_cols=["year"])
    years = dubio.read_table(tmp_path / "rows")["year"]
    assert years[0] == 2020
    assert pd.isna(years[1])
