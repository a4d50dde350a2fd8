"""What a forecast reads of a row: all that will come round again, and not the time itself."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio.files.numbers import NumberStyle
from dubio.storage import storable
from dubio.tabular.features.columns import Category, Column, Date, Ignored, Number
from dubio.tabular.features.encoder import Encoder
from dubio.tabular.features.scaling import Scaling
from dubio.tabular.time.calendar import FEATURES, SECONDS_A_DAY, WEEK, YEAR, day_of_month
from dubio.tabular.time.finding import names_a_part
from dubio.tabular.time.timeline import Timeline

_WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_STRAIGHT = 0.9995  # A correlation with the time.


@storable("forecast_inputs")
@dataclass(frozen=True, eq=False)
class ForecastInputs:
    """The encoder's `cells` that are kept, and then the calendar's `features`.

    Where a kept cell `is_date`, it becomes the days from the row's own time to that date.
    """

    cells: Tensor
    is_date: Tensor
    features: list[str]

    @classmethod
    def fit(
        cls, encoder: Encoder, cells: Tensor, timeline: Timeline, times: Tensor
    ) -> tuple[Self, Encoder]:
        """From rows in order of time. The new encoder has the old one's columns first."""
        has_calendar = "number" not in timeline.parts
        told = {source.name for source in timeline.parts.values()}
        columns: list[Column] = list(encoder.columns)
        is_kept = torch.ones(cells.shape[1], dtype=torch.bool)
        is_date = ~is_kept
        for lead in encoder.leads:
            name, values = lead.column.name, cells[:, lead.cell]
            is_time = name in told or (has_calendar and _is_a_clock(values, times, lead.column))
            is_other_date = has_calendar and isinstance(lead.column, Date) and not is_time
            if is_time or is_other_date:
                columns[lead.index] = Ignored(name, "the time")
                is_kept &= encoder.owners != lead.index
            if is_other_date and _varies(values / SECONDS_A_DAY, times):
                columns[lead.index] = Number(name, NumberStyle())
                is_kept[lead.cell] = is_date[lead.cell] = True
        features = _features(timeline, times) if has_calendar else []
        inputs = cls(is_kept.nonzero()[:, 0], is_date[is_kept], features)
        columns += map(_column_of, features or ([] if is_kept.any() else ["nothing"]))
        return inputs, _encoder_of(columns, inputs.of(cells, times), encoder)

    def of(self, cells: Tensor, times: Tensor) -> Tensor:
        parts = [FEATURES[name](times)[:, None] for name in self.features]
        if len(self.cells):
            kept = cells[:, self.cells]
            parts.insert(0, (kept / SECONDS_A_DAY - times[:, None]).where(self.is_date, kept))
        return torch.cat(parts, 1) if parts else torch.zeros_like(times[:, None])


def _column_of(feature: str) -> Column:
    if feature == "weekday":
        return Category(feature, _WEEKDAYS, [], exact_case=False, spellings=[])
    return Number(feature, NumberStyle())


def _encoder_of(columns: list[Column], cells: Tensor, old: Encoder) -> Encoder:
    """A column that is as it was keeps its scalings."""
    scalings: list[list[Scaling]] = []
    cell = 0
    for index, column in enumerate(columns):
        if index < len(old.columns) and column is old.columns[index]:
            scalings.append(old.scalings[index])
        elif isinstance(column, Number):
            scalings.append([Scaling.fit(cells[:, cell].numpy())])
        else:
            scalings.append([])
        cell += 1 if isinstance(column, Category) else len(scalings[-1])
    return replace(old, columns=columns, scalings=scalings)


def _varies(days: Tensor, times: Tensor) -> bool:
    """The days until a date that hardly varies would only count the time."""
    return bool(np.nanstd(days.numpy()) > np.nanstd((days - times).numpy()) / 2)


def periods(timeline: Timeline, times: Tensor) -> list[float]:
    """The day, the week and the year, if the rows resolve them and have gone all the way round."""
    if "number" in timeline.parts:
        return []
    span = float(times[-1] - times[0]) + timeline.step
    laps = {1.0: 2.0, WEEK: 2.0, YEAR: 0.98}
    return [
        period
        for period, needed in laps.items()
        if timeline.step < 0.6 * period and span >= needed * period
    ]


def _features(timeline: Timeline, times: Tensor) -> list[str]:
    found = periods(timeline, times)
    names = ["hour", "sine of the hour", "cosine of the hour"] if 1.0 in found else []
    if 1.0 not in found and "hour" in timeline.parts:
        names.append("hour")
    if WEEK in found:
        names.append("weekday")
    if YEAR in found:
        names += ["sine of the season", "cosine of the season"]
    if YEAR in found and WEEK in found:
        names.append("day of the month")
    return names


def _is_a_clock(values: Tensor, times: Tensor, column: Column) -> bool:
    """Whether a column only counts time, or names months, seasons or years that never recur."""
    if values.isnan().any():
        return False
    if (values == values[0]).all():  # Only its name can say that it will move on.
        return names_a_part(column.name)
    if isinstance(column, Number) and abs(np.corrcoef(values, times)[0, 1]) > _STRAIGHT:
        return True
    changes = (values.diff() != 0).nonzero()[:, 0] + 1
    # A category's code stands for one stretch of time, as a rising number does.
    if len(changes) >= len(values.unique()) or isinstance(column, Date):
        return False
    starts = times[changes].floor() - day_of_month(times[changes]) + 1
    is_new_month = starts > times[changes - 1]
    months = (torch.cat([times[:1], times[changes], times[-1:]]).diff() * 12 / YEAR).round()
    is_regular = any(
        (months[1:-1] == length).all() and months.max() <= length for length in (1, 3, 12)
    )
    is_new_year = (((starts + 3) / YEAR) % 1 < 0.02).all()
    return bool(is_new_month.all() and is_regular and (len(changes) > 1 or is_new_year))
