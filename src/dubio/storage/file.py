"""The model file: safetensors, with a versioned JSON description in its header. No pickle.

A saved value is a tree of JSON values, tensors and `@storable` dataclasses. The names and fields of
those dataclasses are the file format: changing one takes a new `FORMAT_VERSION` and a migration.
"""

import dataclasses
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes
from torch import Tensor

FORMAT_VERSION = 1
MAX_BYTES = 16 * 10**9

PathLike = str | os.PathLike[str]
_Class = TypeVar("_Class", bound=type)
_STORABLE: dict[str, type] = {}


def storable(cls: _Class) -> _Class:
    """Admit a dataclass to model files. Loading builds no other class."""
    _STORABLE[cls.__name__] = cls
    return cls


def check_writable(path: PathLike) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device; name a file")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once it is complete."""
    target = check_writable(path)
    with TemporaryDirectory(dir=target.parent, prefix=".dubio-") as folder:
        draft = Path(folder, target.name)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def write(path: PathLike, value: Any) -> None:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_encode(value, tensors), allow_nan=False)
    header = {"dubio": str(FORMAT_VERSION), "tree": tree, "sha256": _digest(tree, tensors)}
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > 0.99 * MAX_BYTES:
        raise ValueError(f"the model has {size / 1e9:,.0f} GB; a file holds {MAX_BYTES / 1e9:.0f}")
    with replacing(path) as draft:
        draft.write_bytes(to_bytes(tensors, header))


def read(path: PathLike) -> Any:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file at {path}")
    if (size := Path(path).stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{path} has {size / 1e9:,.0f} GB; a model file has at most {MAX_BYTES / 1e9:.0f}"
        )
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_version(path, header.get("dubio", ""))
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path} is not a dubio model, or is cut short ({error})") from None
    tree = header.get("tree", "")
    if header.get("sha256") != _digest(tree, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    try:
        return _decode(json.loads(tree), tensors)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(
            f"{path} is not laid out as a dubio model ({type(error).__name__})"
        ) from None


def _check_version(path: PathLike, version: str) -> None:
    if not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but not a dubio model")
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format {version} and this dubio reads up to {FORMAT_VERSION}; "
            "upgrade dubio to open it"
        )


def _digest(tree: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Every JSON object in the result has one key, which says what it holds."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": [_encode(list(pair), tensors) for pair in value.items()]}
    name = type(value).__name__
    if _STORABLE.get(name) is not type(value):
        raise TypeError(f"a model file cannot hold {value!r}, of type {name}")
    fields = {
        field.name: getattr(value, field.name) for field in dataclasses.fields(_STORABLE[name])
    }
    return {name: _encode(fields, tensors)}


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    content = _decode(content, tensors)
    if kind in _STORABLE:
        return _STORABLE[kind](**content)
    return {"float": float, "tuple": tuple, "dict": dict}[kind](content)
