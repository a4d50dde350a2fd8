"""A value means the same, whatever holds it."""

import json
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pytest
import saved_models

import dubio
from dubio.files.cells import Dialect
from dubio.files.dates import date_style
from dubio.files.numbers import number_style


def numbers(training, later=None):
    style = number_style(pd.Series(training, name="a"), Dialect())
    return style.read(pd.Series(later or training, name="a")).tolist()


def times(training, later=None):
    style = date_style(pd.Series(training, name="a"), Dialect())
    return list(style.as_times(pd.Series(training if later is None else later, name="a")))


def test_a_percentage_is_the_share_that_a_spreadsheet_stores():
    assert numbers(["34%", "12.3 %", "150%"]) == [0.34, 0.123, 1.5]
    assert numbers(["34%", "12%"], [0.34]) == numbers([0.34, 0.12], ["34%"]) == [0.34]
    assert numbers([34, 12, 70], ["34%"]) == [34]
    for later in ([34], ["34", "12%"]):
        with pytest.raises(ValueError, match="with its sign"):
            numbers(["34%", "12%"], later)


def test_a_released_model_reads_a_percentage_as_it_did():
    model = dubio.load(saved_models.FOLDER / "1" / "regressor.dubio")
    rows = dubio.read_table(saved_models.FOLDER / "1" / "rows.csv")
    name = next(name for name, kind in model.columns_.items() if kind == "number")
    signed = rows.assign(**{name: "0.5%"})
    assert model.predict(signed) == pytest.approx(model.predict(rows.assign(**{name: 0.5})))


def test_a_target_in_percent_is_scored_in_its_own_units(command):
    x = np.linspace(0, 1, 60)
    pd.DataFrame({"x": x, "y": [f"{300 * v:.1f}%" for v in x]}).to_csv("t.csv", index=False)
    command("fit", "t.csv", "-t", "y", "-o", "model")
    assert dubio.load("model").predict({"x": 0.5}) == pytest.approx(1.5, abs=0.1)
    scores = json.loads(command("evaluate", "model", "t.csv", "--json"))
    assert scores["rmse"] < 0.1


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["23.4 kmpl", "18kmpl", "kmpl", "0"], [23.4, 18, np.nan, 0]),
        (["1,248 CC", "998 cc"], [1248, 998]),
        (["1 year", "2 years"], [1, 2]),
        (["-3,5 °C", "20,25 °C"], [-3.5, 20.25]),
        (["12.50-", "3", "$1,200.00-"], [-12.5, 3, -1200]),
    ],
)
def test_a_number_with_a_unit_or_a_trailing_minus(cells, expected):
    assert numbers(cells) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "cells",
    [
        ["1 year", "2 years", "10+ years"],
        ["12A", "14B", "3C"],
        [*(f"{i}k" for i in range(1, 20)), "900"],
    ],
)
def test_codes_and_mixed_scales_are_not_numbers(cells):
    assert number_style(pd.Series(cells), Dialect()) is None


def test_mixed_units_are_named():
    amount = np.arange(10, 70)
    table = pd.DataFrame({"fuel": [f"{n} {'km/kg' if n % 10 == 0 else 'kmpl'}" for n in amount]})
    model = dubio.Regressor().fit(table, 2.0 * amount)
    assert model.columns_ == {"fuel": "number (in kmpl; km/kg read as gaps)"}
    assert any("'km/kg', 'kmpl'" in note for note in model.notes_)
    assert (
        model.predict({"fuel": "33 kmpl"})
        == model.predict({"fuel": 33})
        == pytest.approx(66, abs=3)
    )
    with pytest.raises(ValueError, match=r"numbers in kmpl.*'33 mpg'"):
        model.predict({"fuel": "33 mpg"})


