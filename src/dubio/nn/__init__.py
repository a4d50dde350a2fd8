"""Layers that give several opinions at once, along a leading axis."""

from dubio.nn.stacked import Members, Stacked, StackedLinear, stack

__all__ = ["Members", "Stacked", "StackedLinear", "stack"]
