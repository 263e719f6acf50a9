"""Numba loops that turn runs of numbers of each kind (see kinds.py) into float32, and back.

Each loop is free of branches, so that it is vectorised, and none computes on subnormals that the
numbers themselves do not hold. The results are those of elements.py.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bitpress._core import kinds
from bitpress._core.host import inlined, part, pointer

f32, i32 = np.float32, np.int32


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    """The float32 in the low half of an integer."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(context.cast(builder, args[0], bits, types.int32), ir.FloatType())

    return types.float32(bits), build


@intrinsic
def as_bits(_: Any, x: Any) -> Any:
    return types.int32(types.float32), lambda _c, builder, _, args: builder.bitcast(args[0], ir.IntType(32))


@inlined
def _small_float(code: Any, exponent: int, mantissa: int) -> Any:
    bias, size = (1 << (exponent - 1)) - 1, i32(code & ((1 << (exponent + mantissa)) - 1))
    normal = i32((size << (23 - mantissa)) + ((127 - bias) << 23))
    subnormal = as_bits(f32(size) * as_float((128 - bias - mantissa) << 23))
    sign = i32(code >> (exponent + mantissa) << 31)
    return as_float((subnormal if size < i32(1 << mantissa) else normal) | sign)


@inlined
def _half(code: Any) -> Any:
    bits = as_bits(_small_float(code, 5, 10))
    return as_float(i32(bits | kinds.INFINITY) if i32(code & 0x7C00) == i32(0x7C00) else bits)


@inlined
def to_float(code: Any, kind: int) -> Any:
    """A 4- or 8-bit code of a weight, whose kind must be a constant. Higher bits must be zero."""
    if kind == kinds.E2M1:
        return _small_float(code, 2, 1)
    if kind == kinds.E4M3:
        value = _small_float(code, 4, 3)
        return as_float(kinds.NAN) if abs(value) > f32(448) else value
    if kind == kinds.E5M2:
        return _half(i32(code << 8))
    return f32(np.int8(code)) if kind == kinds.INT8 else f32(i32(code))


@part
def widen(source: int, kind: int, count: int, target: int) -> None:
    """`count` numbers to float32. Four-bit ones lie low nibble first, and an odd count is rounded up."""
    x, halves, y = pointer(source, np.uint8), pointer(source, np.uint16), pointer(target, f32)
    if kind == kinds.BF16:
        for i in range(count):
            y[i] = as_float(i32(halves[i]) << 16)
    elif kind == kinds.F16:
        for i in range(count):
            y[i] = _half(i32(halves[i]))
    elif kind == kinds.F32:
        for i in range(count):
            y[i] = pointer(source, f32)[i]
    elif kind == kinds.E2M1:
        for i in range((count + 1) >> 1):
            byte = i32(x[i])
            y[2 * i], y[2 * i + 1] = to_float(byte & 15, kinds.E2M1), to_float(byte >> 4, kinds.E2M1)
    elif kind == kinds.UINT4:
        for i in range((count + 1) >> 1):
            byte = i32(x[i])
            y[2 * i], y[2 * i + 1] = i32(byte & 15), i32(byte >> 4)
    elif kind == kinds.E4M3:
        for i in range(count):
            y[i] = to_float(i32(x[i]), kinds.E4M3)
    elif kind == kinds.E5M2:
        for i in range(count):
            y[i] = to_float(i32(x[i]), kinds.E5M2)
    elif kind == kinds.E8M0:
        for i in range(count):
            y[i] = as_float(i32(kinds.NAN) if x[i] == 255 else max(i32(i32(x[i]) << 23), i32(1 << 22)))
    elif kind == kinds.UINT8:
        for i in range(count):
            y[i] = x[i]
    elif kind == kinds.INT8:
        for i in range(count):
            y[i] = pointer(source, np.int8)[i]
    else:
        for i in range(count):
            y[i] = pointer(source, np.int16)[i]


@inlined
def _round_small(x: Any, exponent: int, mantissa: int, top: float) -> Any:
    bias, size = (1 << (exponent - 1)) - 1, min(abs(x), f32(top))
    power = max(i32(as_bits(size) & kinds.INFINITY), i32((128 - bias) << 23))
    steps = as_bits(size + as_float(power + ((23 - mantissa) << 23))) & 0xFFF
    sign = (as_bits(x) >> 31) & (1 << (exponent + mantissa))
    return i32(steps + (power >> (23 - mantissa)) - ((128 - bias) << mantissa) + sign)


@inlined
def _round_unsigned(x: Any, half: int) -> Any:
    return i32(as_bits(min(max(x, f32(-half)), f32(half - 1)) + f32(2.0**23 * 1.5 + half)) & 255)


@part
def narrow(source: int, kind: int, count: int, target: int) -> None:
    """`count` float32 values to the nearest numbers. An odd count of four-bit ones is rounded up."""
    x, y, halves = pointer(source, f32), pointer(target, np.uint8), pointer(target, np.uint16)
    nan = i32(kinds.NAN)
    if kind == kinds.BF16:
        for i in range(count):
            bits = as_bits(x[i])
            halves[i] = (i32(bits + 0x7FFF + ((bits >> 16) & 1)) if x[i] == x[i] else nan) >> 16
    elif kind == kinds.F16:
        for i in range(count):
            halves[i] = _round_small(x[i], 5, 10, 65536.0) if x[i] == x[i] else i32(nan >> 16)
    elif kind == kinds.F32:
        for i in range(count):
            pointer(target, i32)[i] = as_bits(x[i]) if x[i] == x[i] else nan
    elif kind == kinds.E2M1:
        for i in range((count + 1) >> 1):
            y[i] = _round_small(x[2 * i], 2, 1, 6.0) | _round_small(x[2 * i + 1], 2, 1, 6.0) << 4
    elif kind == kinds.UINT4:
        for i in range((count + 1) >> 1):
            y[i] = _round_unsigned(x[2 * i], 8) | _round_unsigned(x[2 * i + 1], 8) << 4
    elif kind == kinds.E4M3:
        for i in range(count):
            y[i] = _round_small(x[i], 4, 3, 448.0)
    else:
        for i in range(count):
            y[i] = _round_unsigned(x[i], 128)
