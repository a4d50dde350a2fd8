"""The model file."""

from dubio.storage.file import (
    FORMAT_VERSION,
    PathLike,
    check_writable,
    read,
    replacing,
    storable,
    write,
)

__all__ = ["FORMAT_VERSION", "PathLike", "check_writable", "read", "replacing", "storable", "write"]
