"""The target's side of a model: from outcomes to what a method trains on, and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubio import metrics
from dubio._base.checks import as_tensor
from dubio.calibration import rescaling
from dubio.calibration.conformal import Conformal
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.target_map import TargetMap
from dubio.storage import storable
from dubio.tabular.problem import Head, Problem, Trained
from dubio.tabular.targets import inference as target

Answers = dict[str, NDArray[Any]]
Scores = dict[str, tuple[float, float]]

_SCORED_ROWS, _DRAWS = 2000, 32
_MOST_HIDDEN = 0.75


@storable
@dataclass(frozen=True, eq=False)
class Quantities:
    """Numeric targets. `noise` multiplies each one's aleatoric spread, of this `shape`.

    `hidden_share` of that variance is ignorance which the opinions' disagreement does not show.
    """

    names: list[str]
    target_map: TargetMap
    noise: Tensor
    shape: str
    hidden_share: Tensor | None = None

    @property
    def head(self) -> Head:
        return Head(self.shape, len(self.names))

    @property
    def discrete(self) -> bool:
        """Whether outcomes can repeat by chance."""
        return bool(self.target_map.whole.all())

    def observed(self, targets: pd.DataFrame) -> NDArray[np.float64]:
        if set(targets.columns) == set(self.names):
            targets = targets[self.names]
        values: NDArray[np.float64] = targets.to_numpy(dtype=float)
        return values[:, 0] if values.shape[1] == 1 else values

    def latent(self, targets: pd.DataFrame) -> tuple[Tensor, Tensor, Tensor]:
        """What to train on, the spans behind it, and which rows are wild."""
        y = as_tensor(self.observed(targets))
        latent, spans = target.spans(self.target_map, y)
        return latent, spans, target.is_wild(self.target_map, y, latent)

    def calibrated(self, problem: Problem, trained: Trained) -> Self:
        held_out, rows = trained.held_out, trained.rows
        assert isinstance(held_out, RegressionPredictive)
        assert problem.spans is not None
        noise = rescaling.fit_noise(held_out, problem.spans[rows], problem.weight[rows])
        if trained.noise_share is None:
            return replace(self, noise=noise)
        # An error that all members share looks like noise, but is smaller on their own rows.
        scaled = rescaling.with_noise(held_out, noise).as_tensors()
        claimed = (scaled.aleatoric / scaled.total).mean(0)
        hidden = (1 - trained.noise_share / claimed).clamp(0, _MOST_HIDDEN)
        return replace(self, noise=noise, hidden_share=hidden)

    def finish(self, latent: Predictive) -> Predictive:
        assert isinstance(latent, RegressionPredictive)
        scaled = replace(rescaling.with_noise(latent, self.noise), target_map=self.target_map)
        if self.hidden_share is None:
            return scaled
        share = self.hidden_share.expand(scaled.shape)
        if scaled.latent_share is not None:
            share = share + (1 - share) * scaled.latent_share
        return replace(scaled, latent_share=share)

    def answers(self, predictive: Any, conformal: Conformal, level: float, novelty: Any) -> Answers:
        lower, upper = np.moveaxis(conformal.interval(predictive, level).numpy(), -1, 0)
        found = {"pred": predictive.mean, "lower": lower, "upper": upper}
        found |= {
            "aleatoric_std": predictive.aleatoric_std,
            "epistemic_std": predictive.epistemic_std,
        }
        answers = {}
        for position, name in enumerate(self.names):
            for ending, values in found.items():
                answers[f"{name}_{ending}"] = values if values.ndim == 1 else values[:, position]
            answers[f"{name}_novelty"] = novelty
        return answers

    def scores(self, held_out: Any, y: NDArray[Any], rows: Tensor, conformal: Conformal) -> Scores:
        some = torch.randperm(len(rows))[:_SCORED_ROWS]
        held_out, truth = held_out[some].as_arrays(), y[rows[some].numpy()]
        # The baseline predicts the training outcomes' own distribution for every row.
        draws = (
            held_out.sample(_DRAWS, seed=0),
            y[torch.randint(len(y), (_DRAWS, len(some))).numpy()],
        )
        return {
            "RMSE": (_rms(truth - held_out.mean), _rms(truth - y.mean(0))),
            "CRPS": (_crps(truth, draws[0]), _crps(truth, draws[1])),
            "width of 90% interval": (
                metrics.width(conformal.interval(held_out, 0.9)),
                np.diff(np.quantile(y, [0.05, 0.95], axis=0), axis=0).mean(),
            ),
        }


@storable
@dataclass(frozen=True, eq=False)
class Classes:
    """A target's labels in order, their NumPy type, and the temperature that divides the logits."""

    names: list[str]
    labels: list[Any]
    dtype: str
    temperature: float = 1.0

    discrete = True

    @cached_property
    def classes(self) -> NDArray[Any]:
        return np.array(self.labels, dtype=self.dtype)

    @property
    def head(self) -> Head:
        return Head("classes", len(self.labels))

    def observed(self, targets: pd.DataFrame) -> NDArray[Any]:
        values: NDArray[Any] = targets.iloc[:, 0].to_numpy()
        return values

    def latent(self, targets: pd.DataFrame) -> tuple[Tensor, None, Tensor]:
        positions = as_tensor(pd.Index(self.classes).get_indexer(self.observed(targets)))
        return positions, None, positions < 0

    def calibrated(self, problem: Problem, trained: Trained) -> Self:
        held_out, rows = trained.held_out, trained.rows
        assert isinstance(held_out, ClassPredictive)
        temperature = rescaling.fit_temperature(held_out, problem.y[rows], problem.weight[rows])
        return replace(self, temperature=temperature)

    def finish(self, latent: Predictive) -> Predictive:
        assert isinstance(latent, ClassPredictive)
        return ClassPredictive(latent.logits / self.temperature, self.classes)

    def answers(self, predictive: Any, conformal: Conformal, level: float, novelty: Any) -> Answers:
        probs, sets = predictive.probs, conformal.label_set(predictive, level).numpy()
        kinds, which = np.unique(sets, axis=0, return_inverse=True)
        written = np.array(["|".join(map(str, self.classes[kind])) for kind in kinds], dtype=object)
        found = {"pred": self.classes[probs.argmax(1)]}
        found |= {
            f"prob_{label}": column for label, column in zip(self.labels, probs.T, strict=True)
        }
        found |= {"set": written[which.ravel()], "aleatoric": predictive.aleatoric}
        found |= {"epistemic": predictive.epistemic, "novelty": novelty}
        return {f"{self.names[0]}_{ending}": values for ending, values in found.items()}

    def scores(self, held_out: Any, y: NDArray[Any], rows: Tensor, conformal: Conformal) -> Scores:
        truth, shares = y[rows.numpy()], np.sort(pd.Series(y).value_counts(normalize=True))[::-1]
        right = held_out.probs.argmax(1) == held_out.positions(truth)
        return {
            "accuracy": (float(right.double().mean()), shares[0]),
            "log loss": (metrics.nll(truth, held_out), -shares @ np.log(shares)),
            "size of 90% set": (
                metrics.width(conformal.label_set(held_out, 0.9)),
                float((shares.cumsum() < 0.9).sum() + 1),
            ),
        }


def _crps(y: NDArray[np.float64], draws: NDArray[np.float64]) -> float:
    """An unbiased estimate: far quicker than the integral, and close enough over many rows."""
    return float(abs(draws - y).mean() - abs(draws - np.roll(draws, 1, 0)).mean() / 2)


def _rms(errors: NDArray[np.float64]) -> float:
    return float(np.sqrt(np.mean(errors**2)))
