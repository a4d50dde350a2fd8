"""The file: safetensors, whose header holds a format version, the tree and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes
from torch import Tensor

from dubio._base.output import PathLike, replacing
from dubio.storage import tree
from dubio.storage.migrations import MIGRATIONS

FORMAT_VERSION = len(MIGRATIONS) + 1
MAX_BYTES = 16 * 10**9
MAX_HEADER_BYTES = 10**8  # safetensors opens no file with more


def write(path: PathLike, value: object) -> None:
    """A value that could not be read back is refused, and `path` is then left as it was."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(tree.encode(value, tensors), allow_nan=False)
    # Beside the tree, the header has a line of under 200 bytes about each tensor.
    header_bytes = len(json.dumps(text)) + 200 * (len(tensors) + 1)
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(
            f"the model's names, categories and labels take {header_bytes / 1e6:,.0f} MB, and a "
            f"file holds {MAX_HEADER_BYTES / 1e6:.0f}; leave out columns of many long values"
        )
    _check_size("the model", header_bytes + sum(tensor.nbytes for tensor in tensors.values()))
    header = {"dubio": str(FORMAT_VERSION), "tree": text, "sha256": _digest(text, tensors)}
    with replacing(path) as draft:
        draft.write_bytes(to_bytes(tensors, header))


def read(path: PathLike) -> object:
    """What was written."""
    return Stored.at(path).built()


@dataclass(frozen=True)
class Stored:
    """A file's `content` in today's format, before any object is built. It had this `version`."""

    path: PathLike
    version: int
    content: object

    @classmethod
    def at(cls, path: PathLike) -> Self:
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no model file at {path}")
        _check_size(str(path), Path(path).stat().st_size)
        try:
            with safe_open(path, framework="pt") as file:
                header = file.metadata() or {}
                version = _checked_version(path, header.get("dubio", ""))
                names = file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
        except (SafetensorError, RuntimeError):
            raise ValueError(f"{path} is not a dubio model, or is cut short") from None
        text = header.get("tree", "")
        if header.get("sha256") != _digest(text, tensors):
            raise ValueError(f"{path} is damaged: its contents do not match their checksum")
        with _laid_out(path):
            content = tree.decode(json.loads(text), tensors)
            for migration in MIGRATIONS[version - 1 :]:
                content = tree.map_records(content, migration)
        return cls(path, version, content)

    def tag_of(self, field: str) -> str | None:
        """Of the class, or the record, in one of the content's fields."""
        return getattr(self._fields.get(field), "tag", None)

    def built(self, field: str | None = None) -> object:
        """The whole content, or one of its fields."""
        with _laid_out(self.path):
            return tree.map_records(self._fields[field] if field else self.content, tree.build)

    @property
    def _fields(self) -> dict[str, object]:
        fields = getattr(self.content, "fields", None)
        return fields if isinstance(fields, dict) else {}


@contextmanager
def _laid_out(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is not laid out as a dubio model: {error!s:.200}") from None


def _check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} has {size / 1e9:,.1f} GB; the limit is {MAX_BYTES / 1e9:.0f}")


def _checked_version(path: PathLike, version: str) -> int:
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{path} is a safetensors file, but not a dubio model")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version} and this dubio reads up to {FORMAT_VERSION}; "
            "upgrade dubio to open it"
        )
    return int(version)


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
