"""A network read through a likelihood."""

from dubio.model.model import Model

__all__ = ["Model"]
