"""The user's network never changes, and its replica computes what it would."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType

import pytest
import torch
from helpers import convolutional, in_batches, stripes
from torch import nn
from torch.nn.utils import parametrizations, prune

import dubio
from dubio._base import batches
from dubio._base.replicas import replica
from dubio.inference import probing
from dubio.likelihoods import Categorical


def uses(network, x, y):
    """Each way to use a trained network, as a function of rows."""
    loader, plain = in_batches(x, y), dubio.Model(network, Categorical())
    models = [
        plain,
        dubio.mc_dropout(network, Categorical(), 5),
        dubio.laplace(network, Categorical(), loader),
        dubio.laplace(network, Categorical(), loader, weights="all", structure="kron"),
        dubio.Model(dubio.nn.variational(network), Categorical(), draws=4),
    ]
    return [
        *(lambda rows, model=model: model.predict(rows).members for model in models),
        dubio.Mahalanobis(network).fit(loader).score,
        dubio.Energy(network).score,
        partial(dubio.sharpness, plain),
        lambda rows: dubio.adversarial.fgsm(network, rows, y[: len(rows)], 0.1),
        lambda rows: (
            dubio.fisher_information(plain, [(rows, y[: len(rows)])], structure="diagonal").dense
        ),
    ]


def test_the_network_is_unchanged_even_during_a_pass():
    network, seen = convolutional().train(), set()
    layers = tuple(network.modules())

    def look(*_):
        hooks = sum(len(layer._forward_hooks) for layer in layers)
        weights = tuple(id(weight) for layer in layers for weight in layer.parameters())
        seen.add((all(layer.training for layer in layers), hooks, weights))

    network[4].register_forward_hook(look)
    look()
    before, (x, y) = copy.deepcopy(network.state_dict()), stripes(12)
    for use in uses(network, x, y):
        use(x)
    assert len(seen) == 1
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_threads_get_the_answers_of_one_thread():
    network, (x, y) = convolutional().train(), stripes(24)
    jobs = [partial(use, rows) for use in uses(network, x, y) for rows in x.split(3)]
    expected, state = [job() for job in jobs], torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: job(), jobs))
    torch.testing.assert_close(found, expected)
    assert all(layer.training for layer in network.modules())
    assert torch.get_rng_state().equal(state)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, 2, dropout=0.5, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


class SelfHooked(nn.Module):
    """Reads what its own hooks wrote, and counts its passes in a buffer."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.kept = nn.Linear(3, 3), nn.Linear(3, 2), {}
        self.register_buffer("passes", torch.zeros(()))
        names = {self.body: "first"}
        self.body.register_forward_hook(lambda m, _, out: self.kept.update({names[m]: out}))
        self.body.register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.second = output.tanh()

    def forward(self, x):
        self.passes += 1
        self.body(x)
        return self.head(self.kept.pop("first") + self.second)


def perceptron():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))


def altered(change):
    network = perceptron()
    change(network)
    return network


def wrap_forward(network):
    old = network.forward
    network.forward = lambda x: 2 * old(x)


def bind_forward(network):
    network.forward = MethodType(lambda self, x: self[3](self[1](x)), network)


NETWORKS = {
    "recurrent": Recurrent,
    "hooks": SelfHooked,
    "closure": partial(altered, wrap_forward),
    "method": partial(altered, bind_forward),
    "tied": partial(altered, lambda n: setattr(n[3], "weight", n[0].weight)),
    "parametrized": partial(altered, lambda n: parametrizations.spectral_norm(n[0])),
    "pruned": partial(altered, lambda n: prune.l1_unstructured(n[0], "weight", 0.5)),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_replica_follows_the_network_and_its_later_weights(kind):
    network, x = NETWORKS[kind](), torch.randn(5, 3)
    model = dubio.Model(network, Categorical())
    model.predict(x)
    weights = {name: w.detach().clone() for name, w in network.named_parameters()}
    earlier = probing.run(network, x)
    for weight in network.parameters():
        weight.detach().add_(torch.randn_like(weight))
    before = copy.deepcopy(network.state_dict())
    found = model.outputs(x)[0]
    torch.testing.assert_close(batches.call_with(network, weights, x), earlier)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(found, network.eval()(x))


def test_recurrent_layers_on_cuda_allow_gradients_without_dropout(monkeypatch):
    network, x = Recurrent(), torch.randn(5, 3)
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    twin = replica(network)
    monkeypatch.undo()
    assert twin.lstm.training
    torch.testing.assert_close(twin(x), network.eval()(x))


def test_sharpness_runs_recurrent_rows_one_at_a_time():
    model, x = dubio.Model(Recurrent(), Categorical()), torch.randn(3, 4)
    alone = [dubio.sharpness(model, row, overall=True) for row in x.split(1)]
    torch.testing.assert_close(dubio.sharpness(model, x), torch.stack(alone))


def compiled_in_place(network):
    network.compile(backend="eager")
    return network


@pytest.mark.parametrize(
    "wrap", [partial(torch.compile, backend="eager"), compiled_in_place, nn.DataParallel]
)
def test_compiled_and_parallel_networks_answer_as_plain_ones(wrap):
    network, (x, y) = convolutional().eval(), stripes(12)
    wrapped = wrap(copy.deepcopy(network))
    wrapped(x)
    pairs = list(zip(uses(wrapped, x, y), uses(network, x, y), strict=True))
    del pairs[4]  # The variational copy is a new network, which its wrapper does not call.
    for ours, theirs in pairs:
        torch.testing.assert_close(ours(x), theirs(x))


def test_inference_mode_changes_no_answer():
    network, (x, y) = convolutional(), stripes(12)
    expected = [use(x) for use in uses(network, x, y)]
    with torch.inference_mode():
        x, y = x.clone(), y.clone()
        for own in (network, copy.deepcopy(network)):
            torch.testing.assert_close([use(x) for use in uses(own, x, y)], expected)
        dubio.fit(dubio.Model(network, Categorical()), x, y, steps=2)


def test_a_default_of_float64_changes_no_answer():
    network, (x, y) = convolutional(), stripes(12)
    expected = [use(x) for use in uses(network, x, y)]
    torch.set_default_dtype(torch.float64)
    try:
        found = [use(x) for use in uses(network, x, y)]
        dubio.fit(dubio.Model(convolutional(), Categorical()), x, y, steps=2)
    finally:
        torch.set_default_dtype(torch.float32)
    del found[4], expected[4]  # torch draws other numbers in float64.
    torch.testing.assert_close(found, expected)
