"""The serialised form of a compressed tensor, which docs/format.md specifies.

header | shape | stream, its runs in block order | checksum
"""

import struct
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from bitpress._core.errors import CorruptDataError
from bitpress._core.memory import Bytes, blank_bytes, borrow, copy_bytes
from bitpress.lossless.jobs import dtype_name, plan_layout
from bitpress.lossless.levels import LEVELS, Level
from bitpress.lossless.stream import HEAD_FIELDS, VERSION, Layout

MAGIC = b"\x89BPT"
_HEADER = struct.Struct("<4sBBH24sQ")  # magic, version, level, dimensions, dtype, stream's bytes
_CHECKSUM = struct.Struct("<Q")

_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPES = {
    dtype_name(d).encode(): d
    for d in vars(torch).values()
    if isinstance(d, torch.dtype) and d not in _QUANTIZED
}


class Parts(NamedTuple):
    """A compressed tensor. The stream is in two flat uint8 tensors, so the runs can be trimmed alone."""

    level: str
    dtype: torch.dtype
    shape: torch.Size
    fixed: torch.Tensor
    runs: torch.Tensor


def _bare_job(layout: Layout, stream: int, runs: int, room: int) -> NDArray[np.int64]:
    """A job with no tensor, for kernels that look at the stream alone."""
    return np.array((0, stream, runs, room, 0, *layout.fields), np.int64)


def _is_sound(level: Level, layout: Layout, stream: int, size: int) -> bool:
    job = _bare_job(layout, stream, stream + layout.fixed, size - layout.fixed)
    return bool(level.cpu.is_sound(job, *layout.constants))


def write_stream(parts: Parts, target: Bytes) -> None:
    """Writes the whole stream with its runs in block order."""
    level, runs = LEVELS[parts.level], parts.runs.cpu()
    layout = plan_layout(level, parts.dtype, parts.shape)
    fixed = copy_bytes(borrow(target[: layout.fixed]), parts.fixed).data_ptr()
    job = _bare_job(layout, fixed, runs.data_ptr(), runs.numel())
    ordered = level.cpu.order_runs(job, fixed + layout.fixed, *layout.constants)
    if not (ordered and _is_sound(level, layout, fixed, target.size)):
        raise CorruptDataError("the stream's index does not match its blocks")


def serialise(parts: Parts) -> bytes:
    level, size = LEVELS[parts.level], parts.fixed.numel() + parts.runs.numel()
    header = _HEADER.pack(
        MAGIC, VERSION, level.number, len(parts.shape), dtype_name(parts.dtype).encode(), size
    )
    header += np.array(parts.shape, "<u8").tobytes()

    blob, data = blank_bytes(len(header) + size + _CHECKSUM.size)
    data[: len(header)] = np.frombuffer(header, np.uint8)
    write_stream(parts, data[len(header) :][:size])
    _CHECKSUM.pack_into(data.data, len(header) + size, xxhash.xxh3_64_intdigest(data[: -_CHECKSUM.size].data))
    return blob


def parse(data: Bytes) -> Parts:
    """Checks serialised bytes in full. The tensors of the result borrow the memory of `data`."""
    start = data[: len(MAGIC) + 1].tobytes()
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise CorruptDataError(
            f"not a bitpress tensor: it starts with {start[: len(MAGIC)]!r}, not the magic {MAGIC!r}"
        )
    if len(start) > len(MAGIC) and start[-1] != VERSION:
        raise CorruptDataError(
            f"format version {start[-1]} is not the version {VERSION} that this release reads: "
            "the data is from a newer bitpress, or damaged"
        )
    if data.size < _HEADER.size:
        raise CorruptDataError(f"the data is cut short: {data.size} bytes cannot hold a header")
    _, _, number, dimensions, name, size = _HEADER.unpack_from(data.data)
    stream_at = _HEADER.size + 8 * dimensions
    expected = stream_at + size + _CHECKSUM.size
    if data.size != expected:
        cause = "is cut short" if data.size < expected else "has trailing bytes"
        raise CorruptDataError(
            f"the data {cause}, or its header is damaged: it has {data.size} bytes, not {expected}"
        )
    (checksum,) = _CHECKSUM.unpack(data[-_CHECKSUM.size :].data)
    if xxhash.xxh3_64_intdigest(data[: -_CHECKSUM.size].data) != checksum:
        raise CorruptDataError("the checksum does not match: the data is damaged")

    level, dtype = _find_level(number), DTYPES.get(name.rstrip(b"\0"))
    if dtype is None:
        raise CorruptDataError(f"torch {torch.__version__} has no dtype {name.rstrip(bytes(1))!r}")
    shape = _read_shape(data[_HEADER.size : stream_at], dtype)
    layout, stream = plan_layout(level, dtype, shape), data[stream_at : stream_at + size]
    if not layout.fixed <= size <= layout.fixed + layout.spare:
        raise CorruptDataError(
            f"a stream of {size} bytes cannot hold a {dtype} tensor of shape {tuple(shape)}"
        )
    if HEAD_FIELDS.unpack_from(stream.data) != (size, layout.tag):
        raise CorruptDataError("the stream's head contradicts the header")
    if not _is_sound(level, layout, stream.ctypes.data, size):
        raise CorruptDataError("the stream's index does not match its blocks")
    return Parts(level.name, dtype, shape, borrow(stream[: layout.fixed]), borrow(stream[layout.fixed :]))


def _find_level(number: int) -> Level:
    for level in LEVELS.values():
        if level.number == number:
            return level
    raise CorruptDataError(f"level number {number} is unknown: the data is from a newer bitpress, or damaged")


def _read_shape(data: Bytes, dtype: torch.dtype) -> torch.Size:
    shape, span = np.frombuffer(data.tobytes(), "<u8").tolist(), dtype.itemsize
    for size in shape:
        span *= max(size, 1)  # the strides of an empty tensor must fit too
        if span >= 1 << 63:
            raise CorruptDataError("the shape is too large for any tensor")
    return torch.Size(shape)
