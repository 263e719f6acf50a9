"""Compression into buffers that the caller owns, with no allocation or synchronisation."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from bitpress._core.errors import CorruptDataError
from bitpress._core.graphs import needs_operator, outside_graphs, refuse_capture, register
from bitpress.lossless import backends
from bitpress.lossless.buffers import check_buffer, check_holds, check_pair, check_room, read_head
from bitpress.lossless.jobs import Job, make_job, plan_for, plan_output
from bitpress.lossless.pages import Pages, Values, check_writable, mark_written, readable
from bitpress.lossless.stream import HEAD, LINE

# Servers use the same memory again and again, and checking it takes longer than a small kernel runs.
_launches: dict[object, Callable[[], None]] = {}
_REMEMBERED = 4096


def compress_bound(count: int, dtype: torch.dtype) -> int:
    """The bytes that a buffer needs for any `count` or fewer values of `dtype`.

    That is their own size, 1/128 of it, and 2,048, rounded up to a multiple of 128 so
    that buffers can be cut from one pool.
    """
    count = count if isinstance(count, int | torch.SymInt) else operator.index(count)
    if count < 0:
        raise ValueError(f"count must not be negative, got {count}")
    return (count * dtype.itemsize * 129 // 128 + 2048 + LINE - 1) // LINE * LINE


def compress_into(x: Values, buffer: torch.Tensor, level: str = "fast") -> None:
    """Compresses `x` into the start of `buffer`, on the current stream.

    `buffer` is a flat uint8 tensor on the same device, aligned to 16 bytes and sized by
    `compress_bound`. Only its first `compressed_size(buffer)` bytes need to be kept or sent.
    """
    if isinstance(x, Pages):
        _compress_pages(x, buffer, level)
    elif needs_operator():
        _compress_op(x.detach(), buffer, level)
    else:
        _compress_into(x, buffer, level)


def decompress_into(buffer: torch.Tensor, out: Values, level: str = "fast") -> None:
    """Fills `out`, which may be strided, from what `compress_into` wrote, on the current stream.

    `out` must have the dtype and number of values that were compressed. If it does not, or the
    buffer is cut short, the CPU raises `CorruptDataError`. A GPU cannot raise without waiting, so
    it sets every bit of the values that it cannot decode, which makes floats NaN.
    """
    if isinstance(out, Pages):
        _decompress_pages(buffer, out, level)
    elif needs_operator():
        _decompress_op(buffer, out, level)
    else:
        _decompress_into(buffer, out, level)


@outside_graphs
def compressed_size(buffer: torch.Tensor) -> int:
    """The bytes of `buffer` that are in use. Waits for the device.

    The number is the little-endian int64 at the buffer's start, where it can also be read without
    waiting: `buffer[:8].view(torch.int64)`.
    """
    check_buffer(buffer, "buffer")
    refuse_capture(buffer, "compressed_size()", "read buffer[:8].view(torch.int64)")
    size, _ = read_head(buffer)
    if not HEAD <= size <= buffer.numel():
        raise CorruptDataError(
            f"buffer holds no whole stream: its head claims {size} of {buffer.numel()} bytes"
        )
    return size


def _compress_into(x: Values, buffer: torch.Tensor, level: str) -> None:
    _run(_prepare_compress, x, buffer, level)


def _decompress_into(buffer: torch.Tensor, out: Values, level: str) -> None:
    _run(_prepare_decompress, out, buffer, level)
    mark_written(out)


def _prepare_compress(x: Values, buffer: torch.Tensor, level: str) -> Job:
    x = readable(x, "x")
    plan = plan_for(x, level)
    check_pair(plan, x, buffer, "buffer")
    check_room(plan, buffer, "buffer")
    return make_job(plan, x, buffer)


def _prepare_decompress(out: Values, buffer: torch.Tensor, level: str) -> Job:
    check_writable(out, "out")
    plan = plan_output(out, level, "out")
    check_pair(plan, out, buffer, "buffer")
    check_holds(plan.layout.fixed, buffer, "buffer")
    return make_job(plan, out, buffer)


def _run(prepare: Callable[..., Job], x: Any, buffer: torch.Tensor, level: str) -> None:
    try:
        key = (prepare, level, _identity(x), _identity(buffer))
    except (AttributeError, RuntimeError):  # pages, or what `prepare` will refuse
        key = None
    launch = _launches.get(key)
    if launch is None:
        job = prepare(x, buffer, level)
        launch = backends.encoder(job) if prepare is _prepare_compress else backends.decoder(job)
        if key and x.is_cuda and job.owners[0] is x and not x.requires_grad:
            if len(_launches) >= _REMEMBERED:
                _launches.clear()
            _launches[key] = launch
    launch()


def _identity(x: torch.Tensor) -> tuple[object, ...]:
    """All that the checks and a job depend on."""
    return x.data_ptr(), x.device, x.dtype, x.shape, x.stride(), x.requires_grad, x.is_neg(), x.is_conj()


_compress_pages, _decompress_pages = outside_graphs(_compress_into), outside_graphs(_decompress_into)
_compress_op = register("compress_into(Tensor x, Tensor(a!) buffer, str level) -> ()", _compress_into)
_decompress_op = register("decompress_into(Tensor buffer, Tensor(a!) out, str level) -> ()", _decompress_into)
