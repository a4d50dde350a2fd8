import threading
import time

import pandas as pd
import pytest
from helpers import houses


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
