"""Checks on a command's files, made before any slow work."""

from pathlib import Path
from typing import Any

from dubio import storage


def check_output(output: Path, *inputs: Path) -> None:
    if str(output) == "-":
        return
    for source in inputs:
        same = output.exists() and source.exists() and output.samefile(source)
        if same or (source.is_dir() and output.resolve().is_relative_to(source.resolve())):
            raise ValueError(f"the output {output} would alter the input {source}; name another")
    storage.check_writable(output)


def open_model(path: Path) -> Any:
    from dubio.loading import load

    return load(path)
