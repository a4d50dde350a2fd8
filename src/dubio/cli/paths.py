"""Checks on a command's files, made before any slow work."""

from pathlib import Path

from dubio._base.output import check_writable
from dubio.loading import load
from dubio.tabular.estimators import AnyEstimator


def check_output(output: Path, *inputs: Path) -> None:
    if str(output) == "-":
        return
    for source in inputs:
        same = output.exists() and source.exists() and output.samefile(source)
        if same or (source.is_dir() and output.resolve().is_relative_to(source.resolve())):
            raise ValueError(f"the output {output} would alter the input {source}; name another")
    check_writable(output)


def open_model(path: Path) -> AnyEstimator:
    model = load(path)
    if not isinstance(model, AnyEstimator):
        raise ValueError(f"{path} holds a {type(model).__name__}, which is for Python alone")
    return model
