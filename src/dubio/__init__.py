"""Predictions that say how sure they are, and why."""

import lazy_loader

__version__ = "0.2.0"

# The public names are in __init__.pyi. They load on first use, so `dubio --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
