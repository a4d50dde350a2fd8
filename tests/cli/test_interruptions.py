"""A run that is cut short leaves nothing behind."""

import signal
import subprocess
import sys
import time

import pytest
from helpers import houses

resource = pytest.importorskip("resource", reason="these signals and limits are POSIX's")


@pytest.fixture
def predict(house_model, tmp_path):
    house_model.save(tmp_path / "model")
    (tmp_path / "out").mkdir()

    def start(n_rows, ending, **options):
        houses(n_rows)[0].to_parquet(tmp_path / "rows.parquet")
        arguments = ["predict", "model", "rows.parquet", "-o", f"out/scored.{ending}"]
        command = [sys.executable, "-m", "dubio", *arguments]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options)

    return start


def test_a_signal_leaves_nothing(predict, tmp_path):
    with predict(500_000, "csv") as process:
        while not list(tmp_path.glob("out/*/*")) and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        assert process.communicate()[1] == ""
    assert process.returncode == 128 + signal.SIGTERM
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(("n_rows", "ending"), [(2000, "csv"), (2000, "xlsx"), (2, "xlsx")])
def test_a_full_disk_is_one_line(predict, tmp_path, n_rows, ending):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    with predict(n_rows, ending, preexec_fn=fill_the_disk) as process:
        (line,) = process.communicate()[1].splitlines()
    assert "too large" in line
    assert process.returncode == 1
    assert not list((tmp_path / "out").iterdir())
