"""Sums and averages across the processes of `torchrun`. With one process they do nothing."""

import atexit
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from dubio._base.randomness import private_randomness

Item = TypeVar("Item")

_ALONE = ContextVar("dubio_single_process", default=False)
_COMPARED = 256  # Values of each weight. Networks that trained apart differ in nearly all of them.


@contextmanager
def single_process() -> Iterator[None]:
    """Inside this block, a process that `torchrun` launched shares no work with the others."""
    _use_own_gpu()
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def _use_own_gpu() -> None:
    """Make "cuda" mean this process's GPU, unless the user has chosen one."""
    if _launched() and torch.cuda.is_available() and torch.cuda.current_device() == 0:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def own_device(device: torch.device) -> torch.device:
    """`network.cuda()` before the processes join puts every one of them on the first GPU."""
    if world_size() > 1 and device == torch.device("cuda", 0):
        return torch.device("cuda", torch.cuda.current_device())
    return device


def join() -> None:
    """Start the process group if `torchrun` launched this process and nothing else has."""
    if _launched() and not _ALONE.get() and not distributed.is_initialized():
        _use_own_gpu()
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend)
        atexit.register(_leave)


def _leave() -> None:
    # gloo's threads need the GIL to free the last message, and abort if Python has begun to exit.
    # A barrier would also give them time, but could hang after an error in one process.
    time.sleep(0.2)
    if _joined():
        distributed.destroy_process_group()


def _joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if _joined() and not _ALONE.get() else 1


def rank() -> int:
    return distributed.get_rank() if world_size() > 1 else 0


def summed(values: Tensor) -> Tensor:
    join()
    if world_size() == 1:
        return values
    total = values.to(_carrier(values), copy=True).contiguous()
    distributed.all_reduce(total)
    return total.to(values.device)


def averaged(values: Tensor) -> Tensor:
    return summed(values) / world_size()


def average_in_place(tensors: Sequence[Tensor], weight: float) -> None:
    """A weighted mean over the processes, in one message."""
    total = summed(torch.cat([*(t.flatten() for t in tensors), tensors[-1].new_ones(1)]) * weight)
    parts = (total[:-1] / total[-1]).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))


def check_same_model(network: nn.Module, *, weights: bool) -> None:
    """Refuse to share work among networks of different shapes or, if asked, different weights."""
    join()
    if world_size() == 1:
        return
    built = [p.detach() for p in network.parameters() if not nn.parameter.is_lazy(p)]
    sizes = torch.tensor([size for parameter in built for size in parameter.shape])
    samples = [parameter.flatten()[:_COMPARED] for parameter in built] if weights else []
    if not same_everywhere(sizes, *samples):
        raise ValueError(
            "the processes hold different networks, so they cannot share this work; give each the "
            "same one, or make the call inside `with dubio.single_process():`"
        )


def same_everywhere(*values: Tensor) -> bool:
    if world_size() == 1:
        return True
    checksum = 0
    for part in values:
        raw = part.detach().cpu().flatten().contiguous().view(torch.uint8)
        checksum = zlib.crc32(raw.numpy().data, checksum)
    own = torch.tensor([checksum])
    first = own.clone()
    copy_from_first([first])
    return not summed((own != first).long()).item()


def gathered(own: Item) -> list[Item]:
    """Every process's value. Keep its tensors on the CPU."""
    found = [own] * world_size()
    if world_size() > 1:
        distributed.all_gather_object(found, own)
    return found


def shared_seed(seed: int | None) -> int:
    """The first process's seed. Without one it draws its own, leaving the global state alone."""
    with private_randomness(None):
        chosen = torch.randint(2**31, [1]) if seed is None else torch.tensor([seed])
    copy_from_first([chosen])
    return int(chosen)


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    join()
    for tensor in tensors if world_size() > 1 else []:
        carried = tensor.detach().to(_carrier(tensor), copy=True).contiguous()
        distributed.broadcast(carried, 0)
        tensor.detach().copy_(carried)


def _carrier(values: Tensor) -> torch.device:
    """NCCL alone cannot carry a tensor that is on the CPU."""
    stranded = distributed.get_backend() == "nccl" and not values.is_cuda
    if stranded:
        return torch.device("cuda", torch.cuda.current_device())
    return own_device(values.device)
