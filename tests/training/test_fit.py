import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubio
from dubio.likelihoods import Categorical, Normal
from dubio.nn import StackedLinear


def perceptron(n_out=2):
    return nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, n_out))


def fan(n):
    x = torch.rand(n, 1) * 4 - 2
    return x, x[:, 0].sin() + (0.3 + 0.1 * x[:, 0]) * torch.randn(n)


def test_attenuation_finds_the_noise_and_keeps_the_mean():
    x, y = fan(3000)
    attenuated, plain = (
        dubio.Model(perceptron(), Normal("predicted")),
        dubio.Model(perceptron(1), Normal(1.0)),
    )
    errors = []
    for model in (attenuated, plain):
        dubio.fit(model, x, y, steps=800)
        errors.append((model.predict(x).mean - x[:, 0].sin()).square().mean().sqrt())
    assert errors[0] < errors[1] + 0.005 < 0.04
    assert (attenuated.predict(x).aleatoric_std / (0.3 + 0.1 * x[:, 0]) - 1).abs().mean() < 0.08


def test_the_loss_is_the_true_nll_whatever_the_shape_of_y():
    (x, y), model = fan(20), dubio.Model(perceptron(), Normal("predicted"), prior_std=None)
    expected = -model.predict(x).log_prob(y).mean().item()
    assert (
        model.loss(x, y, 20).item()
        == model.loss(x, y[:, None], 20).item()
        == pytest.approx(expected)
    )


@pytest.mark.parametrize("through_loader", [False, True])
def test_a_line_reaches_least_squares(through_loader):
    x, y = fan(300)
    model = dubio.Model(nn.Linear(1, 1), Normal("learned"))
    data = [DataLoader(TensorDataset(x, y), 100, shuffle=True)] if through_loader else [x, y]
    dubio.fit(model, *data, epochs=120, lr=0.05)
    design = torch.cat([x, x**0], 1)
    best = (design @ torch.linalg.lstsq(design, y[:, None]).solution)[:, 0]
    assert (model.predict(x).mean - best).abs().max() < 0.01
    assert model.predict(x).std[0].item() == pytest.approx((y - best).std().item(), rel=0.02)


def test_seeds_repeat_and_global_state_is_left_alone():
    x, y = fan(50)
    state, means = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        model = dubio.ensemble(perceptron, Normal("predicted"), members=3, seed=seed)
        dubio.fit(model, x, y, steps=5, batch_size=8, seed=seed)
        means.append(model.predict(x).mean)
    assert means[0].equal(means[1])
    assert not means[0].equal(means[2])
    assert torch.get_rng_state().equal(state)


def test_early_stopping_keeps_the_best_weights():
    x, held_x, y, held_y = torch.randn(20, 1), torch.randn(99, 1), torch.randn(20), torch.randn(99)
    model = dubio.Model(perceptron(), Normal("predicted"))
    history = dubio.fit(model, x, y, epochs=900, validation=(held_x, held_y), patience=5)
    assert len(history.steps) < 900
    assert dubio.metrics.nll(held_y, model.predict(held_x)) == pytest.approx(
        min(history.validation_loss)
    )


def test_divergence_is_recovered_from_or_reported():
    (x, y), model = fan(200), dubio.Model(nn.Linear(1, 1), Normal(1.0))
    assert dubio.fit(model, x, y, epochs=40, optimizer=torch.optim.SGD, lr=300).recoveries
    assert (model.predict(x).mean - y).std() < 0.5
    x[3] = torch.nan
    with pytest.raises((dubio.DivergenceError, ValueError), match="NaN"):
        dubio.fit(model, x, y, epochs=3)
    assert model.network.weight.isfinite().all()


def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not():
    x = torch.randn(256, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8))[0]
    y, errors = x @ torch.randn(8) * 2, []
    for optimizer in (dubio.Soap, torch.optim.Adam):
        model = dubio.Model(StackedLinear(8, 1, members=2), Normal(1.0))
        dubio.fit(model, x, y, steps=300, batch_size=256, optimizer=optimizer, lr=0.05)
        errors.append((model.predict(x).mean - y).std())
    assert errors[0] < errors[1] / 2


def test_copied_members_are_refused():
    with pytest.raises(ValueError, match="identical"):
        dubio.ensemble([perceptron()] * 2, Categorical())


def test_a_calibrated_ensemble_loads_whole(tmp_path):
    model = dubio.ensemble(perceptron, Normal("predicted"), members=3)
    dubio.fit(model, *fan(300), steps=100)
    x, y = fan(3000)
    with pytest.raises(RuntimeError, match="calibrate"):
        model.predict_interval(x)
    model.calibrate(*fan(1500)).save(tmp_path / "model")
    intervals = dubio.load(tmp_path / "model", network=perceptron()).predict_interval(x)
    assert intervals.equal(model.predict_interval(x))
    assert dubio.metrics.coverage(y, intervals) == pytest.approx(0.9, abs=0.025)


def test_labels_out_of_range_are_named():
    with pytest.raises(ValueError, match="0 to 1; got 2"):
        dubio.fit(dubio.Model(perceptron(), Categorical()), torch.ones(3, 1), torch.arange(3))


@pytest.mark.parametrize("through_loader", [False, True])
def test_a_large_network_on_few_rows_is_stopped_early(through_loader):
    x = torch.randn(1100, 3)
    y = x.sum(1) + 0.3 * torch.randn(1100)
    model = dubio.ensemble(
        lambda: nn.Sequential(nn.Linear(3, 50), nn.ReLU(), nn.Linear(50, 2)), Normal("predicted")
    )
    dubio.fit(
        model,
        *(
            [DataLoader(TensorDataset(x[:100], y[:100]), 50)]
            if through_loader
            else [x[:100], y[:100]]
        ),
    )
    assert 0.85 < dubio.metrics.coverage(y[100:], model.predict(x[100:]).credible_interval()) < 0.96
