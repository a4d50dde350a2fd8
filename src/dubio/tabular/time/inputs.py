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
_VARIED = 0.5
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
            name = lead.column.name
            if name in told or (
                has_calendar and _is_a_clock(cells[:, lead.cell], times, lead.column)
            ):
                columns[lead.index] = Ignored(name, "the time")
                is_kept &= encoder.owners != lead.index
            elif isinstance(lead.column, Date) and has_calendar:
                is_kept &= encoder.owners != lead.index
                # The days until a date that hardly varies would only count the time.
                gaps = (cells[:, lead.cell] / SECONDS_A_DAY - times).numpy()
                is_useful = np.nanstd(gaps + times.numpy()) > _VARIED * np.nanstd(gaps)
                columns[lead.index] = (
                    Number(name, NumberStyle()) if is_useful else Ignored(name, "the time")
                )
                is_kept[lead.cell] = is_date[lead.cell] = bool(is_useful)
        features = _features(timeline, times) if has_calendar else []
        inputs = cls(is_kept.nonzero()[:, 0], is_date[is_kept], features)
        for name in features:
            is_weekday = name == "weekday"
            columns.append(
                Category(name, _WEEKDAYS, [], False, [])
                if is_weekday
                else Number(name, NumberStyle())
            )
        if not features and not is_kept.any():
            columns.append(Number("nothing", NumberStyle()))
        values = iter(inputs.of(cells, times).T.numpy())
        scalings = []
        for index, column in enumerate(columns):
            is_old = index < len(encoder.columns) and column is encoder.columns[index]
            width = (
                int((encoder.owners == index).sum())
                if is_old
                else int(not isinstance(column, Ignored))
            )
            own = [next(values) for _ in range(width)]
            if is_old:
                scalings.append(encoder.scalings[index])
            else:
                scalings.append([Scaling.fit(own[0])] if isinstance(column, Number) else [])
        return inputs, replace(encoder, columns=columns, scalings=scalings)

    def of(self, cells: Tensor, times: Tensor) -> Tensor:
        parts = [FEATURES[name](times)[:, None] for name in self.features]
        if len(self.cells):
            kept = cells[:, self.cells]
            parts.insert(0, (kept / SECONDS_A_DAY - times[:, None]).where(self.is_date, kept))
        return torch.cat(parts, 1) if parts else torch.zeros_like(times[:, None])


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
        names += [
            "sine of the season",
            "cosine of the season",
            *(["day of the month"] if WEEK in found else []),
        ]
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
    is_new_month = times[changes].floor() - day_of_month(times[changes]) + 1 > times[changes - 1]
    months = (torch.cat([times[:1], times[changes], times[-1:]]).diff() * 12 / YEAR).round()
    is_regular = any(
        (months[1:-1] == length).all() and months.max() <= length for length in (1, 3, 12)
    )
    starts = times[changes].floor() - day_of_month(times[changes]) + 1
    is_new_year = (((starts + 3) / YEAR) % 1 < 0.02).all()
    return bool(is_new_month.all() and is_regular and (len(changes) > 1 or is_new_year))
