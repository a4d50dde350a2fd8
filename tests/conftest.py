import copy
import gc

import pytest
import torch
from helpers import convolutional, houses, shop_sales, stripes
from hypothesis import settings

import dubio
from dubio.cli import main
from dubio.likelihoods import Categorical

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# With torch and its kin loaded, each full collection walks a million objects.
gc.set_threshold(50_000, 20, 50)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def brief_training(monkeypatch):
    """Shorter fits, for tests of what a model accepts and returns rather than how good it is."""
    monkeypatch.setattr("dubio.tabular.problem.Problem.effort", 0.2)
    monkeypatch.setattr("dubio.tabular.networks.recipes._MIN_GENTLE_STEPS", 30)
    monkeypatch.setattr("dubio.tabular.methods.mcmc._LEAPS", 3)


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
        run.remarks = [line for line in err.splitlines() if "unlike the training rows" in line]
        assert err.count("\n") == fails + len(run.remarks), err
        return err if fails else out

    return run


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = dubio.Model(convolutional(), Categorical())
    dubio.fit(model, *stripes(300), steps=60)
    return model.network


@pytest.fixture(scope="session")
def _shop_model():
    table, sales = shop_sales(330)
    return dubio.Regressor().fit(table[:800], sales[:800]), table[800:], sales[800:]


@pytest.fixture
def shops(_shop_model):
    """A model of 200 days, which a test may update, and the next 130 days' rows and sales."""
    return copy.copy(_shop_model[0]), *_shop_model[1:]
