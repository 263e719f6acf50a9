"""Compressed transfers over torch.distributed. Ranks are global ones, as they are there."""

import operator
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup, get_rank, is_initialized

from bitpress._core.checks import Device, usable_device
from bitpress._core.graphs import outside_graphs
from bitpress._core.memory import CPU
from bitpress.transfer.lanes import Lane, Run, Work, find_lane
from bitpress.transfer.links import MOST_TAG, Link, Start
from bitpress.transfer.messages import Payload, Reader, Writer

Group = ProcessGroup | None


def _sender(group: Group, x: Any, level: str) -> tuple[Link, Writer]:
    writer = Writer(x, level)
    return Link(group, writer.device), writer


def _receiver(group: Group, out: Payload | None, device: Device | None) -> tuple[Link, Reader]:
    wanted = None if device is None else usable_device(device)
    reader = Reader(out, wanted or CPU)
    if wanted and reader.device != wanted:
        raise ValueError(f"out is on {reader.device}, but device is {wanted}")
    link = Link(group, reader.device)
    if not (wanted or reader.tensors):
        reader.device = link.device
    return link, reader


def _between_two(
    link: Link, end: Writer | Reader, peer: int, tag: int
) -> tuple[Lane, Run, set[torch.device]]:
    sends = isinstance(end, Writer)
    link.check_rank(peer, "dst" if sends else "src")
    if not 0 <= operator.index(tag) < MOST_TAG:
        raise ValueError(f"tag must be from 0 to {MOST_TAG - 1}, got {tag}")
    ends = (end, {}) if isinstance(end, Writer) else (None, {peer: end})
    # NCCL has one order for a pair, and no tags.
    lane = find_lane(link.group, (peer, sends, tag) if link.device.type == "cpu" else peer)
    return lane, partial(link.exchange, link.between_two(peer, tag), *ends), {link.device, end.device}


def _run_collective(link: Link, start: Start, writer: Writer | None, readers: dict[int, Reader]) -> None:
    devices = {end.device for end in (link, writer, *readers.values()) if end is not None}
    find_lane(link.group, None).run(partial(link.exchange, start, writer, readers), devices)


def _result(reader: Reader) -> Any:
    """A lane's stream may have made the tensors."""
    for x in reader.tensors if reader.device.type == "cuda" and reader.out is None else ():
        x.record_stream(torch.cuda.current_stream(x.device))
    return reader.result()


@outside_graphs
def send(x: Payload, dst: int, group: Group = None, tag: int = 0, *, level: str = "fast") -> None:
    """Sends a tensor, `Pages` or a list of them to `recv` or `irecv`, without loss."""
    Lane.run(*_between_two(*_sender(group, x, level), dst, tag))


@outside_graphs
def isend(x: Payload, dst: int, group: Group = None, tag: int = 0, *, level: str = "fast") -> Work:
    """Starts a `send`. `x` must not change until the work has been waited for."""
    return Work(Lane.start(*_between_two(*_sender(group, x, level), dst, tag)), lambda: None)


@outside_graphs
def recv(
    src: int, device: Device | None = None, group: Group = None, tag: int = 0, *, out: Payload | None = None
) -> Any:
    """The tensor or the list that `src` sent, on `device`: by default the CPU, or for NCCL the GPU.

    With `out`, fills and returns that. Raises `CorruptDataError` for damaged data, and a `RuntimeError` if
    the peer is gone or silent for the group's timeout.
    """
    link, reader = _receiver(group, out, device)
    Lane.run(*_between_two(link, reader, src, tag))
    return _result(reader)


@outside_graphs
def irecv(
    src: int, device: Device | None = None, group: Group = None, tag: int = 0, *, out: Payload | None = None
) -> Work:
    """Starts a `recv`, whose result the work's `wait` returns."""
    link, reader = _receiver(group, out, device)
    return Work(Lane.start(*_between_two(link, reader, src, tag)), partial(_result, reader))


@outside_graphs
def broadcast(
    x: Payload | None, src: int, group: Group = None, *, device: Device | None = None, level: str = "fast"
) -> Any:
    """Returns the `x` of rank `src` on every rank. The others pass None, or what is to be filled."""
    if is_initialized() and get_rank() == src:
        link, writer = _sender(group, x, level)
        _run_collective(link, link.from_one(src), writer, {})
        return x
    link, reader = _receiver(group, x, device)
    _run_collective(link, link.from_one(src), None, {src: reader})
    return _result(reader)


@outside_graphs
def all_gather(
    x: Payload, group: Group = None, *, device: Device | None = None, level: str = "fast"
) -> list[Any]:
    """Each rank's `x` in the group's order, on `device` or that of `x`. Shapes and dtypes may differ."""
    link, writer = _sender(group, x, level)
    target = writer.device if device is None else usable_device(device)
    readers = {rank: Reader(None, target) for rank in link.ranks}
    _run_collective(link, link.among_all, writer, readers)
    return [_result(reader) for reader in readers.values()]
