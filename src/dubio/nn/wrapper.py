"""Networks that dubio builds around a user's own, and how a file gets them back."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn


class Wrapper(nn.Module, ABC):
    """A file records the class's tag and `options`."""

    needs_network = True

    @property
    def options(self) -> dict[str, Any]:
        return {}

    @classmethod
    @abstractmethod
    def around(cls, network: Any) -> nn.Module:
        """An empty one of these, around the user's architecture. It also takes the `options`."""
