"""Triton device functions that load a lane's quantized weights, and decode them eight at a time.

With PAIRED, 4-bit codes become pairs of KIND, columns k and k + 4 at once, and any global scale multiplies
the sums. Otherwise each weight goes through float32, as in an expansion.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from bitpress._core import kinds, pairs
from bitpress._core.access import load, load_ragged
from bitpress._core.device import Words
from bitpress._core.elements import pack, to_float, unpack, unpack_bytes, unpack_e4m3
from bitpress.quant.device_scales import block_of, scale_column, scale_row


class Form(NamedTuple):
    """The constants of `quantized_kernel` that its loads depend on."""

    bits: int
    aligned: int
    tiles: int
    scale_bytes: int
    block_rows: int
    block_columns: int
    tiled: int
    has_zero_points: int
    groups: int
    adjacent: int
    x_rows: int
    stages: int
    scale_step: int


@triton.jit
def load_codes(
    first: tl.tensor, row_bytes: tl.tensor, left: tl.tensor, FORM: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """A lane's 16 bytes of each tile. Each address goes on from the last, to save registers."""
    words: Words = ()
    for _k in tl.static_range(FORM.tiles):
        words += (load_ragged(first, left, None, 16 if FORM.aligned else 1, ARCH),)
        first += 8 * row_bytes
    return words


@triton.jit
def load_scales(weight: Words, origin: Words, FORM: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """For each group of the 16 bytes of codes at `origin`, each tile's scale and any zero point."""
    scales, zero_points, across = weight[1], weight[2], weight[6]
    row, byte, columns = origin
    found: Words = ()
    for k in tl.static_range(1 if FORM.adjacent else FORM.groups):
        column = tl.minimum(byte * (8 // FORM.bits) + k * (128 // FORM.bits // FORM.groups), columns - 1)
        group = scale_column(block_of(column, FORM.block_columns), FORM.tiled)
        some: Words = ()
        for t in tl.static_range(FORM.tiles):
            if t == 0 or FORM.tiled or FORM.block_rows != 1:
                place = scale_row(block_of(row + 8 * t, FORM.block_rows), across, FORM.tiled) + group
                address = scales + place * FORM.scale_bytes
            else:
                place, address = place + 8 * across, address + 8 * FORM.scale_bytes * across
            bits = load(address, None, FORM.scale_bytes << FORM.adjacent, ARCH)
            some += ((bits, load(zero_points + place, None, 1, ARCH)) if FORM.has_zero_points else (bits,),)
        found += (some,)
    return found


@triton.constexpr_function
def lift(kind: int) -> float:
    """As much of an E2M1 pair's missing factor as fits in any E4M3 scale. The sums take the rest."""
    return 2.0**118 if kind == kinds.BF16 else 2.0**7


@triton.jit
def decode_octet(
    words: Words,
    OCTET: tl.constexpr,
    scale: Words,
    factor: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    PAIRED: tl.constexpr,
    KIND: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Four pairs of weights. `scale` is its bits and, if there is one, the zero point's."""
    BITS: tl.constexpr = ELEMENT % kinds.WIDTHS
    value = unpack_e4m3(scale[:1], ARCH)[0] if SCALE == kinds.E4M3 else to_float(scale[0], 0, SCALE)
    out: Words = ()
    if PAIRED:
        value *= lift(KIND) if SCALE == kinds.E4M3 else 1.0
        both = scale[0] * 0x10001 if SCALE == KIND else pairs.twice(value, KIND, ARCH)
        for k in tl.static_range(4):
            if ELEMENT == kinds.E2M1:
                pair = pairs.e2m1_pair(words[OCTET], k, SCALE != kinds.E4M3, KIND, ARCH)
            else:
                pair = pairs.uint4_pair(words[OCTET], k, scale[1] if len(scale) > 1 else None, KIND, ARCH)
            out += (pairs.multiply(pair, both, KIND, ARCH),)
    else:
        MIDDLE: tl.constexpr = 1 << (BITS - 1) if ELEMENT == kinds.UINT4 or ELEMENT == kinds.UINT8 else 0
        zero = to_float(scale[1], 0, kinds.UINT8 if MIDDLE else kinds.INT8) if len(scale) > 1 else MIDDLE
        own = (words[OCTET],) if BITS == 4 else (words[2 * OCTET], words[2 * OCTET + 1])
        if ELEMENT == kinds.INT8 or ELEMENT == kinds.UINT8:
            codes = unpack_bytes(own, zero, ELEMENT, ARCH)
        else:
            codes = unpack_e4m3(own, ARCH) if ELEMENT == kinds.E4M3 else unpack(own, 8, ELEMENT)
        for k in tl.static_range(8):
            code = codes[k ^ HIGH_FIRST]
            out += ((code - zero if ELEMENT == kinds.UINT4 else code) * (value * factor),)
        out = pack(out, KIND, ARCH)
    return out
