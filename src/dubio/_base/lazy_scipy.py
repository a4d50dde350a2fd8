"""SciPy's modules, each imported at its first use. Most predictions need none of them."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return import_module(f"scipy.{name}")


def is_sparse(values: object) -> bool:
    return type(values).__module__.startswith("scipy.sparse")
