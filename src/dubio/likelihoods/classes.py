"""Likelihoods of classes, which are given as positions 0..K-1."""

import math
from dataclasses import replace
from numbers import Integral

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base.checks import check_choice, match_targets
from dubio._base.chunks import chunk_slices
from dubio._base.grid import Grid
from dubio.gp.classes import log_link
from dubio.likelihoods import moderation
from dubio.likelihoods.base import Information, Likelihood, per_row, positive
from dubio.predictive import ClassPredictive
from dubio.predictive.base import CHUNK
from dubio.predictive.classification import IGNORED, as_positions, check_positions
from dubio.predictive.labels import LabelPredictive
from dubio.predictive.latent import Latent, even_noise
from dubio.storage import storable

_OUTPUTS_PER_PASS = 4096  # Few enough for all their draws to stay in cache.


@storable("likelihood.categorical")
class Categorical(Likelihood):
    """The network gives K logits, or one for two classes.

    Args:
        axis: Where the logits of a map lie. The default is 1 for images `[N, K, H, W]` and
            volumes, and the last for tokens `[N, T, K]`.
        ignore_index: The label of a pixel, token or row that has no outcome, such as padding.
    """

    # `laplace` sets this, and a Gaussian belief is then moderated in place of being averaged over.
    absorbed_variance: float | None = None
    # More sweeps keep more of the Gaussian's spread in the opinions, and take longer.
    sinkhorn_sweeps = 4
    saved_settings = (*Likelihood.saved_settings, "absorbed_variance", "sinkhorn_sweeps")
    _slope = moderation.LOGIT_SLOPE

    def __init__(self, *, axis: int | None = None, ignore_index: int = IGNORED) -> None:
        super().__init__(axis=axis)
        if not isinstance(ignore_index, Integral):
            raise ValueError(f"ignore_index must be a whole number; got {ignore_index!r}")
        self.ignore_index: int = int(ignore_index)
        if ignore_index != IGNORED:
            self.options["ignore_index"] = self.ignore_index

    def logits(self, output: Tensor) -> Tensor:
        """From outputs on the last axis."""
        # A softmax over one logit would be certain of everything.
        return functional.pad(output, (1, 0)) if output.shape[-1] == 1 else output

    def is_ignored(self, y: Tensor, grid: Grid) -> Tensor:
        # Bytes would wrap -100 round to 156.
        return (y if y.is_floating_point() else y.long()) == self.ignore_index

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        grid = self.grid(output)
        log_probs = self.logits(grid.outputs_last(output)).log_softmax(-1)
        positions = as_positions(grid.targets_last(y), log_probs.shape[1:]).long()[..., None]
        ignored = positions == self.ignore_index
        index = positions.masked_fill(ignored, 0).expand(len(output), *positions.shape)
        return per_row(log_probs.gather(-1, index).masked_fill(ignored, 0))

    def predictive(self, output: Tensor) -> ClassPredictive:
        grid = self.grid(output)
        predictive = self._of_logits(self.logits(grid.outputs_last(output)), output)
        return predictive.arranged(grid) if grid.is_map else predictive

    def _of_logits(self, logits: Tensor, output: Tensor) -> ClassPredictive:
        return ClassPredictive(logits, dtype=output.dtype, ignore_index=self.ignore_index)

    def latent_predictive(self, latent: Latent, temperature: float = 1.0) -> ClassPredictive:
        if self.absorbed_variance is None:
            predictive = self.predictive(self.draws_from(latent))
            return replace(predictive, logits=predictive.logits / temperature)
        if latent.grid is not None:
            return self._merged_predictive(latent, self.absorbed_variance, temperature)
        precise = latent.double()
        variance = self._slope * moderation.margin_variance(precise)
        moderated = precise.mean / moderation.softening(variance, self.absorbed_variance)
        log_probs = (self.logits(moderated)[0] / temperature).log_softmax(-1)
        # Draws about this centre average to nearly the right probabilities already.
        centred = replace(
            latent, mean=(moderated * (1 + variance).sqrt() / temperature).to(latent.mean)
        )
        parts = []
        for rows in chunk_slices(log_probs, _OUTPUTS_PER_PASS // log_probs.shape[1]):
            draws = self.logits(self.draws_from(centred[rows]))
            parts.append(moderation.with_mean(draws, log_probs[rows], self.sinkhorn_sweeps))
        return self._of_logits(torch.cat(parts, 1), latent.mean)

    def _merged_predictive(
        self, latent: Latent, absorbed: float, temperature: float
    ) -> ClassPredictive:
        """The same probabilities as for rows. A map has too many positions for draws at each."""
        log_probs, epistemic = [], []
        for rows in chunk_slices(latent.mean, CHUNK // latent.mean.shape[-1], axis=1):
            own = latent[rows]
            variance = self._slope * moderation.margin_variance(own)
            logits = self.logits(own.mean / moderation.softening(variance, absorbed))[0]
            log_probs.append((logits.T.contiguous() / temperature).log_softmax(0))
            as_logits = replace(own, std=own.std * math.sqrt(self._slope / moderation.LOGIT_SLOPE))
            epistemic.append(moderation.mutual_information(as_logits, log_probs[-1]))
        predictive = self._of_logits(torch.cat(log_probs, 1).T[None], latent.mean)
        return replace(predictive, unexplained=torch.cat(epistemic), is_merged=True)

    def moderate(self, latent: Latent, y: Tensor, *, of_maps: bool = False) -> ClassPredictive:
        """Soften as much as these rows allow. Returns their probabilities, as one opinion."""
        latent = latent.double()
        variance = self._slope * moderation.margin_variance(latent)

        def log_probs(absorbed: float) -> Tensor:
            return self.logits(latent.mean / moderation.softening(variance, absorbed)).log_softmax(
                -1
            )

        targets = _as_probabilities(y, self.logits(latent.mean)[0].softmax(-1))
        absorbed = moderation.least_absorbed(lambda own: -(targets * log_probs(own)).sum(), of_maps)
        self.absorbed_variance = absorbed
        return ClassPredictive(log_probs(absorbed))

    def information(self, output: Tensor) -> Information:
        if output.shape[-1] == 1:
            return Information(output.sigmoid() * (-output).sigmoid())
        probs = output.softmax(-1)
        return Information(probs, probs)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        n_classes = self.logits(torch.zeros(n_outputs)).shape[-1]
        check_positions(y, n_classes, self.ignore_index)


def _as_probabilities(y: Tensor, predicted: Tensor) -> Tensor:
    """Positions or soft labels as `[N, K]`. A row without a class is taken to be as `predicted`."""
    if y.shape == predicted.shape:
        return y.to(predicted)
    positions = match_targets(y, predicted.shape[:1]).to(predicted)
    one_hot = (positions[:, None] == torch.arange(predicted.shape[1]).to(predicted)).to(predicted)
    return one_hot.where(one_hot.any(1, True), predicted)


@storable("likelihood.one_against_rest")
class OneAgainstRest(Categorical):
    """Each output is one class's log-odds or probit against the rest. They are then normalised."""

    def __init__(
        self, link: str = "logit", *, axis: int | None = None, ignore_index: int = IGNORED
    ) -> None:
        check_choice("link", link, ("logit", "probit"))
        super().__init__(axis=axis, ignore_index=ignore_index)
        self.link = self.options["link"] = link
        self._slope = moderation.LOGIT_SLOPE if link == "logit" else 1.0

    def logits(self, output: Tensor) -> Tensor:
        scores = torch.cat([-output, output], -1) if output.shape[-1] == 1 else output
        return log_link(scores, self.link)

    def information(self, output: Tensor) -> Information:
        if output.shape[-1] != 1:
            return Likelihood.information(self, output)
        if self.link == "logit":
            return super().information(output)
        log_density = output.square() / -2 - math.log(math.tau) / 2
        return Information((2 * log_density - self.logits(output).sum(-1, keepdim=True)).exp())


@storable("likelihood.bernoulli")
class Bernoulli(OneAgainstRest):
    """An outcome of 0 or 1. The network gives the logit of 1, or with `link` its probit.

    K outputs are K labels, any number of which a row may have. Outcomes and `probs` are then
    `[N, K]`. One output is two classes, as under `Categorical`.
    """

    def logits(self, output: Tensor) -> Tensor:
        """Several labels get a new last axis, for no and yes."""
        return super().logits(output if output.shape[-1] == 1 else output[..., None])

    def counted(self, grid: Grid, y: Tensor) -> tuple[Tensor, Tensor]:
        """A row counts if any of its labels is known."""
        rows = grid.flattened_targets(y)
        return rows, ~self.is_ignored(rows, grid)[..., None].flatten(1).all(1)

    def _of_logits(self, logits: Tensor, output: Tensor) -> ClassPredictive:
        kind = LabelPredictive if logits.ndim > output.ndim else ClassPredictive
        return kind(logits, dtype=output.dtype, ignore_index=self.ignore_index)

    def latent_predictive(self, latent: Latent, temperature: float = 1.0) -> ClassPredictive:
        if latent.mean.shape[-1] == 1:
            return super().latent_predictive(latent, temperature)
        each = super().latent_predictive(
            replace(latent.each_output(), grid=latent.grid), temperature
        )
        shape = latent.mean.shape[1:]
        unexplained = None if each.unexplained is None else each.unexplained.view(shape)
        labels = self._of_logits(each.logits.unflatten(1, shape), latent.mean)
        return replace(labels, unexplained=unexplained, is_merged=each.is_merged)

    def moderate(self, latent: Latent, y: Tensor, *, of_maps: bool = False) -> ClassPredictive:
        """The result has a row for each label of each row."""
        if latent.mean.shape[-1] > 1:
            y = match_targets(y, latent.mean.shape[1:]).flatten()
        return super().moderate(latent.each_output(), y, of_maps=of_maps)

    def information(self, output: Tensor) -> Information:
        return Information(super().information(output.reshape(-1, 1)).diagonal.view_as(output))


@storable("likelihood.noisy_logits")
class NoisyLogits(Categorical):
    """K logits, then K raw scales of Gaussian noise on them (Kendall and Gal 2017).

    The noise is averaged out within each opinion, so it counts as aleatoric.
    """

    def __init__(
        self, draws: int = 32, *, axis: int | None = None, ignore_index: int = IGNORED
    ) -> None:
        super().__init__(axis=axis, ignore_index=ignore_index)
        self.draws = self.options["draws"] = draws

    def logits(self, output: Tensor) -> Tensor:
        if output.shape[-1] % 2:
            raise ValueError(f"NoisyLogits() reads two outputs a class; got {output.shape[-1]}")
        mean, raw = output[..., None, :].chunk(2, -1)
        noisy = mean + positive(raw, self.min_std) * even_noise(self.draws, mean.shape[-1]).to(mean)
        return super().logits(noisy).log_softmax(-1).logsumexp(-2)

    information = Likelihood.information
