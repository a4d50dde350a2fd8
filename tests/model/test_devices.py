"""A network on another device than its rows gives the answers that it gives on the CPU."""

from unittest import mock

import pytest
import torch
from pretend_device import second_device
from torch import distributions, nn

import dubio
from dubio.likelihoods import Bernoulli, Categorical, Normal
from dubio.nn import DenseVariational, DistributionLambda

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(40, 3, 4, 4, generator=torch.Generator().manual_seed(0))
NUMBERS, CLASSES = X.sum(1), X.argmax(1)


def perceptron(n_out):
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, n_out))


def bottleneck():
    prior = distributions.Independent(distributions.Normal(torch.zeros(2), torch.ones(2)), 1)
    code = DistributionLambda(lambda z: distributions.Normal(z, z.sigmoid()), prior=prior)
    return nn.Sequential(nn.Linear(3, 2), code, nn.Linear(2, 1))


def trained(model, y=NUMBERS):
    dubio.fit(model, X, y, steps=3, optimizer=torch.optim.Adam, validation=0.2, seed=0)
    return model


def interval(model):
    return model.calibrate(X, NUMBERS).predict_interval(X)


def label_set(model):
    return model.calibrate(X, CLASSES, temperature=True).predict_set(X)


def moved_later(device):
    model = dubio.Model(perceptron(1), Normal("learned"))
    model.network.to(device)
    assert trained(model).likelihood.log_std.device == device
    return interval(model)


def bagged(device):
    model = dubio.ensemble(lambda: perceptron(2), Normal("predicted"), members=5).to(device)
    with mock.patch("dubio.training.loop._MAX_STEPS", 4):
        dubio.fit(model, X, NUMBERS, optimizer=torch.optim.Adam, seed=0)
    return model.predict(X).epistemic


def laplace(n_out, likelihood, y, **options):
    return lambda device: (
        dubio.laplace(perceptron(n_out).to(device), likelihood, [(X, y)], **options)
        .predict(X)
        .epistemic
    )


def detector(kind):
    return lambda device: kind(perceptron(3).to(device)).fit(X, CLASSES).calibrate(X).score(X)


def classifier(device):
    return dubio.Model(perceptron(3).to(device), Categorical())


def of_maps(likelihood, y, **options):
    def answers(device):
        network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 3, 3, padding=1))
        model = dubio.laplace(network.to(device), likelihood, [(IMAGES, y)], **options)
        is_class = isinstance(likelihood, Categorical)
        model.calibrate(IMAGES, y, temperature=is_class)
        regions = model.predict_set(IMAGES, 0.5) if is_class else model.predict_interval(IMAGES)
        scores = dubio.Detector(network).fit(IMAGES).score_map(IMAGES)
        parts = model.predict(IMAGES).epistemic, regions.float().mean(), scores.mean()
        return torch.cat([part.cpu().flatten().float() for part in parts])

    return answers


USES = {
    "maps": of_maps(Categorical(), IMAGES.argmax(1), structure="full"),
    "maps of labels": of_maps(Bernoulli(), IMAGES > 0, structure="kron"),
    "maps of numbers": of_maps(Normal(1.0), IMAGES),
    "learned noise": lambda d: interval(
        trained(dubio.Model(perceptron(1).to(d), Normal("learned")))
    ),
    "moved later": moved_later,
    "classes": lambda d: label_set(trained(classifier(d), CLASSES)),
    "prior": lambda d: interval(trained(dubio.Model(bottleneck().to(d), Normal(1.0)))),
    "variational": lambda d: interval(
        trained(dubio.Model(DenseVariational(3, 1).to(d), Normal(1.0)))
    ),
    "ensemble": lambda d: interval(
        trained(dubio.ensemble(lambda: perceptron(1), Normal(1.0)).to(d))
    ),
    "bagging": bagged,
    "dropout": lambda d: label_set(dubio.mc_dropout(perceptron(3).to(d), Categorical())),
    "laplace": laplace(3, Categorical(), CLASSES),
    "laplace noise": laplace(1, Normal("learned"), NUMBERS),
    "laplace full": laplace(3, Categorical(), CLASSES, weights="all"),
    "laplace kron": laplace(3, Categorical(), CLASSES, weights="all", structure="kron"),
    "laplace kron noise": laplace(1, Normal("learned"), NUMBERS, weights="all", structure="kron"),
    "fisher": lambda d: dubio.fisher_information(classifier(d), [(X, CLASSES)]).matrix,
    "sharpness": lambda d: dubio.sharpness(classifier(d), X),
    "attack": lambda d: dubio.adversarial.fgsm(classifier(d), X, CLASSES, 0.1),
    "mahalanobis": detector(dubio.Mahalanobis),
    "neighbours": detector(dubio.NearestNeighbours),
    "energy": detector(dubio.Energy),
}
# A GPU's generator gives other dropout masks and weights than the CPU's.
DRAWN_ON_THE_DEVICE = {
    *("learned noise", "moved later", "classes", "prior", "variational"),
    *("ensemble", "bagging", "dropout"),
}


@pytest.mark.parametrize("mps", [False, True])
@pytest.mark.parametrize("name", USES)
def test_no_operation_mixes_devices_or_needs_float64_on_mps(name, mps):
    expected = USES[name](torch.device("cpu"))
    torch.manual_seed(0)
    with second_device(mps) as device:
        found = USES[name](device).cpu()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_the_pretend_device_notices_a_mix():
    with second_device() as device, pytest.raises(AssertionError, match="two devices"):
        X.to(device) + X


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", USES)
def test_cuda_gives_the_answers_of_the_cpu(name):
    expected = USES[name](torch.device("cpu"))
    torch.manual_seed(0)
    found = USES[name](torch.device("cuda", 0)).cpu()
    assert found.shape == expected.shape
    if name not in DRAWN_ON_THE_DEVICE:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not found.isnan().any()
