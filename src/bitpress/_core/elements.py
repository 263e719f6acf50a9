"""Triton device functions that turn numbers of each kind (see kinds.py) into float32, and back.

Narrow numbers travel in uint32 words. Triton's own fp8 types would leave out Ampere.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words, funnel_left, pick_bytes

# A sum with this is rounded to a whole number, which lies in its low bits.
WHOLE, WHOLE_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _small_float(top: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Moves the fields under those of a float32, where subnormals stay subnormal, and mends the bias."""
    fields = as_bits(top.to(tl.int32, bitcast=True) >> (8 - EXPONENT))
    KEPT: tl.constexpr = 1 << 31 | ((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA)
    return as_float(fields & KEPT) * 2.0 ** (128 - (1 << (EXPONENT - 1)))


@triton.jit
def to_float(word: tl.tensor, AT: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """The exact value of the number whose lowest bit is bit AT of `word`."""
    BITS: tl.constexpr = KIND % kinds.WIDTHS
    top, field = word << (32 - BITS - AT), (word >> AT) & ((1 << BITS) - 1)
    if KIND == kinds.F32 or KIND == kinds.BF16:
        x = as_float(field << (32 - BITS))
    elif KIND == kinds.F16 or KIND == kinds.E5M2:
        x = (field << (16 - BITS)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == kinds.E2M1:
        x = _small_float(top, 2, 1)
    elif KIND == kinds.E4M3:
        x = _small_float(top, 4, 3)
        x = tl.where(tl.abs(x) > 448, float("nan"), x)
    elif KIND == kinds.E8M0:
        x = as_float(tl.where(field == 255, kinds.NAN, tl.maximum(field << 23, 1 << 22)))
    else:  # an integer, left where it lies in the mantissa of a power of two whose unit is there
        OFFSET: tl.constexpr = 1 << (BITS - 1) if KIND == kinds.INT8 or KIND == kinds.INT16 else 0
        LOW: tl.constexpr = AT % 16
        field = (word >> (AT - LOW)) & (((1 << BITS) - 1) << LOW)
        x = as_float(field ^ ((150 - LOW) << 23 | OFFSET << LOW)) - (2.0 ** (23 - LOW) + OFFSET)
    return x


@triton.jit
def _e2m1_size(x: tl.tensor) -> tl.tensor:
    """The code of |x| in the low bits of WHOLE. It is the least of the lines through the format's steps."""
    size = tl.abs(x)
    fine, middle, coarse = size * 2.0 + WHOLE, size + (WHOLE + 2), size * 0.5 + (WHOLE + 4)
    return tl.minimum(tl.minimum(as_bits(fine), as_bits(middle)), tl.minimum(as_bits(coarse), WHOLE_BITS + 7))


@triton.jit
def _e4m3_size(x: tl.tensor) -> tl.tensor:
    """The code of |x|. Added to a power of two whose last place is one step, it is rounded to steps."""
    size = tl.minimum(tl.abs(x), 448.0)
    power = tl.maximum(as_bits(size) & kinds.INFINITY, 121 << 23)
    return (as_bits(size + as_float(power + (20 << 23))) & 255) + (power >> 20) - (121 << 3)


@triton.jit
def from_float(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The nearest number, ties to even, as a uint32.

    Kinds of up to 8 bits saturate and take no NaN. Unsigned ones hold x plus half their range.
    """
    bits = as_bits(x)
    if KIND == kinds.F32:
        code = tl.where(x == x, bits, kinds.NAN)
    elif KIND == kinds.BF16:
        code = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), kinds.NAN) >> 16
    elif KIND == kinds.F16:
        code = tl.where(x == x, x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32), kinds.NAN >> 16)
    elif KIND == kinds.E2M1:
        code = _e2m1_size(x) & 7 | (bits >> 31) << 3
    elif KIND == kinds.E4M3:
        code = _e4m3_size(x) | (bits >> 31) << 7
    else:
        tl.static_assert(KIND == kinds.UINT4 or KIND == kinds.UINT8)
        HALF: tl.constexpr = 1 << (KIND % kinds.WIDTHS - 1)
        code = as_bits(tl.minimum(tl.maximum(x, -1.0 * HALF), HALF - 1.0) + (WHOLE + HALF)) & 255
    return code


@triton.jit
def _pack_word(x: Words, KIND: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0 and len(x) == 2:
        CONVERT: tl.constexpr = "cvt.rn.bf16x2.f32" if KIND == kinds.BF16 else "cvt.rn.f16x2.f32"
        word = tl.inline_asm_elementwise(f"{CONVERT} $0, $2, $1;", "=r,r,r", x, tl.uint32, True, 1)
    elif ARCH >= 89 and KIND == kinds.E4M3 and len(x) == 4:
        word = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;"
            " cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }",
            "=r,r,r,r,r",
            x,
            tl.uint32,
            True,
            1,
        )
    elif KIND == kinds.E2M1 and len(x) == 8:  # all eight signs are cut out at once
        word, signs = _e2m1_size(x[7]), as_bits(x[7]) >> 28
        for k in tl.static_range(6, -1, -1):
            word = word * 16 + _e2m1_size(x[k])
            signs = funnel_left(signs, as_bits(x[k]), tl.full(signs.shape, 4, tl.uint32), ARCH)
        word = (word - (WHOLE_BITS * 0x11111111 & 0xFFFFFFFF)) | (signs & 0x88888888)
    else:
        word = from_float(x[0], KIND)
        for k in tl.static_range(1, len(x)):
            word += from_float(x[k], KIND) << (k * (KIND % kinds.WIDTHS))
    return word


@triton.jit
def pack(values: Words, KIND: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """`from_float` of each value, in whole words, the first one lowest."""
    EACH: tl.constexpr = 32 // (KIND % kinds.WIDTHS)
    words: Words = ()
    for word in tl.static_range(len(values) // EACH):
        few: Words = ()
        for k in tl.static_range(EACH):
            few += (values[word * EACH + k],)
        words += (_pack_word(few, KIND, ARCH),)
    return words


@triton.jit
def unpack(words: Words, COUNT: tl.constexpr, KIND: tl.constexpr) -> Words:
    """`to_float` of the first COUNT numbers."""
    values: Words = ()
    for at in tl.static_range(0, COUNT * (KIND % kinds.WIDTHS), KIND % kinds.WIDTHS):
        values += (to_float(words[at // 32], at % 32, KIND),)
    return values


@triton.jit
def unpack_bytes(words: Words, zero: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """`unpack` of 8-bit integers less a whole number, in two steps for each."""
    values: Words = ()
    OFFSET: tl.constexpr = 128 if KIND == kinds.INT8 else 0
    power = tl.full(words[0].shape, 150 << 23, tl.uint32)
    for k in tl.static_range(4 * len(words)):
        word = words[k // 4] ^ 0x80808080 if KIND == kinds.INT8 else words[k // 4]
        values += (as_float(pick_bytes(word, power, 0x7440 + k % 4, ARCH)) - (zero + (2.0**23 + OFFSET)),)
    return values


@triton.jit
def unpack_e4m3(words: Words, ARCH: tl.constexpr) -> Words:
    """`unpack` of whole words, by the hardware's conversion where there is one."""
    values: Words = ()
    for k in tl.static_range(len(words)):
        if ARCH >= 89:
            values += tl.inline_asm_elementwise(
                "{ .reg .b16 a, b, c, d; .reg .b32 x, y; mov.b32 {a, b}, $4;"
                " cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; mov.b32 {a, b}, x; mov.b32 {c, d}, y;"
                " cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }",
                "=f,=f,=f,=f,r",
                [words[k]],
                (tl.float32, tl.float32, tl.float32, tl.float32),
                True,
                1,
            )
        else:
            values += unpack((words[k],), 4, kinds.E4M3)
    return values


@triton.jit
def rounded(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return to_float(from_float(x, KIND), 0, KIND)


@triton.jit
def divide_all(values: Words, divisor: tl.tensor, ARCH: tl.constexpr) -> Words:
    """Correctly rounded quotients by one positive divisor, for those between 2^-11 and 2^11.

    A product with the rounded reciprocal, corrected once by its exact remainder, is the rounded
    quotient (Markstein). `lift` keeps reciprocal and remainder in range.
    """
    quotients: Words = ()
    if ARCH > 0:
        lift = tl.where(divisor < 2.0**-40, 2.0**64, tl.where(divisor > 2.0**40, 2.0**-64, 1.0))
        divisor *= lift
        reciprocal = tl.div_rn(1.0, divisor)
        for k in tl.static_range(len(values)):
            x = values[k] * lift
            guess = x * reciprocal
            # With these signs, -0 stays -0.
            quotients += (tl.fma(tl.fma(guess, divisor, x * -1.0), reciprocal * -1.0, guess),)
    else:
        for k in tl.static_range(len(values)):
            quotients += (tl.div_rn(values[k], divisor),)
    return quotients
