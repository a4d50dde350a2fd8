import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import houses

import dubio
from dubio.files.table import Table
from dubio.tabular.features.encoder import Encoder


def test_columns_are_matched_by_name_in_any_frame(house_model):
    table, _ = houses(9, seed=1)
    expected = house_model.predict(table)
    other = table.iloc[:, :0:-1].rename(columns={"area": " Area"}).assign(extra=1)
    assert (house_model.predict(other) == expected).all()
    assert (house_model.predict(pl.from_pandas(table)) == expected).all()
    with pytest.raises(ValueError, match=r"'area' is not in.*did you mean 'areas'"):
        house_model.predict(table.rename(columns={"area": "areas"}))


@pytest.mark.parametrize("change", [{"town": "Oak"}, {"area": np.nan}, {"area": 2000.0}])
def test_what_training_never_saw_is_novel_and_doubtful(house_model, change):
    table, _ = houses(200, seed=1)
    usual, strange = (house_model.predict_dist(t) for t in (table, table.assign(**change)))
    assert strange.epistemic_std.mean() > 3 * usual.epistemic_std.mean()
    assert house_model.novelty(table.assign(**change)).min() > 0.99
    assert house_model.novelty(table).mean() == pytest.approx(0.5, abs=0.1)


def test_numbered_columns_and_zones_keep_their_meaning():
    times = pd.Series(pd.date_range("2021-01-01", periods=96, freq="h", tz="America/New_York"))
    X = pd.DataFrame({2019: np.arange(96) % 7, 2020: times})
    model = dubio.Regressor("gp").fit(X, np.sin(times.dt.hour / 4) + X[2019])
    other = pd.DataFrame({2020: times.dt.tz_localize(None), 2019: X[2019]})
    assert (model.predict(other) == model.predict(X)).all()


def test_each_kind_of_input_is_encoded_as_its_column_alone_would_be():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "many": rng.integers(0, 30, 4000).astype(str),
            "skewed": rng.pareto(0.5, 4000),
            "flag": rng.random(4000) < 0.5,
            "few": rng.choice(["a", "b", "c"], 4000),
            "repeated": np.where(rng.random(4000) < 0.1, np.nan, rng.integers(0, 25, 4000)),
        }
    )

    def encoded(table):
        encoder = Encoder.fit(Table(table), {"many"} & set(table), dubio.Dialect(), {})
        return sorted(encoder.encode(encoder.read(Table(table))).T.tolist())

    assert encoded(frame) == sorted(row for name in frame for row in encoded(frame[[name]]))


def test_free_text_is_read_by_its_words():
    rng = np.random.default_rng(0)
    kinds = rng.choice(["Damp", "sunny", "plain"], 300)
    notes = pd.DataFrame({"note": [f"a {kind} flat, no. {i}" for i, kind in enumerate(kinds)]})
    y = 10.0 * (kinds == "sunny") - 10 * (kinds == "Damp") + rng.normal(size=300)
    model = dubio.Regressor().fit(notes, y)
    new = pd.DataFrame({"note": ["a damp flat, no. 999", "a SUNNY flat, no. 998"]})
    assert model.columns_ == {"note": "text (3 common words)"}
    assert model.predict(new) == pytest.approx([-10, 10], abs=0.6)
