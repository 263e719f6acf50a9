"""Triton device functions on addresses and 32-bit words.

ARCH is the CUDA capability, or 0 where inline PTX is not to be had.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra import cuda

Words: TypeAlias = tl.tuple
REACH = tl.constexpr(1 << 15)


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def rotate_left(x: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return (x << BY) | (x >> (32 - BY))


@triton.jit
def popcount(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        x = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], tl.uint32, True, 1)
    else:
        x -= (x >> 1) & 0x55555555
        x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
        x = (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    return x


@triton.jit
def look_up(a: tl.tensor, b: tl.tensor, picks: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Byte k of the result is the byte of a (0 to 3) or b (4 to 7) that hex digit k of `picks` names."""
    if ARCH > 0:
        out = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, picks], tl.uint32, True, 1
        )
    else:
        both, out = a.to(tl.uint64) | b.to(tl.uint64) << 32, picks * 0
        for k in tl.static_range(4):
            out |= ((both >> (picks >> (4 * k) & 7) * 8).to(tl.uint32) & 255) << (8 * k)
    return out


@triton.jit
def pick_bytes(a: tl.tensor, b: tl.tensor, PICKS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """`look_up` with constant picks, which without PTX take half the operations."""
    if ARCH > 0:
        out = look_up(a, b, tl.full(a.shape, PICKS, tl.uint32), ARCH)
    else:
        out = tl.full(a.shape, 0, tl.uint32)
        for k in tl.static_range(4):
            source = b if (PICKS >> (4 * k)) & 4 else a
            out |= ((source >> (8 * ((PICKS >> (4 * k)) & 3))) & 255) << (8 * k)
    return out


@triton.jit
def pick_bits(a: tl.tensor, b: tl.tensor, FROM_A: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The bits of a where FROM_A is set, and of b elsewhere."""
    mask = tl.full(a.shape, FROM_A, tl.uint32)
    if ARCH > 0:
        out = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [a, b, mask], tl.uint32, True, 1
        )
    else:
        out = b ^ ((a ^ b) & mask)
    return out


@triton.jit
def spread_signs(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Copies each byte's highest bit to the whole byte."""
    return pick_bytes(x, x, 0xBA98, ARCH) if ARCH > 0 else ((x >> 7) & 0x01010101) * 255


@triton.jit
def funnel_left(high: tl.tensor, low: tl.tensor, by: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The high word of two shifted left by `by % 32`."""
    if ARCH > 0:
        out = tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, by], tl.uint32, True, 1
        )
    else:
        out = high << (by & 31) | (low >> 1) >> (31 - (by & 31))
    return out


@triton.jit
def funnel_right(high: tl.tensor, low: tl.tensor, by: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The low word of two shifted right by `by % 32`."""
    if ARCH > 0:
        out = tl.inline_asm_elementwise(
            "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, by], tl.uint32, True, 1
        )
    else:
        out = low >> (by & 31) | (high << 1) << (31 - (by & 31))
    return out


@triton.jit
def isolate_bit(flags: tl.tensor, BIT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """`flags & 1 << BIT`, hidden from the optimiser, which would extract the bit anew for each use."""
    flag = tl.full(flags.shape, 1 << BIT, tl.uint32)
    if ARCH > 0:
        alone = tl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [flags, flag], tl.uint32, True, 1)
    else:
        alone = flags & flag
    return alone


@triton.jit
def opaque(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """A word that the optimiser takes for a new one."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1) if ARCH > 0 else x


@triton.jit
def invert(x: tl.tensor) -> tl.tensor:
    """`~x` for uint32, which Triton's interpreter rejects."""
    return x ^ 0xFFFFFFFF


@triton.jit
def _exchange(x: Words, BY: tl.constexpr, LOW: tl.constexpr, ARCH: tl.constexpr) -> Words:
    out: Words = ()
    for k in tl.static_range(len(x)):
        if k & BY:
            out += (pick_bits(x[k - BY] >> BY, x[k], LOW, ARCH),)
        else:
            out += (pick_bits(x[k], x[k + BY] << BY, LOW, ARCH),)
    return out


@triton.jit
def transpose_nibbles(x: Words, ARCH: tl.constexpr) -> Words:
    """In each nibble, bit k of word j of the result is bit j of word k."""
    return _exchange(_exchange(x, 1, 0x55555555, ARCH), 2, 0x33333333, ARCH)


@triton.jit
def transpose(x: Words, ARCH: tl.constexpr) -> Words:
    """Eight rows to eight planes, or back: in each byte, bit r of plane k is bit k of row r."""
    return _exchange(transpose_nibbles(x, ARCH), 4, 0x0F0F0F0F, ARCH)


@triton.jit
def let_next_start(ARCH: tl.constexpr) -> None:
    if ARCH >= 90:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous(ARCH: tl.constexpr) -> None:
    if ARCH >= 90:
        cuda.gdc_wait()


@triton.jit
def walk_addresses(
    base: tl.tensor,
    walk: Words,
    first: tl.tensor,
    ahead: tl.tensor,
    ITEM: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """Where items `first + ahead` lie (see walk.py), for `ahead` below REACH.

    ADJACENT says that the walk's stride is 1.
    """
    step = ITEM if ADJACENT else walk[0] * ITEM
    base += first * step
    ahead = ahead.to(tl.uint32)
    offsets = ahead.to(tl.int64) * step
    for dim in tl.static_range(1, len(walk), 2):
        span, jump = walk[dim], walk[dim + 1] * ITEM
        passed = first // span
        base += passed * jump
        # With the span cut to REACH, a 32-bit multiplication by its reciprocal divides exactly.
        short = tl.minimum(span, REACH).to(tl.uint32)
        behind = short - tl.minimum((passed + 1) * span - first, REACH).to(tl.uint32)
        offsets += tl.umulhi(behind + ahead, 0xFFFFFFFF // short + 1).to(tl.int64) * jump
    return base + offsets
