"""Likelihoods of classes, which are given as positions 0..K-1."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base.checks import check_choice, match_targets
from dubio._base.chunks import chunk_slices
from dubio.gp.classes import log_link
from dubio.likelihoods import moderation
from dubio.likelihoods.base import Information, Likelihood, output_axis, per_row, positive
from dubio.predictive import ClassPredictive
from dubio.predictive.classification import check_positions
from dubio.predictive.latent import Latent, even_noise
from dubio.storage import storable

_OUTPUTS_PER_PASS = 4096  # Few enough for all their draws to stay in cache.


@storable("likelihood.categorical")
class Categorical(Likelihood):
    """The network gives K logits, or one for two classes. For images they are the channels."""

    # `laplace` sets this, and a Gaussian belief is then moderated in place of being averaged over.
    absorbed_variance: float | None = None
    # More sweeps keep more of the Gaussian's spread in the opinions, and take longer.
    sinkhorn_sweeps = 4
    saved_settings = (*Likelihood.saved_settings, "absorbed_variance", "sinkhorn_sweeps")
    _slope = moderation.LOGIT_SLOPE

    def logits(self, output: Tensor) -> Tensor:
        """From outputs on the last axis."""
        # A softmax over one logit would be certain of everything.
        return functional.pad(output, (1, 0)) if output.shape[-1] == 1 else output

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        log_probs = self.logits(output.movedim(output_axis(output), -1)).log_softmax(-1)
        positions = match_targets(y, log_probs.shape[1:-1]).long().expand(log_probs.shape[:-1])
        return per_row(log_probs.gather(-1, positions[..., None]))

    def predictive(self, output: Tensor) -> ClassPredictive:
        logits = self.logits(output.movedim(output_axis(output), -1))
        return ClassPredictive(logits, class_axis=1 if output.ndim >= 5 else -1, dtype=output.dtype)

    def latent_predictive(self, latent: Latent, temperature: float = 1.0) -> ClassPredictive:
        if self.absorbed_variance is None:
            predictive = self.predictive(self.draws_from(latent))
            return replace(predictive, logits=predictive.logits / temperature)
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
        return ClassPredictive(torch.cat(parts, 1), dtype=latent.mean.dtype)

    def moderate(self, latent: Latent, y: Tensor) -> ClassPredictive:
        """Soften as much as these rows allow. Returns their probabilities, as one opinion."""
        latent = latent.double()
        variance = self._slope * moderation.margin_variance(latent)

        def log_probs(absorbed: float) -> Tensor:
            return self.logits(latent.mean / moderation.softening(variance, absorbed)).log_softmax(
                -1
            )

        targets = _as_probabilities(y, self.logits(latent.mean)[0].softmax(-1))
        absorbed = moderation.least_absorbed(lambda own: -(targets * log_probs(own)).sum())
        self.absorbed_variance = absorbed
        return ClassPredictive(log_probs(absorbed))

    def information(self, output: Tensor) -> Information:
        if output.shape[-1] == 1:
            return Information(output.sigmoid() * (-output).sigmoid())
        probs = output.softmax(-1)
        return Information(probs, probs)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        check_positions(y, self.logits(torch.zeros(n_outputs)).shape[-1])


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

    def __init__(self, link: str = "logit") -> None:
        check_choice("link", link, ("logit", "probit"))
        super().__init__(link=link)
        self.link = link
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
    """An outcome of 0 or 1. The network gives the logit of 1, or with `link` its probit."""

    def logits(self, output: Tensor) -> Tensor:
        if output.shape[-1] != 1:
            raise ValueError(
                f"Bernoulli() reads one logit, but the network gives {output.shape[-1]}; "
                "use Categorical() for one logit a class"
            )
        return super().logits(output)


@storable("likelihood.noisy_logits")
class NoisyLogits(Categorical):
    """K logits, then K raw scales of Gaussian noise on them (Kendall and Gal 2017).

    The noise is averaged out within each opinion, so it counts as aleatoric.
    """

    def __init__(self, draws: int = 32) -> None:
        super().__init__(draws=draws)
        self.draws = draws

    def logits(self, output: Tensor) -> Tensor:
        if output.shape[-1] % 2:
            raise ValueError(f"NoisyLogits() reads two outputs a class; got {output.shape[-1]}")
        mean, raw = output[..., None, :].chunk(2, -1)
        noisy = mean + positive(raw, self.min_std) * even_noise(self.draws, mean.shape[-1]).to(mean)
        return super().logits(noisy).log_softmax(-1).logsumexp(-2)

    information = Likelihood.information
