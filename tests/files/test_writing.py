import json

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from dubio.files.reading import read_cells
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
