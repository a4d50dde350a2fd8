"""A network and a likelihood: the thing that is trained, predicts, and is saved."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from dubio import storage
from dubio._base import batches
from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.checks import check_finite
from dubio._base.grid import padded_together
from dubio._base.linalg import at_least_float32, off_mps
from dubio._base.output import PathLike
from dubio._base.randomness import private_randomness
from dubio.calibration.conformal import Conformal
from dubio.calibration.noise_repair import NoiseRepair
from dubio.calibration.risk_control import RiskControl
from dubio.calibration.scores import Side
from dubio.likelihoods import Categorical, Likelihood
from dubio.likelihoods.foreign import FromLayer
from dubio.likelihoods.numbers import MeanAndScale
from dubio.model import calibrating, logits, saving
from dubio.model.layers import distribution_layers, own_layers, separate_networks, terminals
from dubio.model.opinions import BATCH_ROWS, Opinions, Output, gather, mean_of
from dubio.model.point_prior import PointPrior, PriorStd
from dubio.model.starting import start_from_data
from dubio.nn import context, roles
from dubio.nn.modes import in_mode
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.joining import joined_maps
from dubio.predictive.latent import Latent


class Model(nn.Module):
    """Reads a network's output through a likelihood.

    Args:
        likelihood: May be left out if the network ends in a `DistributionLambda`.
        draws: How many opinions a network with random layers gives at prediction.
        prior_std: Of a zero-mean Normal prior on ordinary linear and convolution weights, or None
            for no prior. "auto" is a weak prior with heavy tails, which allows any units.
    """

    def __init__(
        self,
        network: nn.Module,
        likelihood: Likelihood | None = None,
        *,
        draws: int = 100,
        prior_std: PriorStd = "auto",
    ) -> None:
        super().__init__()
        if isinstance(network, Model):
            raise TypeError("a network is needed, and this is a Model: pass its .network")
        layers = own_layers(network)
        ends = distribution_layers(network)
        if ends and (likelihood is None or isinstance(likelihood, FromLayer)):
            likelihood = FromLayer(ends[-1])
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                "likelihood must come from dubio.likelihoods, such as Normal('predicted') or "
                f"Categorical(), unless a DistributionLambda ends the network; got {likelihood!r}"
            )
        if draws < 2:
            raise ValueError(f"draws must be at least 2; got {draws!r}")
        self.network = network
        self.likelihood = likelihood.to(self.anchor().device)
        self.draws = draws
        self.conformal: Conformal | RiskControl | None = None
        self.temperature = 1.0
        self.noise_repair: NoiseRepair | None = None
        self.needs_fitted_scale = False
        self._terminal = terminals(network) if isinstance(likelihood, FromLayer) else []
        self._stacked = [m for m in layers if isinstance(m, roles.Stacked)]
        self._fused = bool(self._stacked) and not any(m.separate_networks() for m in self._stacked)
        random = [m for m in layers if isinstance(m, roles.RandomLayer)]
        self._random = [m for m in random if m not in self._terminal]
        self._penalised = [m for m in layers if roles.is_penalised(m)]
        starting = (roles.StartsFromData, roles.AdaptsToPlace)
        self.weight_prior = PointPrior(layers, prior_std)
        self.needs_start = self.weight_prior.needs_scale or any(
            isinstance(layer, starting) for layer in layers
        )

    @property
    def n_free_weights(self) -> int:
        """How many trainable weights could fit the noise, since no KL penalty holds them back."""
        free = {weight for weight in self.parameters() if weight.requires_grad}
        if self._penalised:
            owners = (layer for layer in self._penalised if isinstance(layer, nn.Module))
            held = {weight for layer in owners for weight in layer.parameters()}
            free = {weight for weight in free - held if weight.ndim > 1}
        return sum(weight.numel() for weight in free)

    @property
    def is_plain(self) -> bool:
        """Whether it is one ordinary network, with one opinion."""
        wrapped = isinstance(self.network, roles.Wrapper)
        return not (wrapped or self._stacked or self._random or self._penalised)

    def forward(self, x: Inputs, state: context.Pass | None = None) -> Output:
        """Each member's raw output, `[S, N, P]`, or a Gaussian belief about it."""
        state = context.Pass() if state is None else state
        state.terminal = self._terminal
        with context.during(state):
            output = batches.call(self.network, x)
        if isinstance(output, Latent):
            return output.with_opinion_axis()
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the network gives a {type(output).__name__}, where {self.likelihood!r} needs a "
                "tensor, or a dict with it under 'logits' or 'out'. If it ends in a "
                "DistributionLambda, pass no likelihood"
            )
        output = at_least_float32(output)
        output = output if self._stacked else output[None]
        return output[..., None] if output.ndim == 2 else output

    def loss(self, x: Inputs, y: Tensor, n_train: int, weight: Tensor | None = None) -> Tensor:
        """The batch's mean negative log-likelihood, summed over members, plus penalty / `n_train`.

        The penalty is the KL divergence of uncertain weights, and the negative log prior of others.
        `n_train` counts the rows of the whole training set. `weight` is `[N]`, or `[N, S]` to give
        each member its own rows.
        """
        if n_train < 1:
            raise ValueError(f"n_train is the number of training rows; got {n_train!r}")
        if self.needs_start:
            self.start(x, y)
        state = context.Pass(y=y, total_rows=context.current().total_rows)
        output = self(x, state)
        if isinstance(output, Latent):
            losses = -self.likelihood.expected_log_prob(output, y)
        elif self._penalised:
            losses = -self.likelihood.log_prob(output, y)
        else:
            losses = self.likelihood.loss(output, y)
        if weight is not None:
            losses = losses * weight.reshape(len(weight), -1).T
        loss = losses.mean(1).sum()
        for layer in self._penalised:
            loss = loss.add(layer.kl(), alpha=1 / n_train)
        for penalty in self.weight_prior.penalties():
            loss = loss.add(penalty, alpha=1 / n_train)
        return sum(state.penalties, loss)

    def start(self, x: Inputs, y: Tensor) -> None:
        """Show their first rows to layers that start from data. `fit` and `loss` do so too."""
        self.needs_start = False
        if y.is_floating_point():  # A map may have gaps.
            y = y.where(~y.isnan(), y.nanmean())
        self.weight_prior.adopt_scale(self.likelihood.mean_targets(y))
        state = context.Pass()
        state.terminal = self._terminal
        with in_mode(self, training=False), context.during(state):
            start_from_data(self.network, self.likelihood, x, y)

    def opinions(self, draws: int | None = None, seed: int = 0) -> Opinions:
        """A function from a batch to every opinion's output, with the same draws for each batch."""
        shared = context.Draws(draws or self.draws, seed, stacked=self._fused)
        return Opinions(self, self._random, shared, self.anchor())

    def outputs(self, x: Inputs, batch_size: int = BATCH_ROWS) -> Output:
        """Every opinion's raw output, in evaluation mode and a batch at a time."""
        return gather(list(self._stream_of(x, batch_size)))

    def stream(self, parts: Iterable[Inputs], opinions: Opinions) -> Iterator[Output]:
        """The checked outputs of consecutive rows. Batches of maps come in smaller pieces."""
        for part in parts:
            for piece, output in opinions.in_pieces(part):
                if isinstance(output, Tensor):
                    self.check_logits(piece, output)
                yield output

    def _at_once(self, opinions: Opinions, x: Inputs) -> Output:
        output = opinions(x)
        if isinstance(output, Tensor):
            self.check_logits(x, output)
        return output

    def _stream_of(self, x: Inputs, batch_size: int = BATCH_ROWS) -> Iterator[Output]:
        return self.stream(batches.chunks(x, batch_size, self.network), self.opinions())

    def check_logits(self, x: Inputs, output: Tensor) -> None:
        """Refuse a network that gives probabilities where the likelihood reads logits."""
        if not isinstance(self.likelihood, Categorical):
            return
        members = separate_networks(self.network)
        if self.likelihood.axis is None:
            logits.check_axis(members[0], output.shape[1:])
        for index, member in enumerate(members):
            logits.check_logits(member, x, output[index :: len(members)])

    def predict(self, x: Inputs, *, batch_size: int = BATCH_ROWS) -> Predictive:
        """The distribution of each row's outcome. `x` may be a DataLoader.

        `x` is `[N, ...]`, as the network takes it. The result is a `Predictive` of N rows.

        Maps of unequal size are filled out with NaN.
        """
        outputs = self._stream_of(x, batch_size)
        first = next(outputs)
        outputs = chain([first], outputs)
        if self.likelihood.grid(mean_of(first)).is_map:
            return joined_maps(map(self.predictive, outputs))
        return self.predictive(gather(list(outputs)))

    def check_output(self, output: Output) -> None:
        raw = output.mean + output.std if isinstance(output, Latent) else output
        check_finite("the network's output (look for NaN in x)", raw.transpose(0, 1))

    @torch.no_grad()
    def predictive(self, output: Output) -> Predictive:
        self._check_scale()
        self.check_output(output)
        if isinstance(output, Latent):
            predictive = self._latent_predictive(output)
            if isinstance(self.likelihood, Categorical):
                return predictive
        else:
            predictive = self.likelihood.predictive(output)
        if isinstance(predictive, ClassPredictive) and predictive.logits.is_mps:
            predictive = replace(predictive, logits=off_mps(predictive.logits))
        if isinstance(predictive, ClassPredictive) and self.temperature != 1:
            return replace(predictive, logits=predictive.logits / self.temperature)
        if isinstance(predictive, RegressionPredictive) and self.noise_repair is not None:
            return self.noise_repair(predictive)
        return predictive

    def _latent_predictive(self, latent: Latent) -> Predictive:
        predictive: Predictive
        if isinstance(self.likelihood, Categorical):
            predictive = self.likelihood.latent_predictive(latent, self.temperature)
        else:
            predictive = self.likelihood.latent_predictive(latent)
        return predictive if latent.grid is None else predictive.arranged(latent.grid)

    def _check_scale(self) -> None:
        if not self.needs_fitted_scale or not isinstance(self.likelihood, MeanAndScale):
            return
        if self.likelihood.scale == "learned" and not self.likelihood.log_std.any():
            raise ValueError(
                f"the noise of {self.likelihood!r} has not been fitted, and that needs data: pass "
                "loader= to mc_dropout, train with dubio.fit, or give the scale as a number"
            )

    def sample_functions(self, x: Inputs, n: int, *, seed: int | None = None) -> Tensor:
        """`n` joint draws of the mean or of the class probabilities, `[n, N, ...]`."""
        seed = torch.Generator().seed() if seed is None else seed
        output = self._at_once(self.opinions(n, seed), x)
        with private_randomness(seed, self.anchor().device), torch.no_grad():
            if isinstance(output, Latent) and output.sample_joint is not None:
                grid, output = output.grid, output.sample_joint(n)
                output = output if grid is None else grid.arranged(output, 1)
            if isinstance(output, Latent):
                raise ValueError("joint draws need a network with no random layer before its GP")
            if len(output) != n:
                output = output[torch.randint(len(output), (n,))]
        return self.predictive(output).members

    def calibrate(
        self, x: Inputs, y: TensorLike | None = None, *, temperature: bool = False
    ) -> Self:
        """Score rows that training never saw, for `predict_interval` and `predict_set`.

        `x` is `[N, ...]` and `y` has N outcomes. Or `x` is a loader of both.

        With `temperature`, a classifier's logits are rescaled too. That takes a random half of
        plain rows. Maps and several labels use every row for both, and are read as a stream.
        """
        self.conformal = calibrating.calibration(self, x, y, temperature)
        return self

    def predict_interval(self, x: Inputs, level: float = 0.9, *, side: Side = "both") -> Tensor:
        """`[N, ..., 2]`. Covers a new row's outcome with probability `level` or more.

        For maps, `level` is the share of a new row's positions that it is expected to cover.
        """
        calibration = self._calibrated()
        intervals = (
            calibration.interval(predictive, level, side).to(predictive.dtype)
            for predictive in self._for_calibration(x)
        )
        return padded_together(list(intervals))

    def predict_set(
        self, x: Inputs, level: float = 0.9, *, per_class: bool | None = None
    ) -> Tensor:
        """Booleans, shaped as `probs`. Holds a new row's class with probability `level` or more.

        By default that holds for each class with 30 calibration rows, and for smaller classes
        together. `per_class=False` gives the smallest sets, and True insists on every class.

        For maps, `level` is the share of each class's positions in a new row that it is expected
        to hold. For several labels, it is the expected share of a row's true labels.
        """
        calibration = self._calibrated()
        if isinstance(calibration, Conformal):
            return calibration.label_set(self.predict(x), level, per_class)
        return padded_together([calibration.label_set(p, level) for p in self._for_calibration(x)])

    def _for_calibration(self, x: Inputs) -> Iterable[Predictive]:
        if not isinstance(self.conformal, RiskControl):
            return [self.predict(x)]
        return (calibrating.for_risk_control(self, output) for output in self._stream_of(x))

    def _calibrated(self) -> Conformal | RiskControl:
        if self.conformal is None:
            raise RuntimeError(
                "the model is not calibrated since it was last trained: "
                "call calibrate(x, y) on rows that training never saw. For an interval without "
                "a guarantee, use predict(x).credible_interval()"
            )
        return self.conformal

    def check_targets(self, x: Inputs, y: Tensor) -> None:
        """Refuse outcomes that the likelihood cannot give. One row of `x` is enough."""
        if any(map(nn.parameter.is_lazy, self.parameters())):
            # A lazy layer that is built among many draws at once never gets its first weights.
            with torch.no_grad(), in_mode(self, training=False):
                self(batches.moved(batches.take(x, slice(2)), self.anchor()))
        raw = mean_of(self._at_once(self.opinions(2), batches.take(x, slice(2))))
        grid = self.likelihood.grid(raw)
        if grid.is_map:
            y = y[~self.likelihood.is_ignored(y, grid)]
        check_finite("y", y)
        self.likelihood.check_support(raw, y)
        self.likelihood.check_targets(y, grid.outputs_last(raw).shape[-1])

    def anchor(self) -> Tensor:
        """A tensor with the device and dtype that inputs need."""
        return batches.anchor_of(self.network)

    def save(self, path: PathLike) -> None:
        """Write weights, likelihood and calibration. `dubio.load` needs the architecture again."""
        self._check_scale()
        state = storage.ModuleState.of(self)
        structure = saving.describe(self.network, self.likelihood)
        calibration = (self.temperature, self.noise_repair, self.conformal)
        saved = saving.SavedModel(
            state, *structure, self.draws, self.weight_prior.std, *calibration
        )
        storage.write(path, saved)


def restore_model(
    saved: saving.SavedModel, network: saving.Architecture | None, likelihood: Likelihood | None
) -> Model:
    network = network.network if isinstance(network, Model) else network
    likelihood = saved.build_likelihood(likelihood)
    model = Model(
        saved.build_network(network), likelihood, draws=saved.draws, prior_std=saved.prior_std
    )
    try:
        saved.state.load_into(model)
    except RuntimeError as error:
        raise ValueError(f"the network does not match the saved weights: {error}") from None
    model.conformal = saved.conformal
    model.temperature = saved.temperature
    model.noise_repair = saved.noise_repair
    return model
