from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dubio
from dubio.likelihoods import Normal
from dubio.nn import DenseVariational


@pytest.mark.parametrize("through_loader", [False, True])
def test_an_interrupted_fit_resumes_to_the_same_result(through_loader, tmp_path):
    x, y = torch.randn(100, 2), torch.randn(100)

    def train(stop_at=None, **options):
        torch.manual_seed(1)
        model, checks = dubio.Model(DenseVariational(2, 1), Normal("learned")), []

        def score(model):
            checks.append(model.predict(x).std.mean().item())
            if len(checks) == stop_at:
                raise KeyboardInterrupt
            return checks[-1]

        data = [DataLoader(TensorDataset(x, y), 16, shuffle=True)] if through_loader else [x, y]
        history = dubio.fit(
            model,
            *data,
            steps=60,
            checks=6,
            batch_size=16,
            validation=score,
            averaging=0.5,
            seed=3,
            **options,
        )
        return model.predict(x).mean.tolist(), history, len(checks)

    with pytest.raises(KeyboardInterrupt):
        train(stop_at=4, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="other data or options"):
        train(checkpoint=tmp_path / "run", lr=0.5)
    assert train(checkpoint=tmp_path / "run") == (*train()[:2], 3)
    assert not list(tmp_path.iterdir())


def test_a_stream_with_a_stated_row_count():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                x = torch.randn(64, 1)
                yield x, 2 * x + torch.randn(64, 1)

    model = dubio.Model(DenseVariational(1, 1), Normal(1.0))
    dubio.fit(model, DataLoader(Endless(), batch_size=None), n_train=400, steps=1500)
    assert model.predict(torch.zeros(1, 1)).epistemic_std.item() == pytest.approx(0.05, rel=0.2)


def test_a_time_limit_shortens_the_schedule(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(
        "dubio.training.run.time", type("Clock", (), {"monotonic": lambda: next(ticks)})
    )
    x, model = torch.randn(50, 1), dubio.Model(nn.Linear(1, 1), Normal(1.0))
    assert dubio.fit(model, x, x, steps=10**6, time_limit=900).steps[-1] < 900
    assert (model.predict(x).mean - x[:, 0]).abs().max() < 0.01


def test_a_slow_check_does_not_cancel_the_others_while_time_remains(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("dubio.training.run.time", clock)

    def score(model):
        clock.now = 4
        return 0.0

    x, model = torch.randn(50, 1), dubio.Model(nn.Linear(1, 1), Normal(1.0))
    history = dubio.fit(model, x, x, steps=50, checks=5, time_limit=30, validation=score)
    assert history.steps == [10, 20, 30, 40, 50]
