import numpy as np
import pytest
from helpers import houses

import dubio


def answers(report):
    return {own.question: (own.state, own.answer.split(".")[0]) for own in report.verdicts}


def test_later_rows_are_not_drift_and_a_new_level_asks_for_an_update(shops, tmp_path):
    model, table, sales = shops
    assert "fail" not in [own.state for own in dubio.evaluate(model, table, sales).verdicts]
    report = dubio.evaluate(model, table, sales - 12)
    assert answers(report)["Is it time to update or refit?"] == ("fail", "Update")
    assert answers(report)["Is it right on average?"][0] == "note"
    far_off = dubio.evaluate(model, table, sales - 25)
    assert answers(far_off)["Is it right on average?"] == ("fail", "No")
    assert "updated" not in model.rows_
    report.save(tmp_path / "report.html")
    assert "too high on average" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "report.html").read_text().count("<figure>") == 8


def test_new_noise_asks_for_a_refit(shops):
    model, table, sales = shops
    report = dubio.evaluate(model, table, sales + 20 * np.sin(20 * table.offer))
    assert answers(report)["Is it time to update or refit?"] == ("fail", "Refit")


@pytest.mark.parametrize("areas", [(30, 90), (150, 200)])
def test_the_expected_error_follows_a_shift_of_the_inputs(house_model, areas):
    table, price = houses(3000, seed=1)
    chosen = table.area.between(*areas)
    expected, lower, upper = dubio.evaluate(house_model, table[chosen]).scores.values()
    truth = dubio.evaluate(house_model, table[chosen], price[chosen]).scores["rmse"]
    assert lower < truth < upper < 2 * lower
    assert abs(expected - truth) < abs(house_model.held_out_["RMSE"][0] - truth)
