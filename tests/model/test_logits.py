import pytest
import torch
from torch import nn

import dubio
from dubio.likelihoods import Categorical, Normal


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 8), nn.Sigmoid(), nn.Dropout(), nn.Linear(8, 3))
        self.end = end

    def forward(self, x):
        return self.end(self.body(x))


X, Y = torch.linspace(-1, 1, 20).view(10, 2), torch.arange(10) % 2
USES = {
    "predict": lambda build: dubio.Model(build(), Categorical()).predict(X),
    "fit": lambda build: dubio.fit(dubio.Model(build(), Categorical()), X, Y, steps=1),
    "dropout": lambda build: dubio.mc_dropout(build(), Categorical()).predict(X),
    "last layer": lambda build: dubio.laplace(build(), Categorical(), [(X, Y)]),
    "full": lambda build: dubio.laplace(build(), Categorical(), [(X, Y)], weights="all"),
    "kron": lambda build: dubio.laplace(
        build(), Categorical(), [(X, Y)], weights="all", structure="kron"
    ),
    "ensemble": lambda build: dubio.ensemble(build, Categorical(), members=2).predict(X),
    "one member": lambda build: dubio.ensemble(
        [nn.Sequential(build(), nn.Softshrink(2.0)), build()], Categorical()
    ).predict(X),
    "attack": lambda build: dubio.adversarial.fgsm(build(), X, Y, 0.1),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("softmax", nn.Softmax(-1)),
        ("softmax", lambda z: z.softmax(-1)[:, 1]),
        ("softmax", lambda z: z.log_softmax(-1).exp()),
        ("sigmoid", nn.Sigmoid()),
        ("sigmoid", lambda z: torch.sigmoid(z[:, 0])),
    ],
)
def test_probabilities_are_not_read_as_logits(use, name, end):
    with pytest.raises(ValueError, match=f"ends in a {name}"):
        USES[use](lambda: Ending(end))


@pytest.mark.parametrize("use", USES)
def test_log_probabilities_are_logits(use):
    USES[use](lambda: Ending(nn.LogSoftmax(-1)))


def test_small_logits_and_bounded_regressions_are_accepted():
    dubio.Model(Ending(lambda z: 0.5 + z / 100), Categorical()).predict(X)
    dubio.Model(nn.Identity(), Categorical()).predict(torch.eye(3))
    dubio.Model(Ending(nn.Sigmoid()), Normal(0.1)).predict(X)


def test_members_must_all_end_in_a_distribution_or_none():
    end = dubio.nn.DistributionLambda(lambda z: torch.distributions.Normal(z, 1.0))
    members = [nn.Sequential(nn.Linear(2, 1), end), nn.Linear(2, 1)]
    for likelihood in (None, Normal(1.0)):
        with pytest.raises(ValueError, match="end every member in one"):
            dubio.ensemble(members, likelihood).predict(X)
