"""Several processes, a cluster on loopback, checkpoints and ONNX."""

import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import ranks
import torch
from conftest import houses
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dubio
from dubio.likelihoods import Normal
from dubio.nn import DenseVariational


def test_two_processes_match_one(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [sys.executable, *launch, ranks.__file__, tmp_path],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for rank in (0, 1):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), ranks.results(), rtol=1e-6, atol=1e-8
        )


@pytest.mark.filterwarnings("ignore")
def test_dask_matches_local_when_a_worker_is_killed(command, house_model, tmp_path):
    from distributed import LocalCluster

    house_model.save("model")
    (tmp_path / "rows").mkdir()
    for part in range(24):
        houses(2000, seed=part)[0].to_parquet(f"rows/{part:02}.parquet")
    command("predict", "model", "rows", "-o", "local.parquet")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        killed = threading.Event()

        def kill_once_output_has_begun():
            for _ in range(6000):
                if list(tmp_path.glob(".dubio-*/*")):
                    cluster.workers[0].process.process._process.kill()
                    return killed.set()
                time.sleep(0.01)
            return None

        threading.Thread(target=kill_once_output_has_begun, daemon=True).start()
        command(
            "predict",
            "model",
            "rows",
            "-o",
            "cluster.parquet",
            "--scheduler",
            cluster.scheduler_address,
        )
        assert killed.is_set()
    pd.testing.assert_frame_equal(
        pd.read_parquet("cluster.parquet"), pd.read_parquet("local.parquet"), rtol=1e-9
    )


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


def test_onnx_serves_a_mixed_table(command, house_model):
    house_model.save("model")
    command("export", "model", "-o", "model.onnx", "--level", 0.8)
    table = houses(50, seed=1)[0]
    table.loc[0, "town"], table.loc[1, "area"] = "Oak", np.nan
    inputs = {
        "area": table.area.to_numpy(),
        "town": table.town.to_numpy(object),
        "garden": table.garden.to_numpy(float),
        "sold": table.sold.to_numpy("datetime64[s]").astype(float),
    }
    belief = house_model.predict_dist(table)
    expected = (
        belief.mean,
        belief.aleatoric_std,
        belief.epistemic_std,
        house_model.predict_interval(table, 0.8),
    )
    for found, wanted in zip(
        onnxruntime.InferenceSession("model.onnx").run(None, inputs), expected, strict=True
    ):
        assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("kind", ["counts", "two targets", "classes"])
def test_onnx_serves_a_matrix(kind, tmp_path):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=300) + 1e6, rng.lognormal(0, 2, 300)]
    y = rng.poisson(np.exp(1.5 * (X[:, 0] - 1e6)))
    y = np.c_[y, np.log(X[:, 1]) + rng.normal(size=300)] if kind == "two targets" else y
    model = (
        dubio.Classifier().fit(X, y.clip(max=2))
        if kind == "classes"
        else dubio.Regressor().fit(X, y)
    )
    dubio.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (X[:1] + 0.1, X + 0.1):
        belief = model.predict_dist(rows)
        if kind != "classes":
            expected = (
                belief.mean,
                belief.aleatoric_std,
                belief.epistemic_std,
                model.predict_interval(rows),
            )
        else:
            expected = belief.probs, belief.aleatoric, belief.epistemic, model.predict_set(rows)
        for found, wanted in zip(session.run(None, {"input": rows}), expected, strict=True):
            assert found == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(ValueError, match="method='gp'"):
        dubio.export_onnx(dubio.Regressor("gp").fit(*houses(30)), tmp_path / "model.onnx")
