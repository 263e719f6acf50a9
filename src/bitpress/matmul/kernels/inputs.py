"""Triton device functions that bring x to the kernel for quantized weights, eight columns at a time.

`x` is the address of a batch's first row, the bytes from row to row, the rows left, and the bytes of each.
"""

import triton
import triton.language as tl

from bitpress._core.access import load_ragged
from bitpress._core.device import Words, pick_bytes


@triton.jit
def load_x(
    x: Words,
    byte: tl.tensor,
    OCTETS: tl.constexpr,
    X_ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """For each octet of a lane's codes at `byte`, and each eight rows. Zeros past the end."""
    first, row_bytes, rows, length = x
    quad = tl.arange(0, byte.shape[0]) // 4 % 8
    out: Words = ()
    for k in tl.static_range(OCTETS * X_ROWS // 8):
        at, row = byte * OCTETS + k // (X_ROWS // 8) * 16, k % (X_ROWS // 8) * 8
        source = first + quad * row_bytes + row * row_bytes + at
        out += (load_ragged(source, length - at, quad + row < rows, 16 if ALIGNED else 2, ARCH),)
    return out


@triton.jit
def in_pair_order(x: Words, HIGH_FIRST: tl.constexpr, ARCH: tl.constexpr) -> Words:
    out: Words = ()
    for k in tl.static_range(4):
        out += (pick_bytes(x[k // 2], x[k // 2 + 2], 0x7632 if k % 2 != HIGH_FIRST else 0x5410, ARCH),)
    return out
