import numpy as np
import pandas as pd
import pytest
import torch

import dubio
from dubio.files.table import as_table
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.time import calendar
from dubio.tabular.time.finding import timeline_of

HOURS = pd.Series(pd.date_range("2019-11-20", periods=3000, freq="7h"))
DAYS, MONTHS = HOURS.dt.floor("D"), HOURS.dt.to_period("M").dt.start_time


def found(**columns):
    table = as_table(pd.DataFrame(columns).assign(x=lambda t: np.sin(t.index)))
    encoder = Encoder.fit(table, [], dubio.Dialect(), {})
    cells = encoder.read(table)
    timeline = timeline_of(table, encoder, cells, None, None)
    if timeline is None:
        return None, None
    return timeline, timeline.as_moments(timeline.times(timeline.stamps(table, cells)).numpy())


def test_the_calendar_agrees_with_pandas():
    dates = pd.date_range("1850-01-01", "2150-01-01", freq="11D")
    days = torch.tensor((dates - pd.Timestamp(0)).days).double()
    parts = (torch.tensor(own).double() for own in (dates.year, dates.month, dates.day))
    assert calendar.days_of(*parts).equal(days)
    assert calendar.day_of_month(days + 0.9).tolist() == dates.day.tolist()
    assert calendar.FEATURES["weekday"](days + 0.5).tolist() == dates.day_of_week.tolist()


@pytest.mark.parametrize(
    ("columns", "times"),
    [
        ({"when": HOURS}, HOURS),
        ({"Date": DAYS.dt.strftime("%d/%m/%Y"), "Time": HOURS.dt.strftime("%H:%M")}, HOURS),
        (
            {"yr": HOURS.dt.year, "mnth": HOURS.dt.month, "day": HOURS.dt.day, "hr": HOURS.dt.hour},
            HOURS,
        ),
        (
            {"Year": HOURS.dt.year, "Month": HOURS.dt.month_name(), "day": HOURS.dt.day_of_week},
            MONTHS,
        ),
        ({"year": HOURS.dt.year, "day_of_year": HOURS.dt.day_of_year}, DAYS),
        ({"date": DAYS.dt.strftime("%Y%m%d").astype(int)}, DAYS),
        ({"period": DAYS.dt.strftime("%Y%m").astype(int)}, MONTHS),
        ({"timestamp": (HOURS - pd.Timestamp(0)).dt.total_seconds()}, HOURS),
        (
            {
                "YearMade": HOURS.dt.year - HOURS.index % 30,
                "YrSold": HOURS.dt.year,
                "MoSold": HOURS.dt.month,
            },
            MONTHS,
        ),
        ({"month": MONTHS.dt.strftime("%b %Y")}, MONTHS),
        ({"m": MONTHS.dt.strftime("%YM%m")}, MONTHS),
        (
            {"q": HOURS.dt.to_period("Q").dt.strftime("Q%q %Y")},
            HOURS.dt.to_period("Q").dt.start_time,
        ),
        ({"w": HOURS.dt.strftime("%G-W%V")}, HOURS.dt.to_period("W").dt.start_time),
        ({"expected": DAYS + pd.to_timedelta(HOURS.index * 37 % 90, "D"), "sent": DAYS}, DAYS),
        ({"joined": DAYS - pd.to_timedelta(HOURS.index % 900, "D"), "ordered": DAYS}, DAYS),
    ],
    ids=lambda own: " ".join(own) if isinstance(own, dict) else "",
)
def test_each_way_to_write_the_time_is_read(columns, times):
    assert (found(**columns)[1] == times.to_numpy()).all()


def test_what_is_not_the_time_is_left_alone():
    rng = np.random.default_rng(0)
    columns = {"birth_date": DAYS, "years_of_school": rng.integers(8, 20, 3000)}
    assert found(**columns, month=HOURS.dt.month, area=rng.integers(1900, 2100, 3000))[0] is None


def test_a_panel_is_told_from_its_other_categories():
    week, store, department = np.indices((40, 6, 5)).reshape(3, -1)
    dates = pd.Timestamp("2020") + pd.to_timedelta(week, "W")
    kind = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), len(week))
    timeline = found(date=dates, kind=kind, store=store, department=department)[0]
    assert {source.name for source in timeline.series} == {"store", "department"}
    assert found(date=HOURS, kind=np.resize(kind, 3000))[0].series == []
