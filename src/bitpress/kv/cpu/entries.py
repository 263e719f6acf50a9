"""From a pooled row of float32 to the bytes of a cache entry, and back."""

from typing import Any

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import inlined, part, pointer, stack_bytes
from bitpress._core.host_elements import as_bits, as_float, narrow, widen
from bitpress.kv import job
from bitpress.kv.cpu.floats import add_unordered

f32, i32 = np.float32, np.int32
ROW_BYTES = 4 * 512
# Numba would compile a function anew for each Python constant that it is given.
_E2M1, _E4M3, _E8M0, _BF16 = map(np.int64, (kinds.E2M1, kinds.E4M3, kinds.E8M0, kinds.BF16))
_PLAIN, _ROTARY = np.int64(job.FLASHMLA_PLAIN), np.int64(512 - job.FLASHMLA_PLAIN)


@part
def mix(row: int, width: int) -> None:
    """The Hadamard transform in place, which takes an odd number of stages."""
    x, y, half = pointer(row, f32), pointer(stack_bytes(ROW_BYTES), f32), width >> 1
    for _ in range(7 if width == 128 else 9):  # each stage rotates the bits of the channels' numbers
        for c in range(half):
            a, b = x[2 * c], x[2 * c + 1]
            y[c], y[half + c] = a + b, a - b
        x, y = y, x
    factor = f32(1 / np.sqrt(width))
    for c in range(width):
        y[c] = x[c] * factor


@part
def transform(row: int, width: int, gains: int, eps_bits: int, turns: int, rope: int, mixes: int) -> None:
    """RMSNorm, RoPE by the cosines and sines at `turns`, and if asked the Hadamard transform, in place."""
    x, squares = pointer(row, f32), f32(0)
    for c in range(width):
        squares = add_unordered(squares, x[c] * x[c])
    shrink = f32(1) / np.sqrt(squares / f32(width) + as_float(eps_bits))
    for c in range(width):
        x[c] = x[c] * shrink * pointer(gains, f32)[c]
    y, cosines, sines = (
        pointer(row + 4 * (width - rope), f32),
        pointer(turns, f32),
        pointer(turns + 2 * rope, f32),
    )
    for c in range(rope >> 1):
        a, b, cosine, sine = y[2 * c], y[2 * c + 1], cosines[c], sines[c]
        y[2 * c], y[2 * c + 1] = a * cosine - b * sine, b * cosine + a * sine
    if mixes:
        mix(row, width)


@inlined
def _peak(x: Any, count: int) -> Any:
    """The largest magnitude, NaN aside."""
    peak = i32(0)
    for c in range(count):
        size = i32(as_bits(x[c]) & kinds.NAN)
        peak = max(peak, size if size <= i32(kinds.INFINITY) else i32(0))
    return as_float(peak)


@inlined
def _power_above(x: Any) -> tuple[int, Any]:
    """The E8M0 code of the least power of two that is at least x, and that power's reciprocal."""
    code = (as_bits(x) + 0x7FFFFF) >> 23
    return code, as_float(max(254 - code, 0) << 23)


@inlined
def encode(row: int, layout: int, width: int, data: int, scales: int) -> None:
    """Spoils the row."""
    kind, codes = _E2M1 if layout == job.MXFP4 else _E4M3, pointer(scales, np.uint8)
    if layout == job.FP8_SCALED:
        for group in range(width >> 7):
            x = pointer(row + 512 * group, f32)
            peak = _peak(x, np.int64(128))
            lift = f32(2.0**64 if peak < 2.0**-64 else 1)  # exact, and keeps 448 / peak finite
            factor = f32(448) / (peak * lift) if peak else f32(1)
            pointer(scales, f32)[group] = peak / f32(448)
            for c in range(128):
                x[c] = x[c] * lift * factor
    elif layout == job.MXFP4:
        for group in range(width >> 5):
            x = pointer(row + 128 * group, f32)
            codes[group], factor = _power_above(max(_peak(x, np.int64(32)), f32(6 * 2.0**-126)) * f32(1 / 6))
            for c in range(32):
                y = x[c] * factor
                x[c] = y if y == y else f32(6)
    elif layout == job.FLASHMLA:
        halves = stack_bytes(ROW_BYTES)
        narrow(row, _BF16, _PLAIN, halves)
        widen(halves, _BF16, _PLAIN, row)
        narrow(row + 4 * _PLAIN, _BF16, _ROTARY, data + _PLAIN)
        width, codes[7] = _PLAIN, 0
        for group in range(width >> 6):
            x = pointer(row + 256 * group, f32)
            codes[group], factor = _power_above(max(_peak(x, np.int64(64)), f32(1e-4)) / f32(448))
            for c in range(64):
                x[c] *= factor
    elif layout != job.FP8:
        kind = layout
    narrow(row, kind, width, data)
    x, codes = pointer(row, f32), pointer(data, np.uint8)
    for c in range(width if kind == _E4M3 else 0):  # `narrow` has no code for NaN
        code = codes[c]
        codes[c] = code if x[c] == x[c] else np.uint8(0x7F)


@inlined
def _scale(row: int, factors: int, groups: int, size: int) -> None:
    for group in range(groups):
        x, factor = pointer(row + 4 * size * group, f32), pointer(factors, f32)[group]
        for c in range(size):
            x[c] *= factor


@inlined
def decode(data: int, scales: int, layout: int, width: int, row: int) -> None:
    factors = stack_bytes(64)
    if layout == job.MXFP4:
        widen(data, _E2M1, width, row)
        widen(scales, _E8M0, width >> 5, factors)
        _scale(row, factors, width >> 5, np.int64(32))
    elif layout == job.FLASHMLA:
        widen(data, _E4M3, _PLAIN, row)
        widen(data + _PLAIN, _BF16, _ROTARY, row + 4 * _PLAIN)
        widen(scales, _E8M0, _PLAIN >> 6, factors)
        _scale(row, factors, _PLAIN >> 6, np.int64(64))
    else:
        widen(data, _E4M3 if layout == job.FP8 or layout == job.FP8_SCALED else layout, width, row)
        _scale(row, scales, width >> 7 if layout == job.FP8_SCALED else 0, np.int64(128))
