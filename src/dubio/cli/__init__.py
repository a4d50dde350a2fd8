"""The command line. Commands import their work late, so that help does not wait for torch."""

from dubio.cli.app import main

__all__ = ["main"]
