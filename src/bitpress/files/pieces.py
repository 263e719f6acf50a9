"""Cuts data into pieces, and codes one piece."""

import os
from collections.abc import Iterator
from math import prod
from typing import BinaryIO

import numpy as np
import torch

from bitpress._core.errors import CorruptDataError
from bitpress._core.memory import Bytes, copy_bytes, empty
from bitpress.files import safetensors_header as st
from bitpress.files.index import ALIGNMENT, PIECE_BYTES, Piece, checksum
from bitpress.lossless import backends
from bitpress.lossless.buffers import read_size
from bitpress.lossless.container import Parts, write_stream
from bitpress.lossless.dense.layout import BAND, FLOAT_BANDS, choose_fold
from bitpress.lossless.jobs import make_job, plan_for
from bitpress.lossless.levels import LEVELS
from bitpress.lossless.stream import HEAD_FIELDS


def read_exactly(file: BinaryIO, offset: int, target: Bytes) -> bool:
    """Fills `target`, or returns False at the file's end. Several threads may read one file."""
    while target.size and (count := os.preadv(file.fileno(), [target.data], offset)):
        offset, target = offset + count, target[count:]
    return not target.size


def cut(tensor: st.Tensor | None, size: int) -> Iterator[tuple[int, int]]:
    """The start and size of each piece. Cuts fall between whole groups of folded blocks."""
    group = st.coding_dtype(tensor)[1] * BAND * FLOAT_BANDS * choose_fold(tensor.shape if tensor else ())
    step = PIECE_BYTES // group * group
    return ((start, min(step, size - start)) for start in range(0, size, step))


def _with_channels(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Gives a piece its tensor's last dimensions, from which the dense level learns the channels."""
    for kept in (2, 1):
        if kept < len(shape) and len(values) % prod(shape[-kept:]) == 0:
            return values.view(-1, *shape[-kept:])
    return values


def _compress(values: torch.Tensor, level: str) -> Parts:
    """Leaves the stream untrimmed, since it is about to be copied."""
    plan = plan_for(values, level)
    buffer, fixed = empty(plan.layout.bound, torch.uint8, values.device), plan.layout.fixed
    backends.encoder(make_job(plan, values, buffer))()
    return Parts(level, values.dtype, values.shape, buffer[:fixed], buffer[fixed : read_size(buffer)])


def _padded(size: int) -> Bytes:
    stored = np.empty(size + -size % ALIGNMENT, np.uint8)
    stored[size:] = 0
    return stored


def encode(data: torch.Tensor, tensor: st.Tensor | None, level: str) -> tuple[Piece, Bytes]:
    """Compresses flat bytes on their own device, if that makes them smaller."""
    size, values = data.numel(), data.view(getattr(torch, st.coding_dtype(tensor)[0]))
    parts = _compress(_with_channels(values, tensor.shape if tensor else ()), level) if size >= BAND else None
    if parts and (length := len(parts.fixed) + len(parts.runs)) + ALIGNMENT <= size:
        coding, stored = level, _padded(length)
        write_stream(parts, stored[:length])
    else:
        coding, stored = "plain", _padded(size)
        copy_bytes(torch.from_numpy(stored[:size]), data)
    plain_checksum = checksum(data.numpy().data) if data.is_cpu else None
    return Piece(coding, size, stored.size, checksum(stored.data), plain_checksum), stored


def check(piece: Piece, tensor: st.Tensor | None, stored: Bytes) -> None:
    """Requires a piece's bytes as they were written, and a stream of the kind that the index promises."""
    if checksum(stored.data) != piece.checksum:
        raise CorruptDataError("its checksum does not match")
    if piece.coding != "plain":
        dtype, value_size = st.coding_dtype(tensor)
        layout = LEVELS[piece.coding].plan(dtype, value_size, (piece.size // value_size,))
        size, tag = HEAD_FIELDS.unpack_from(stored.data)
        if tag != layout.tag or not layout.fixed <= size <= piece.stored:
            raise CorruptDataError("its stream contradicts the index")


def decode(
    piece: Piece,
    tensor: st.Tensor | None,
    stored: torch.Tensor,
    out: torch.Tensor,
    wanted: range | None = None,
) -> None:
    """Fills flat bytes, or on the CPU at least those `wanted`, from a checked piece. Does not wait."""
    if piece.coding == "plain":
        copy_bytes(out, stored[: piece.size])
    else:
        values = out.view(getattr(torch, st.coding_dtype(tensor)[0]))
        job = make_job(plan_for(values, piece.coding), values, stored)
        backends.CpuTable([job]).decode_around(wanted) if wanted else backends.decoder(job)()
