"""Targets that are numbers."""

from dataclasses import dataclass, replace
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from dubio._base.arrays import Floats
from dubio._base.checks import as_tensor
from dubio.calibration import rescaling
from dubio.calibration.conformal import Conformal, Groups
from dubio.calibration.tails import unbiased_map
from dubio.files.cells import Dialect
from dubio.files.numbers import read_numbers
from dubio.files.table import TableLike, as_targets
from dubio.files.units import Unit
from dubio.likelihoods import Normal, NormalMixture, StudentT
from dubio.predictive import Predictive, RegressionPredictive
from dubio.predictive.labels import in_order
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable
from dubio.tabular.problem import Head, Problem, Trained
from dubio.tabular.targets import kinds

# Three Normals can be skewed and heavy-tailed at once. More overfit small tables.
_COMPONENTS = 3


@storable("numeric_targets")
@dataclass(frozen=True, eq=False)
class NumericTargets:
    """`noise_factor` multiplies each target's aleatoric spread.

    `epistemic_share` of that variance is error that all opinions share, and so is not noise.
    """

    names: list[str]
    target_map: TargetMap
    noise_factor: Tensor
    noise_shape: str
    units: list[Unit]
    epistemic_share: Tensor | None = None

    @property
    def head(self) -> Head:
        if self.noise_shape == "mixture":
            return Head.of(NormalMixture(_COMPONENTS), len(self.names), 3 * _COMPONENTS)
        kind = Normal if self.noise_shape == "normal" else StudentT
        return Head.of(kind("predicted"), len(self.names), 2)

    @property
    def discrete(self) -> bool:
        """Whether outcomes can repeat by chance."""
        return bool(self.target_map.whole.all())

    def read(self, y: TableLike, dialect: Dialect) -> pd.DataFrame:
        """Later outcomes, in the units of those that it was fitted on."""
        given = in_order(as_targets(y), self.names)
        if given.shape[1] != len(self.names):
            raise ValueError(f"y has {given.shape[1]} columns; the model has {len(self.names)}")
        pairs = zip(given.items(), self.units, strict=True)
        return pd.DataFrame({name: read_numbers(own, dialect, unit) for (name, own), unit in pairs})

    def observed(self, outcomes: pd.DataFrame) -> Floats:
        values = in_order(outcomes, self.names).to_numpy(dtype=float)
        return values[:, 0] if values.shape[1] == 1 else values

    def as_numbers(self, outcomes: pd.DataFrame) -> Tensor:
        return as_tensor(self.observed(outcomes))

    def latent(self, outcomes: pd.DataFrame) -> tuple[Tensor, Tensor, Tensor]:
        """What to train on, the spans behind it, and which rows are outliers."""
        return kinds.to_latent(self.target_map, self.as_numbers(outcomes))

    def calibrated(self, problem: Problem, trained: Trained) -> Self:
        held_out, rows = trained.held_out, trained.rows
        assert isinstance(held_out, RegressionPredictive)
        assert problem.spans is not None
        factor = rescaling.fit_noise(held_out, problem.spans[rows], problem.weight[rows])
        rescaled = replace(self, noise_factor=factor, epistemic_share=None)
        # In time order a bias is more likely a trend, which no tail can repair.
        if not (problem.folds.ordered or problem.forecasts):
            y = self.target_map.unrounded(problem.y[rows])
            target_map = unbiased_map(rescaled.finish(held_out), y, problem.weight[rows])
            rescaled = replace(rescaled, target_map=target_map)
        if trained.noise_share is None:
            return rescaled
        # An error that all members share looks like noise, but is smaller on their own rows.
        share = rescaling.shared_error(rescaling.with_noise(held_out, factor), trained.noise_share)
        return replace(rescaled, epistemic_share=share)

    def finish(self, latent: Predictive) -> RegressionPredictive:
        """A method's prediction, calibrated and in the targets' units."""
        assert isinstance(latent, RegressionPredictive)
        scaled = rescaling.with_noise(latent, self.noise_factor)
        if self.epistemic_share is not None:
            scaled = rescaling.with_shared_error(scaled, self.epistemic_share)
        return replace(scaled, target_map=self.target_map, dtype=torch.float64)

    def answers(
        self,
        predictive: Predictive,
        conformal: Conformal,
        level: float,
        by: Groups,
        novelty: Tensor,
        per_class: bool | None,
    ) -> pd.DataFrame:
        assert isinstance(predictive, RegressionPredictive)
        lower, upper = conformal.interval(predictive, level, by=by).unbind(-1)
        found = {"pred": predictive.mean, "lower": lower, "upper": upper}
        found["aleatoric_std"] = predictive.aleatoric_std
        found["epistemic_std"] = predictive.epistemic_std
        found["novelty"] = novelty[:, None].expand(-1, len(self.names))
        columns = [values.reshape(len(novelty), len(self.names)) for values in found.values()]
        names = [f"{name}_{ending}" for name in self.names for ending in found]
        return pd.DataFrame(torch.stack(columns, -1).flatten(1).numpy(), columns=names)
