"""One training loop for every model."""

from dubio.training.loop import fit
from dubio.training.run import DivergenceError, History
from dubio.training.sam import SAM
from dubio.training.soap import Soap

__all__ = ["SAM", "DivergenceError", "History", "Soap", "fit"]
