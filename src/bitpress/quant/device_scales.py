"""Triton device functions that find a weight's scale."""

import triton
import triton.language as tl

from bitpress._core.device import pointer
from bitpress._core.elements import as_float


@triton.jit
def block_of(index: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return index * 0 if LENGTH == 0 else (index.to(tl.uint32) // LENGTH).to(tl.int32)


@triton.jit
def scale_row(row: tl.tensor, columns: tl.tensor, TILED: tl.constexpr) -> tl.tensor:
    """A scale's place is this plus `scale_column`."""
    if TILED:
        place = (row & -128).to(tl.int64) * columns + ((row & 31) * 16 + (row >> 5 & 3) * 4)
    else:
        place = row.to(tl.int64) * columns
    return place


@triton.jit
def scale_column(group: tl.tensor, TILED: tl.constexpr) -> tl.tensor:
    return (group >> 2).to(tl.int64) * 512 + (group & 3) if TILED else group.to(tl.uint32)


@triton.jit
def read_global_scale(address: tl.tensor, offset: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """From memory or, where its address is 0, from its own bits."""
    return as_float(tl.load(pointer(address + offset, tl.uint32), address != 0, 0) | bits.to(tl.uint32))
