"""Randomness that leaves the global generators as it found them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_GLOBAL_GENERATORS = threading.RLock()
_HAS_TURN = ContextVar("dubio_has_turn", default=False)


@contextmanager
def private_randomness(seed: int | None, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch inside the block and restore its state afterwards.

    Users' layers and loaders draw from the global generator, so a private one would not reach
    them. Without a seed, draws follow on from the global state, so `torch.manual_seed` holds.
    Threads share that generator, so they take turns at these blocks.
    """
    accelerators = [] if device is None or device.type == "cpu" else [device]
    kind = accelerators[0].type if accelerators else "cuda"
    with _GLOBAL_GENERATORS, torch.random.fork_rng(accelerators, device_type=kind):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for accelerator in accelerators:
                state = new_generator(seed, accelerator).get_state()
                torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        token = _HAS_TURN.set(True)
        try:
            yield
        finally:
            _HAS_TURN.reset(token)


def has_turn() -> bool:
    """Whether this thread is inside such a block. It must then not wait for another thread."""
    return _HAS_TURN.get()


def new_generator(seed: int | None, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator of its own, seeded from the operating system if `seed` is None."""
    generator = torch.Generator(device)
    return generator.manual_seed(generator.seed() if seed is None else seed)
