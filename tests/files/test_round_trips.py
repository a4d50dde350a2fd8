"""Random tables go through `dubio predict`, from each format into each."""

import csv
import json
import random
from datetime import datetime, timedelta, timezone
from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from openpyxl.utils.escape import unescape
from pyarrow import parquet

import dubio

FORMATS = ["csv", "tsv", "jsonl", "json", "xlsx", "parquet"]
PIECES = [
    '"',
    '""',
    ",",
    ";",
    "\t",
    "\n",
    "\r\n",
    " ",
    "é",
    "字",
    "'",
    "\\",
    "NA",
    "007",
    "1e5",
    "a",
]


def random_cells(seed, n_rows=12):
    rng = random.Random(seed)
    zone = timezone(timedelta(minutes=rng.choice([-300, 0, 330])))

    def moment():
        return datetime(1890, 1, 1) + timedelta(microseconds=rng.randrange(5 * 10**15))

    makers = {
        "text": lambda: "t" + "".join(rng.choices(PIECES, k=rng.randrange(8))),
        "id": lambda: rng.randrange(10**18, 9 * 10**18),
        "tiny": lambda: rng.uniform(-1, 1) * 10.0 ** rng.randrange(-30, 5),
        "naive": moment,
        "zoned": lambda: moment().replace(tzinfo=zone),
    }
    cells = {
        name: [None if rng.random() < 0.2 else make() for _ in range(n_rows)]
        for name, make in makers.items()
    }
    return {"x": [rng.randrange(100) / 8 for _ in range(n_rows)]} | cells


def write(cells, path):
    """By other code than dubio's."""
    rows = [list(cells), *zip(*cells.values(), strict=True)]
    records = [dict(zip(cells, row, strict=True)) for row in rows[1:]]
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(cells), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, default=str))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(record, default=str) for record in records))
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, [row[0], *(c and str(c) for c in row[1:])])
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(rows)


def read(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_bytes().splitlines()))
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        unescaped = [[unescape(c) if isinstance(c, str) else c for c in row] for row in rows]
        return [dict(zip(names, row, strict=True)) for row in unescaped]
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


def is_same(given, found):
    if given is None or found is None:
        return given is None and found in (None, "")
    if isinstance(given, datetime):
        return pd.Timestamp(found) == given and pd.Timestamp(found).utcoffset() == given.utcoffset()
    return type(given)(found) == given


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model"
    x = np.arange(30) / 2
    dubio.Regressor().fit(pd.DataFrame({"x": x}), 2 * x).save(path)
    return path


@pytest.mark.parametrize(("source", "target"), list(product(FORMATS, FORMATS)))
def test_every_cell_comes_back(source, target, model_file, command, tmp_path):
    for seed in range(3):
        cells = random_cells(f"{source} {target} {seed}")
        write(cells, tmp_path / f"in.{source}")
        command("predict", model_file, f"in.{source}", "-o", f"out.{target}")
        records = read(tmp_path / f"out.{target}")
        for name, column in cells.items():
            for given, record in zip(column, records, strict=True):
                assert is_same(given, record[name]), (name, given, record[name])
