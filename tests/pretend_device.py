"""A second device, without a GPU. Its tensors claim to be on "meta", and hold real values.

As on CUDA, an operation fails if it mixes them with CPU tensors other than scalars and indices.
With `mps`, it also has no float64.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    is_mps = False

    def __new__(cls, real):
        if cls.is_mps and real.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, real.shape, dtype=real.dtype, device=DEVICE, **layout
        )
        tensor.held = real
        return tensor

    def __repr__(self):
        return f"Elsewhere({self.held})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_weight = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_weight else twin

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    away = any(isinstance(t, Elsewhere) for t in tensors)
    if func.overloadpacket in INDEXING and isinstance(args[0], Elsewhere):
        tensors = [args[0], *args[2:3]]
    at_home = any(not isinstance(t, Elsewhere) and t.ndim for t in tensors)
    if away and at_home and func is not aten.copy_.default:
        raise AssertionError(f"{func} mixes tensors on two devices")
    if kwargs.get("device") is not None:
        away = kwargs["device"] == DEVICE
        kwargs = kwargs | {"device": torch.device("cpu")}
    real_args, real_kwargs = tree_map_only(Elsewhere, lambda t: t.held, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if args and result is real_args[0] and func._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, Elsewhere, result) if away else result


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Literals(TorchFunctionMode):
    """Tensors made from Python's numbers reach their device before any operation sees them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            return func(*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        return func(*args, **kwargs)


@contextmanager
def second_device(mps=False):
    generator, fork_rng = torch.Generator, torch.random.fork_rng
    with (
        mock.patch("torch.Generator", side_effect=lambda device="cpu": generator()),
        # For "meta" torch forks nothing, where a real device would fork the CPU's generator too.
        mock.patch("torch.random.fork_rng", side_effect=lambda *_, **__: fork_rng([])),
        mock.patch("torch.get_device_module"),
        mock.patch.object(Elsewhere, "is_mps", mps),
        Literals(),
        Operations(),
    ):
        yield DEVICE
