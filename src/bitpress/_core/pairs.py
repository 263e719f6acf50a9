"""Triton device functions on words that hold two bf16 or two fp16, the first one lowest."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words, pick_bits
from bitpress._core.elements import pack, to_float, unpack

SIGNS = tl.constexpr(0x80008000)


@triton.jit
def twice(x: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """A float32, rounded, in both halves."""
    return pack((x, x), KIND, ARCH)[0]


@triton.jit
def multiply_add(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    b, c = tl.full(a.shape, 0, tl.uint32) | b, tl.full(a.shape, 0, tl.uint32) | c
    if ARCH > 0:
        TYPE: tl.constexpr = "bf16x2" if KIND == kinds.BF16 else "f16x2"
        out = tl.inline_asm_elementwise(
            f"fma.rn.{TYPE} $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
        )
    else:
        x = unpack((a, b, c), 6, KIND)
        out = pack((x[0] * x[2] + x[4], x[1] * x[3] + x[5]), KIND, ARCH)[0]
    return out


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    return multiply_add(a, b, SIGNS, KIND, ARCH)


@triton.jit
def uint4_pair(
    word: tl.tensor, NIBBLE: tl.constexpr, zero: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Exactly nibbles NIBBLE and NIBBLE + 4, each less the byte `zero`, or less 8 if that is None."""
    # A code is put in the low bits of the power of two whose last place is 1.
    WHOLE: tl.constexpr = 0x43004300 if KIND == kinds.BF16 else 0x64006400
    ONE: tl.constexpr = 0x3F803F80 if KIND == kinds.BF16 else 0x3C003C00
    whole = tl.full(word.shape, WHOLE, tl.uint32)
    pair = pick_bits(word >> (4 * NIBBLE), whole, 0x000F000F, ARCH)
    if zero is None:
        pair = multiply_add(pair, ONE, whole | 0x80088008, KIND, ARCH)
    elif KIND == kinds.F16:
        pair = multiply_add(pair, ONE, zero * 0x10001 | whole | SIGNS, KIND, ARCH)
    else:  # bf16 has no room for the whole byte
        pair = multiply_add(pair, ONE, whole | SIGNS, KIND, ARCH)
        pair = multiply_add(pair, ONE, twice(-to_float(zero, 0, kinds.UINT8), KIND, ARCH), KIND, ARCH)
    return pair


@triton.constexpr_function
def e2m1_factor(kind: int) -> float:
    return 2.0**126 if kind == kinds.BF16 else 2.0**14


@triton.jit
def e2m1_pair(
    word: tl.tensor, NIBBLE: tl.constexpr, WHOLE: tl.constexpr, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The exact values of nibbles NIBBLE and NIBBLE + 4; unless WHOLE, divided by `e2m1_factor`."""
    # As in `to_float`, the fields move under those of KIND, and a product mends the bias.
    AT: tl.constexpr = NIBBLE % 2 * 4
    codes = (word >> (NIBBLE // 2 * 8)) & (0x000F000F << AT)
    if KIND == kinds.BF16:
        pair = codes * (0x1040 >> AT) & 0x81C081C0
    else:
        pair = (codes << (12 - AT) | codes << (9 - AT)) & 0x8E008E00
    return multiply(pair, 0x7E807E80 if KIND == kinds.BF16 else 0x74007400, KIND, ARCH) if WHOLE else pair


@triton.jit
def _by_quads(words: Words, KIND: tl.constexpr) -> tl.tensor:
    """Two words a lane as (warps, quads, 16)."""
    x = unpack(words, 4, KIND)
    return tl.reshape(tl.join(tl.join(x[0], x[1]), tl.join(x[2], x[3])), (x[0].shape[0] // 32, 8, 16))


@triton.jit
def add_products(sums: Words, x: Words, w: Words, KIND: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """A warp's matrix product in float32, of 8 or 16 rows `x` by 8 rows `w`, over 16 columns.

    A quad is four neighbouring lanes, each with four of the columns in two words. Quad g holds row g of `w`,
    row g in `x[:2]`, and any row g + 8 in `x[2:]`. Its lane t has, for each of those rows of `x`, the `sums`
    with rows 2t and 2t + 1 of `w`.
    """
    if ARCH > 0:
        TYPE: tl.constexpr = "bf16" if KIND == kinds.BF16 else "f16"
        zero = tl.zeros(w[0].shape, tl.uint32)
        below = x[2:] + sums[2:] if len(x) == 4 else (zero, zero, zero.to(tl.float32), zero.to(tl.float32))
        out = tl.inline_asm_elementwise(
            f"mma.sync.aligned.m16n8k16.row.col.f32.{TYPE}.{TYPE}.f32"
            " {$0, $1, $2, $3}, {$4, $10, $5, $11}, {$6, $7}, {$8, $9, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,f,f,r,r,f,f",
            x[:2] + w + sums[:2] + below,
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )[: len(sums)]
    else:
        out, weights = (), _by_quads(w, KIND)[:, None, :, :]
        for at in tl.static_range(0, len(x), 2):
            products = tl.sum(_by_quads((x[at], x[at + 1]), KIND)[:, :, None, :] * weights, 3)
            even, odd = tl.split(tl.reshape(products, (w[0].shape[0], 2)))
            out += (sums[at] + even, sums[at + 1] + odd)
    return out
