"""Compressed transfers over torch.distributed. Ranks are global ones, as they are there."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from bitpress._core.checks import Device, usable_device
from bitpress._core.graphs import outside_graphs
from bitpress.transfer.lanes import Work, take_turn
from bitpress.transfer.links import MOST_TAG, Link
from bitpress.transfer.messages import Payload, Reader, Writer


def _reader(link: Link, out: Payload | None, device: Device | None) -> Reader:
    wanted = link.device if device is None else usable_device(device)
    reader = Reader(out, wanted)
    if device is not None and reader.device != wanted:
        raise ValueError(f"out is on {reader.device}, but device is {wanted}")
    return reader


def _between_two(link: Link, peer: int, tag: int, end: Writer | Reader) -> Callable[[], None]:
    sends = isinstance(end, Writer)
    link.check_rank(peer, "dst" if sends else "src")
    if not 0 <= operator.index(tag) < MOST_TAG:
        raise ValueError(f"tag must be from 0 to {MOST_TAG - 1}, got {tag}")
    ends = (end, {}) if isinstance(end, Writer) else (None, {peer: end})
    way = (
        (peer, sends, tag) if link.device.type == "cpu" else peer
    )  # NCCL has one order for a pair, and no tags
    return take_turn(link.group, way, partial(link.exchange, link.between_two(peer, tag), *ends))


@outside_graphs
def send(
    x: Payload, dst: int, group: ProcessGroup | None = None, tag: int = 0, *, level: str = "fast"
) -> None:
    """Sends a tensor, `Pages` or a list of them to `recv` or `irecv`, without loss."""
    _between_two(Link(group), dst, tag, Writer(x, level))()


@outside_graphs
def isend(
    x: Payload, dst: int, group: ProcessGroup | None = None, tag: int = 0, *, level: str = "fast"
) -> Work:
    """Starts a `send`. `x` must not change until the work has been waited for."""
    link, writer = Link(group), Writer(x, level)
    return Work(_between_two(link, dst, tag, writer), lambda: None, {link.device, writer.device})


@outside_graphs
def recv(
    src: int,
    device: Device | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    out: Payload | None = None,
) -> Any:
    """The tensor or the list that `src` sent, on `device`: by default the CPU, or for NCCL the GPU.

    With `out`, fills and returns that. Raises `CorruptDataError` for damaged data, and a `RuntimeError` if
    the peer is gone or silent for the group's timeout.
    """
    link = Link(group)
    reader = _reader(link, out, device)
    _between_two(link, src, tag, reader)()
    return reader.result()


@outside_graphs
def irecv(
    src: int,
    device: Device | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    *,
    out: Payload | None = None,
) -> Work:
    """Starts a `recv`, whose result the work's `wait` returns."""
    link = Link(group)
    reader = _reader(link, out, device)

    def finish() -> Any:
        for x in reader.tensors if reader.device.type == "cuda" else ():
            x.record_stream(torch.cuda.current_stream(x.device))
        return reader.result()

    return Work(_between_two(link, src, tag, reader), finish, {link.device, reader.device})


@outside_graphs
def broadcast(
    x: Payload | None,
    src: int,
    group: ProcessGroup | None = None,
    *,
    device: Device | None = None,
    level: str = "fast",
) -> Any:
    """Returns the `x` of rank `src` on every rank. The others pass None, or what is to be filled."""
    link = Link(group)
    link.check_rank(src, "src", may_be_own=True)
    if link.rank == src:
        writer = Writer(x, level)  # type: ignore[arg-type]
        take_turn(link.group, None, partial(link.exchange, link.from_one(src), writer, {}))()
        return x
    reader = _reader(link, x, device)
    take_turn(link.group, None, partial(link.exchange, link.from_one(src), None, {src: reader}))()
    return reader.result()


@outside_graphs
def all_gather(
    x: Payload, group: ProcessGroup | None = None, *, device: Device | None = None, level: str = "fast"
) -> list[Any]:
    """Each rank's `x` in the group's order, on `device` or that of `x`. Shapes and dtypes may differ."""
    link, writer = Link(group), Writer(x, level)
    readers = {rank: _reader(link, None, writer.device if device is None else device) for rank in link.ranks}
    take_turn(link.group, None, partial(link.exchange, link.among_all, writer, readers))()
    return [reader.result() for reader in readers.values()]
