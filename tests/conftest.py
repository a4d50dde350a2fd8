import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

import dubio
from dubio.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def houses(n, seed=0):
    """A mixed table whose noise grows with area."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": np.arange(n) + 1000 * seed,
            "area": rng.uniform(30, 200, n).round(1),
            "town": rng.choice(["Ash", "Birch", "Cedar"], n),
            "garden": rng.random(n) < 0.5,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 600, n), "D"),
        }
    )
    premium = table.town.map({"Ash": 0, "Birch": 40, "Cedar": 90}).astype(float) + 25 * table.garden
    price = 2 * table.area + premium + 0.1 * table.area * rng.normal(size=n)
    return table, price.round(2).rename("price")


@pytest.fixture(scope="session")
def house_model():
    return dubio.Regressor().fit(*houses(600))


@pytest.fixture(scope="session")
def town_model():
    table, price = houses(400)
    return dubio.Classifier().fit(table.drop(columns="town").assign(price=price), table.town)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in `tmp_path`. It gives what was printed, or the error if it `fails`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        monkeypatch.setattr("sys.argv", ["dubio", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        assert bool(stopped.value.code) == fails, err
        assert err.count("\n") == fails, err
        return err if fails else out

    return run
