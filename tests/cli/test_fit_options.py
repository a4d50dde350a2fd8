"""Each option of `dubio fit` gives the model that the same choice gives in Python."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import houses

import dubio

pytestmark = pytest.mark.usefixtures("brief_training")


@pytest.fixture
def table(command):
    rows, price = houses(90)
    rows = rows.assign(street=np.arange(90) // 3, share=1 + rows.id % 4, price=price)
    rows.to_csv("data.csv", index=False)
    return rows


@pytest.mark.parametrize(
    ("arguments", "options", "guides", "dropped"),
    [
        (["--group", "Street"], {}, {"groups": "street"}, []),
        (["--time", "sold"], {}, {"time": "sold"}, []),
        (["--time", "sold", "--group", "street"], {}, {"time": "sold", "groups": "street"}, []),
        (["--weight", "share"], {}, {"sample_weight": 1 + np.arange(90) % 4}, ["share"]),
        (["--bounds", "50:600"], {"bounds": (50, 600)}, {}, []),
        (["--bounds", "none"], {"bounds": None}, {}, []),
        (["--drop", "town", "--drop", "sold"], {}, {}, ["town", "sold"]),
        (["--likelihood", "lognormal"], {"likelihood": "lognormal"}, {}, []),
        (["--categorical", "share"], {"categorical": ["share"]}, {}, []),
    ],
)
def test_an_option_reaches_the_fit(arguments, options, guides, dropped, table, command):
    command("fit", "data.csv", "-t", "price", "-o", "model", "--method", "gp", *arguments)
    X, y = table.drop(columns="price"), table.price
    far = X.assign(area=X.area * 4 - 400)
    expected = dubio.Regressor("gp", **options).fit(X.drop(columns=dropped), y, **guides)
    plain = dubio.Regressor("gp", bounds=(0, None)).fit(X, y)
    pd.testing.assert_frame_equal(
        dubio.load("model").predict_frame(far), expected.predict_frame(far)
    )
    assert not np.allclose(plain.predict_interval(far), expected.predict_interval(far))


@pytest.mark.parametrize(
    ("target", "task", "kind"),
    [
        ("share", "auto", dubio.Classifier),
        ("share", "regression", dubio.Regressor),
        ("street", "auto", dubio.Regressor),
        ("street", "classification", dubio.Classifier),
    ],
)
def test_the_task_can_be_named(target, task, kind, table, command):
    command("fit", "data.csv", "-t", target, "-o", "model", "--task", task, "--time-limit", 0.1)
    assert type(dubio.load("model")) is kind


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bounds", "0:100"], "outside bounds"),
        (["--bounds", "low"], "LOW:HIGH"),
        (["--time", "town"], "'town' orders the rows"),
        (["--weight", "town"], "row 1 has"),
        (["--drop", "twon"], "did you mean 'town'"),
    ],
)
def test_a_wrong_option_is_named(arguments, message, table, command):
    assert message in command(
        "fit", "data.csv", "-t", "price", "-o", "model", *arguments, fails=True
    )


def test_a_decimal_mark_reaches_the_scores_and_the_report(command, tmp_path):
    x = np.linspace(1, 9, 60)
    dubio.Regressor("gp").fit(pd.DataFrame({"x": x}), 10 * x).save("model")
    (tmp_path / "new.csv").write_text("x;y\n5,123;51,23\n2,500;25\n")
    assert "--decimal" in command("evaluate", "model", "new.csv", fails=True)
    printed = command(
        "evaluate", "model", "new.csv", "--decimal", ",", "--json", "--report", "page"
    )
    assert pd.read_json(io.StringIO(printed), typ="series").rmse < 0.1
