"""Sums and averages across the processes of `torchrun`. With one process they do nothing."""

import atexit
import os
import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed

from dubio._base.randomness import private_randomness


def join() -> None:
    """Start the process group if `torchrun` launched this process and nothing else has."""
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    if launched and not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend)
        atexit.register(lambda: _joined() and distributed.destroy_process_group())


def _joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if _joined() else 1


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


def same_everywhere(values: Tensor) -> bool:
    if world_size() == 1:
        return True
    own = torch.tensor([zlib.crc32(values.cpu().double().contiguous().numpy().data)])
    first = own.clone()
    copy_from_first([first])
    return not summed((own != first).long()).item()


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
    return torch.device("cuda", torch.cuda.current_device()) if stranded else values.device
