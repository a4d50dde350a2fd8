"""The rows on which a student is taught: real ones, and others between, beyond and with gaps."""

import torch
from torch import Tensor

from dubio.tabular.features.columns import Category
from dubio.tabular.features.encoder import Encoder, Lead

# The shares of rows that are changed in each way. A row may be changed in several.
_SWAPPED, _SHUFFLED, _BETWEEN, _BEYOND, _WITH_GAPS = 0.5, 0.08, 0.35, 0.1, 0.12
_JITTER = 0.05  # Of a column's standard deviation.
_FURTHEST = 1.5  # Ranges past the end.
_FEW_VALUES = 12
_ROWS_PER_ABSENT_LEVEL, _MAX_ABSENT_SHARE = 100, 0.25


def sources(n_real: int, n_columns: int, count: int, boldness: float) -> Tensor:
    """`[count, columns]`: the real row that each cell comes from. Most keep to one row.

    A `boldness` under one keeps the rows nearer to real ones, here and in `varied`.
    """
    bases = torch.randperm(count)[:, None] % n_real
    rates = torch.rand(count, 1).square() * (torch.rand(count, 1) < boldness * _SWAPPED) * 0.6
    rates = rates.masked_fill(torch.rand(count, 1) < boldness * _SHUFFLED, 1)
    donors = torch.randint(n_real, (count, n_columns))
    return donors.where(torch.rand(count, n_columns) < rates, bases)


def absent_levels(encoder: Encoder, real: Tensor) -> list[tuple[Lead, Tensor]]:
    """Each category that has levels which no real row holds, and their codes."""
    found = []
    for lead in encoder.leads:
        if isinstance(lead.column, Category):
            codes = torch.arange(len(lead.column.levels)).to(real)
            if len(absent := codes[~torch.isin(codes, real[:, lead.cell])]):
                found.append((lead, absent))
    return found


def varied(
    encoder: Encoder, real: Tensor, origins: Tensor, boldness: float, *, with_absent_levels: bool
) -> Tensor:
    """Cells from their `origins`, some of which are then moved or emptied."""
    cells = real.gather(0, origins[:, encoder.owners])
    if not encoder.leads:
        return cells
    for lead, codes in absent_levels(encoder, real) if with_absent_levels else []:
        count = min(_ROWS_PER_ABSENT_LEVEL * len(codes), int(_MAX_ABSENT_SHARE * len(cells)))
        cells[torch.randperm(len(cells))[:count], lead.cell] = codes[
            torch.arange(count) % len(codes)
        ]
    places = [lead.cell for lead in encoder.leads]
    values, known = cells[:, places], real[:, places]
    is_number = torch.tensor([not isinstance(lead.column, Category) for lead in encoder.leads])
    is_smooth = is_number & torch.tensor(
        [len(own.unique()) > _FEW_VALUES for own in known[:2000].nan_to_num().T]
    )
    low, high = known.nan_to_num(torch.inf).amin(0), known.nan_to_num(-torch.inf).amax(0)
    spread = (known - known.nanmean(0)).square().nanmean(0).sqrt()

    def chosen(share_of_rows: float) -> Tensor:
        """In those rows, one column and sometimes many."""
        draws = torch.rand(values.shape)
        is_chosen = (draws == draws.amin(1, True)) | (draws < torch.rand(len(values), 1) ** 4)
        return is_chosen & (torch.rand(len(values), 1) < share_of_rows)

    # Values that many rows share, such as zero, and the ends themselves are often special.
    is_free = is_smooth & (values > low) & (values < high)
    jittered = (values + boldness**2 * _JITTER * spread * torch.randn_like(values)).clamp(low, high)
    values = jittered.where(is_free & (torch.rand(len(values), 1) < 0.5), values)
    others = known.gather(0, torch.randint(len(known), values.shape))
    between = values.lerp(others, torch.rand_like(values))
    values = between.where(chosen(boldness * _BETWEEN) & is_smooth & ~between.isnan(), values)
    # The real rows may all lack a rare value, such as a flag's.
    scalings = (encoder.scalings[lead.index] for lead in encoder.leads)
    least = values.new_tensor([own[0].spread if own else 0 for own in scalings])
    steps = _FURTHEST * (high - low).maximum(least) * torch.rand_like(values).square()
    beyond = (high + steps).where(torch.rand_like(values) < 0.5, low - steps)
    values = beyond.where(chosen(_BEYOND) & is_number & beyond.isfinite(), values)
    return encoder.with_leads(cells, values.masked_fill(chosen(_WITH_GAPS), torch.nan))
