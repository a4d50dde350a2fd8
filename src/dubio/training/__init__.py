"""One training loop for every model."""

from dubio.training.loop import DivergenceError, History, fit
from dubio.training.soap import Soap

__all__ = ["DivergenceError", "History", "Soap", "fit"]
