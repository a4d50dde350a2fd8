"""Working on several chunks of rows at once.

torch divides each operation among its threads, which gains little on operations as small as a
table's. Giving each thread whole chunks gains far more.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from threading import Barrier
from typing import TypeVar

import torch

from dubio._base.randomness import has_turn

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_WORKERS = 8  # More would mostly wait for Python's lock, and each holds a chunk's tensors.
_MIN_ITEMS = 3


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, in order, with few items in hand at a time."""
    items, n_threads = iter(items), torch.get_num_threads()
    first = list(islice(items, _MIN_ITEMS))
    if len(first) < _MIN_ITEMS or n_threads == 1 or has_turn():
        yield from map(work, chain(first, items))
        return
    n_workers = min(n_threads, _MAX_WORKERS)
    with ThreadPoolExecutor(n_workers) as pool:
        _share_threads(pool, n_workers, n_threads)
        running: deque[Future[_Result]] = deque()
        for item in chain(first, items):
            running.append(pool.submit(work, item))
            if len(running) > 2 * n_workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _share_threads(pool: ThreadPoolExecutor, n_workers: int, n_threads: int) -> None:
    """torch's count is each thread's own, but the last one set is also the default for new ones."""
    all_started = Barrier(n_workers)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # A thread's first use of torch would reset its count.
        torch.set_num_threads(n_threads // n_workers)
        all_started.wait()

    try:
        list(pool.map(take_share, range(n_workers)))
    finally:
        all_started.abort()
        torch.set_num_threads(n_threads)