def test_an_unknown_mark_for_gaps_names_the_option():
    with pytest.raises(ValueError, match=r"--missing '\*\*\*'"):
        numbers([*map(str, range(50)), "***"])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["NA", "EMEA", "APAC"], ["APAC", "EMEA", "NA"]), (["NA", "yes", "no"], ["no", "yes"])],
)
def test_a_label_spelled_na(command, labels, expected):
    table = pd.DataFrame({"x": [0.0, 1, 2] * 10, "y": labels * 10})
    table.to_csv("t.csv", index=False)
    command("fit", "t.csv", "-t", "y", "-o", "model")
    assert dubio.load("model").classes_.tolist() == expected
    assert dubio.Classifier().fit(table[["x"]], table.y).classes_.tolist() == expected


def test_an_unclear_na_is_refused(command):
    pd.DataFrame({"x": range(30), "y": ["NA", "Asia", "Europe"] * 10}).to_csv("t.csv", index=False)
    assert "'NA'" in command("fit", "t.csv", "-t", "y", "-o", "model", fails=True)
    assert "20 used" in command("fit", "t.csv", "-t", "y", "-o", "model", "--missing", "NA")


@pytest.mark.parametrize(
    ("cells", "years"),
    [
        (["25/03/55"], [1955]),
        (["25/03/55", "01/02/71", "13/12/99", "14/01/04"], [1955, 1971, 1999, 2004]),
        (["25/03/21", "25/03/34"], [2021, 2034]),
        ([f"25/03/{year}" for year in range(28, 99, 10)], list(range(1928, 1999, 10))),
    ],
)
def test_two_digit_years_lie_close_together(cells, years):
    assert [time.year for time in times(cells)] == years


def test_a_date_serial_is_named():
    with pytest.raises(ValueError, match="serial number"):
        times(["2020-01-01", "2020-02-01"], [43831])


@pytest.mark.parametrize("zone", ["America/New_York", timezone(timedelta(hours=-5))])
def test_a_time_without_a_zone_is_in_the_training_zone(zone):
    training = pd.date_range("2020-01-01", periods=3, freq="h", tz=zone)
    expected = [pd.Timestamp("2020-01-05 13:00", tz="UTC")]
    for fitted_on in (training, training.astype(str)):
        for later in ("2020-01-05 08:00", pd.Timestamp("2020-01-05 08:00"), "2020-01-05T13:00Z"):
            assert times(fitted_on, [later]) == expected


def test_without_a_training_zone_a_time_is_what_its_clock_showed():
    zoned = pd.Timestamp("2020-01-05 08:00", tz="America/New_York")
    for later in (zoned, zoned.isoformat()):
        assert times(["2020-01-01 09:00"], [later]) == [pd.Timestamp("2020-01-05 08:00")]


def test_several_offsets_leave_a_time_without_one_unclear():
    with pytest.raises(ValueError, match="several offsets"):
        times(["2020-01-01T09:00-05:00", "2020-07-01T09:00-04:00"], ["2020-03-01 09:00"])


def test_no_decimal_mark_changes_a_stored_number():
    assert numbers([1.234, "", 6.511, "2,5"]) == pytest.approx(
        [1.234, np.nan, 6.511, 2.5], nan_ok=True
    )
    assert numbers(["1,5", "2,25"], [1.234, ""])[0] == 1.234


def test_currencies_and_prefixes_are_units():
    assert numbers(["$5", "USD 6.5", "$ -", "7"]) == [5, 6.5, 0, 7]
    for training, later in [("$5", "¥5"), ("5 mW", "5 MW"), ("$1.2M", "$5,000,000")]:
        with pytest.raises(ValueError, match="holds numbers in"):
            numbers([training], [later])
    assert number_style(pd.Series(["$5", "€6", "£7"]), Dialect()) is None


def test_a_duration_is_seconds():
    assert numbers([timedelta(minutes=1.5), ""])[0] == 90


def test_short_dates_may_start_with_the_year():
    days = pd.date_range("2020-01-15", periods=60, freq="11D")
    for pattern in ("%y/%m/%d", "%d/%m/%y"):
        assert times(days.strftime(pattern)) == list(days)
