"""Allocation and copies.

Nothing here runs one of torch's parallel CPU operators: they hang in a process forked from one
that has used them.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
CPU = torch.device("cpu")

_quick: Any = torch._C._dynamo.guards  # what the code that `torch.compile` writes allocates with
_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20
_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = ctypes.CDLL(None) if _MADV_HUGEPAGE else None
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def _ask_for_huge_pages(address: int, size: int) -> None:
    # Faulting fresh memory in 4 KiB at a time takes longer than decoding into it.
    if _libc is not None and size >= 2 * _HUGE_PAGE:
        skip = -address % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), _MADV_HUGEPAGE)


def empty(shape: int | Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, in huge pages where the system grants them."""
    out = torch.empty(shape, dtype=dtype, device=device)
    if out.is_cpu:
        _ask_for_huge_pages(out.data_ptr(), out.nbytes)
    return out


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """`torch.empty` for eager calls that repeat a shape. On a GPU it skips torch's dispatcher."""
    plain = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return plain
    strides, index = torch.empty(shape, device="meta").stride(), device.index
    quick, current = _quick._empty_strided_cuda, torch._C._cuda_getDevice
    return lambda: quick(shape, strides, dtype) if index == current() else plain()


def splitter(shape: tuple[int, ...], parts: int) -> Callable[[torch.Tensor], tuple[torch.Tensor, ...]]:
    """`x.unsafe_chunk(parts)` of a contiguous `x` in one or two parts, without torch's dispatcher."""
    one, view = torch.empty((shape[0] // parts, *shape[1:]), device="meta"), _quick._reinterpret_tensor
    size, strides, count = tuple(one.shape), one.stride(), one.numel()
    return lambda x: (x,) if parts == 1 else (view(x, size, strides, 0), view(x, size, strides, count))


def blank_bytes(size: int) -> tuple[bytes, Bytes]:
    """An unfilled `bytes` and a writable view of it, which spares a result its last copy."""
    blob: bytes = _new_bytes(None, size)
    address = np.frombuffer(blob, np.uint8).ctypes.data
    _ask_for_huge_pages(address, size)
    return blob, np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


def borrow(data: Bytes) -> torch.Tensor:
    """A tensor on the memory of `data`, which may be read-only."""
    if not data.size:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    view = (ctypes.c_uint8 * data.size).from_address(data.ctypes.data)
    view.owner = data  # type: ignore[attr-defined]
    return torch.frombuffer(view, dtype=torch.uint8)


def empty_bytes(sizes: Sequence[int], device: torch.device) -> Iterator[torch.Tensor]:
    """Flat tensors. On the CPU small ones share huge pages, which are freed with the last of them."""
    slab, used, left = np.empty(0, np.uint8), 0, sum(size + 64 for size in sizes if size < 2 * _HUGE_PAGE)
    for size in sizes:
        if device.type != "cpu" or not 0 < size < 2 * _HUGE_PAGE:
            yield empty(size, torch.uint8, device)
            continue
        if used + size > slab.size:
            slab, used = empty(min(left, _SLAB), torch.uint8, CPU).numpy(), 0
        yield torch.from_numpy(slab[used : used + size])
        used, left = used + size + -size % 64, left - size - 64


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies between flat uint8 tensors of one length, and returns `target`."""
    if target.is_cpu and source.is_cpu:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.numel())
        return target
    return target.copy_(source)


def clone_bytes(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a flat uint8 tensor in memory of its own."""
    return copy_bytes(empty(source.numel(), torch.uint8, device), source)
