"""Checks on the buffers that callers own."""

import ctypes
from collections.abc import Sequence

import torch

from bitpress._core.checks import check_tensor
from bitpress._core.errors import CorruptDataError
from bitpress.lossless.jobs import Plan
from bitpress.lossless.pages import Pages, Values
from bitpress.lossless.stream import HEAD

ALIGNMENT = 16


def check_buffer(buffer: torch.Tensor, name: str) -> None:
    check_tensor(buffer, name)
    if buffer.dtype is not torch.uint8:
        raise TypeError(f"{name} must have dtype torch.uint8, got {buffer.dtype}")
    if buffer.stride() != (1,) and buffer.shape != (0,):
        shape = tuple(buffer.shape)
        raise ValueError(
            f"{name} must be 1-D and contiguous, got shape {shape} and strides {buffer.stride()}"
        )
    if buffer.data_ptr() % ALIGNMENT:
        raise ValueError(f"{name} must start at a multiple of {ALIGNMENT} bytes")


def check_pair(plan: Plan, x: Values, buffer: torch.Tensor, name: str) -> None:
    """Requires a buffer on the device of `x` and apart from it."""
    check_buffer(buffer, name)
    if buffer.device != x.device:
        raise ValueError(f"{name} is on {buffer.device} but its tensor is on {x.device}")
    if isinstance(x, Pages):
        ahead = buffer.data_ptr() - x._addresses
        if ((-buffer.numel() < ahead) & (ahead < plan.extent)).any():
            raise ValueError(f"{name} overlaps one of the pages")
    elif -buffer.numel() < buffer.data_ptr() - x.data_ptr() < plan.extent and plan.extent:
        raise ValueError(f"{name} overlaps its tensor")


def check_room(plan: Plan, buffer: torch.Tensor, name: str) -> None:
    """Requires room for any values."""
    needed = plan.layout.bound
    if buffer.numel() < needed:
        raise ValueError(
            f"{name} has {buffer.numel()} bytes but needs {needed}; size it with compress_bound()"
        )


def check_holds(least: int, buffer: torch.Tensor, name: str) -> None:
    if buffer.numel() < least:
        raise CorruptDataError(f"{name} is cut short: it has {buffer.numel()} bytes of at least {least}")


def read_head(stream: torch.Tensor) -> tuple[int, int]:
    """A stream's size and tag. Waits for the device."""
    check_holds(HEAD, stream, "buffer")
    size, tag = stream[:HEAD].view(torch.int64).tolist()
    return size, tag


def read_size(stream: torch.Tensor) -> int:
    """The size of a stream that is known to have a head, in the fewest steps. Waits for the device."""
    if stream.is_cpu:
        return ctypes.c_int64.from_address(stream.data_ptr()).value
    return int(stream[:8].view(torch.int64).item())


def read_sizes(streams: Sequence[torch.Tensor]) -> list[int]:
    """`read_size` for streams on one device, with one wait."""
    if streams[0].is_cpu or len(streams) == 1:
        return list(map(read_size, streams))
    return torch.cat([stream[:8] for stream in streams]).view(torch.int64).tolist()
