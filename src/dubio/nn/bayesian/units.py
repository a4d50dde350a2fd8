"""The data's units, kept apart from a layer's weights so that one prior suits any units."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubio.nn.roles import OutputUnits

# A rare flag or pixel has a tiny standard deviation, which would make its few rows enormous.
_MAX_DEVIATIONS = 4


class Units(nn.Module):
    """Standardises a layer's inputs, and takes its outputs to the targets' units.

    Both start as the identity. Features are followed by `n_spatial` more axes.
    """

    centre: Tensor
    spread: Tensor
    level: Tensor
    gain: Tensor
    is_scale: Tensor
    settled: Tensor
    is_settled = scales_inputs = scales_outputs = has_scales = False

    def __init__(self, n_in: int, n_out: int, n_spatial: int = 0) -> None:
        super().__init__()
        ins, outs = (n_in, *[1] * n_spatial), (n_out, *[1] * n_spatial)
        self.register_buffer("centre", torch.zeros(ins))
        self.register_buffer("spread", torch.ones(ins))
        self.register_buffer("level", torch.zeros(outs))
        self.register_buffer("gain", torch.ones(outs))
        self.register_buffer("is_scale", torch.zeros(outs, dtype=torch.bool))
        self.register_buffer("settled", torch.tensor(False))
        self.register_load_state_dict_post_hook(_note_steps)  # type: ignore[no-untyped-call]
        _note_steps(self)

    def fit_inputs(self, rows: Tensor, is_raw: Tensor, centred: bool) -> None:
        rows = rows.to(self.centre)
        centre = rows.mean(0) if centred else torch.zeros_like(rows[0])
        reach = (rows - centre).abs().amax(0)
        spread = ((rows - centre) / reach).square().mean(0).sqrt().clamp(min=1 / _MAX_DEVIATIONS)
        # Rounding leaves a constant column a tiny spread, so it takes its own size instead.
        constant = (rows == rows[0]).all(0) & centred | (reach == 0)
        fallback = centre.abs().where(centre != 0, 1)
        spread = fallback.where(constant, spread * reach)
        self.centre.copy_(centre.where(is_raw, 0).view_as(self.centre))
        self.spread.copy_(spread.where(is_raw, 1).view_as(self.spread))
        _note_steps(self)

    def fit_outputs(self, units: OutputUnits) -> None:
        for own, given in zip((self.level, self.gain, self.is_scale), units, strict=True):
            own.copy_(given.to(own.dtype).view_as(own))
        _note_steps(self)

    def standardised(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.spread if self.scales_inputs else x

    def restored(self, output: Tensor) -> Tensor:
        if self.training and not self.is_settled and output.requires_grad:
            output.register_hook(self._settle)
        if not self.scales_outputs:
            return output
        linear = torch.addcmul(self.level, self.gain, output)
        if not self.has_scales:
            return linear
        # A likelihood reads a scale through a softplus, so the gain goes inside its inverse.
        std = (self.gain * functional.softplus(output)).clamp(min=1e-30)
        return torch.where(self.is_scale, std + (-(-std).expm1()).log(), linear)

    def _settle(self, gradient: Tensor) -> None:
        """Weights that have trained belong to these units, which may then no longer change."""
        self.settled.fill_(True)
        self.is_settled = True


def _note_steps(units: Units, *_: object) -> None:
    """As plain booleans, so that a layer skips what it does not need without reading its device."""
    units.is_settled = bool(units.settled)
    units.scales_inputs = bool(units.centre.any() or (units.spread != 1).any())
    units.scales_outputs = bool(units.level.any() or (units.gain != 1).any())
    units.has_scales = bool(units.is_scale.any())
