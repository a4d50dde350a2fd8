import subprocess
import sys

import ranks
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dubio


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


def test_each_process_takes_its_own_gpu(monkeypatch):
    chosen = []
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "8", "LOCAL_RANK": "5"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    with dubio.single_process():
        assert chosen == [5]


def test_a_distributed_sampler_reshuffles_each_epoch():
    rows, seen = TensorDataset(torch.arange(8.0)[:, None], torch.zeros(8)), []
    loader = DataLoader(rows, 8, sampler=DistributedSampler(rows, num_replicas=1, rank=0))
    line = torch.nn.Linear(1, 1)
    line.register_forward_pre_hook(lambda m, x: seen.append(x[0]) if m.training else None)
    dubio.fit(dubio.Model(line, dubio.likelihoods.Normal(1.0)), loader, epochs=3)
    assert len({tuple(batch.flatten().tolist()) for batch in seen}) == 3
