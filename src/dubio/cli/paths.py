"""Checks on a command's files, made before any slow work."""

from pathlib import Path
from typing import TYPE_CHECKING

from dubio._base.output import check_writable

if TYPE_CHECKING:
    from dubio.tabular.estimators import AnyEstimator


def check_output(output: Path, *inputs: Path) -> None:
    if str(output) == "-":
        return
    for source in inputs:
        same = output.exists() and source.exists() and output.samefile(source)
        if same or (source.is_dir() and output.resolve().is_relative_to(source.resolve())):
            raise ValueError(f"the output {output} would alter the input {source}; name another")
    check_writable(output)


def open_model(path: Path) -> "AnyEstimator":
    from dubio import loading, storage  # noqa: F401  loading registers every tag
    from dubio.tabular.estimators.base import SavedEstimator
    from dubio.tabular.estimators.calibrated import CalibratedEstimator

    saved = storage.read(path)
    if not isinstance(saved, SavedEstimator):
        raise ValueError(f"{path} is not a model of a table; open it in Python, with dubio.load")
    model = saved.restore()
    if isinstance(model, CalibratedEstimator):
        model.adopt(None)
    return model
