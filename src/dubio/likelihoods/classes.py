"""Likelihoods of classes, which are given as positions 0..K-1."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dubio._base.checks import check_choice, match_targets
from dubio.gp.classes import log_link
from dubio.likelihoods.base import Information, Likelihood, output_axis, per_row, positive
from dubio.predictive import ClassPredictive
from dubio.predictive.classification import check_positions
from dubio.predictive.latent import even_noise
from dubio.storage import storable


@storable("likelihood.categorical")
class Categorical(Likelihood):
    """The network gives K logits, or one for two classes. For images they are the channels."""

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

    def information(self, output: Tensor) -> Information:
        if output.shape[-1] == 1:
            return Information(output.sigmoid() * (-output).sigmoid())
        probs = output.softmax(-1)
        return Information(probs, probs)

    def check_targets(self, y: Tensor, n_outputs: int) -> None:
        check_positions(y, self.logits(torch.zeros(n_outputs)).shape[-1])


@storable("likelihood.one_against_rest")
class OneAgainstRest(Categorical):
    """Each output is one class's log-odds or probit against the rest. They are then normalised."""

    def __init__(self, link: str = "logit") -> None:
        check_choice("link", link, ("logit", "probit"))
        super().__init__(link=link)
        self.link = link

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
