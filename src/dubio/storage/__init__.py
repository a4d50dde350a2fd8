"""The model file, the classes that it may hold, and the migrations from older formats."""

from dubio.storage.file import FORMAT_VERSION, Stored, read, write
from dubio.storage.modules import ModuleState
from dubio.storage.tree import is_storable, nearest_storable, storable

__all__ = [
    "FORMAT_VERSION",
    "ModuleState",
    "Stored",
    "is_storable",
    "nearest_storable",
    "read",
    "storable",
    "write",
]
