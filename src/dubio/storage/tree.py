"""What a file holds: a tree of JSON values, tensors, `@storable` classes and their instances.

A file names a class by its tag, so the class can move or be renamed. The tags, and the fields of
each dataclass, are the format: changing one takes a new version and a migration.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

_Class = TypeVar("_Class", bound=type)
CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}
_BUILT_IN: dict[str, type] = {"float": float, "tuple": tuple, "dict": dict}


@dataclasses.dataclass
class Record:
    """A stored dataclass before it is built. With no `fields`, it stands for the class itself."""

    tag: str
    fields: dict[str, Any] | None = None


def storable(tag: str) -> Callable[[_Class], _Class]:
    """Admit a class to model files, under a tag of its own. Loading builds no other class."""
    if not isinstance(tag, str):
        raise TypeError("storable needs a tag for the file, as in @storable('my_package.Shares')")

    def register(cls: _Class) -> _Class:
        owner = CLASSES.get(tag, cls)
        # A notebook cell that runs again defines the same class anew.
        if _full_name(owner) != _full_name(cls) or tag in (*_BUILT_IN, "tensor"):
            raise ValueError(f"the tag {tag!r} is taken; give {cls.__name__} another")
        CLASSES[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def is_storable(cls: type) -> bool:
    return cls in _TAGS


def nearest_storable(cls: _Class) -> _Class:
    """A user's subclass is saved as the dubio class that it extends."""
    bases = (base for base in cls.__mro__ if is_storable(base))
    return cast(_Class, next(bases, cls))


def encode(value: object, tensors: dict[str, Tensor]) -> object:
    """As JSON, in which every object has one key that says what it holds. Fills `tensors`."""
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
        return [encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": [encode(list(pair), tensors) for pair in value.items()]}
    if isinstance(value, type) and is_storable(value):
        return {_TAGS[value]: None}
    if is_storable(type(value)) and dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {_TAGS[type(value)]: encode(fields, tensors)}
    raise TypeError(f"a model file cannot hold {value!r}, of type {type(value).__name__}")


def decode(node: object, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `encode`, but with a `Record` in the place of each storable."""
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "tensor":
        return tensors[content]
    content = decode(content, tensors)
    return _BUILT_IN[tag](content) if tag in _BUILT_IN else Record(tag, content)


def map_records(tree: object, change: Callable[[Record], object]) -> Any:
    """The tree with `change` applied to every record, innermost first."""
    if isinstance(tree, list | tuple):
        return type(tree)(map_records(item, change) for item in tree)
    if isinstance(tree, dict):
        return {key: map_records(item, change) for key, item in tree.items()}
    if isinstance(tree, Record):
        return change(Record(tree.tag, map_records(tree.fields, change)))
    return tree


def build(record: Record) -> object:
    if record.tag not in CLASSES:
        raise ValueError(f"no class has the tag {record.tag!r}; import the module that defines it")
    cls = CLASSES[record.tag]
    if record.fields is None:
        return cls
    # A field left to its default would follow the code, and not the file.
    if record.fields.keys() != {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"its {record.tag} has the wrong fields")
    return cls(**record.fields)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
