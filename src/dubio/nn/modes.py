"""Changes to a network's layers that last for one block: modes and hooks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Set the mode inside the block, then give every layer back the mode it had."""
    modes = {layer: layer.training for layer in module.modules()}
    module.train(training)
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def hooked(
    layers: Iterable[nn.Module], hook: Callable[..., Tensor | None], *, before: bool = False
) -> Iterator[None]:
    """Call `hook` after each of these layers runs, or `before`."""
    with ExitStack() as stack:
        for layer in layers:
            register = layer.register_forward_pre_hook if before else layer.register_forward_hook
            stack.enter_context(register(hook))
        yield
