import math

import pytest
import torch
from helpers import check_against
from scipy import stats

from dubio import likelihoods


@pytest.mark.parametrize(
    ("likelihood", "output", "reference"),
    [
        (likelihoods.Laplace(2.0), [1.0], stats.laplace(1, 2**0.5)),
        (likelihoods.LogNormal(0.5), [1.0], stats.lognorm(0.5, scale=math.e)),
        (
            likelihoods.NegativeBinomial(),
            [math.log(6), math.log(math.expm1(0.5 - 1e-5))],
            stats.nbinom(2, 0.25),
        ),
    ],
)
def test_likelihoods_match_scipy(likelihood, output, reference):
    check_against(
        likelihood.predictive(torch.tensor([[output]]).double()).as_arrays(), reference, 1e-6
    )


def test_noisy_logits_average_the_softmax():
    probs = likelihoods.NoisyLogits(512).predictive(torch.tensor([[[2.0, 0.0, 3.0, 3.0]]])).probs
    noisy = torch.tensor([2.0, 0.0]) + math.log1p(math.exp(3)) * torch.randn(200_000, 2)
    assert probs[0].tolist() == pytest.approx(noisy.softmax(1).mean(0).tolist(), abs=0.01)
