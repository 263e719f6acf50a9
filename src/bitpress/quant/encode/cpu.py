"""The Numba kernels that quantize, by the rules of kernels.py."""

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import inlined, kernel, part, pointer, stack_bytes
from bitpress._core.host_elements import as_bits, as_float, f32, i32, narrow, widen
from bitpress.quant.encode import job
from bitpress.quant.encode.job import UNIT, Addresses, Sizes, Variant
from bitpress.quant.host_groups import RUN, RUN_BYTES, repeat


@part
def _peak(values: int, kind: int, count: int) -> int:
    """The float32 bits of the largest magnitude. A NaN's are above those of infinity."""
    one = stack_bytes(8)
    if kind == kinds.F32:
        wide = i32(0)
        for i in range(count):
            wide = max(wide, i32(pointer(values, i32)[i] & 0x7FFFFFFF))
        return np.int64(wide)
    half = np.int16(0)
    for i in range(count):
        half = max(half, np.int16(pointer(values, np.int16)[i] & 0x7FFF))
    pointer(one, np.int16)[0] = half
    widen(one, kind, 1, one + 4)
    return np.int64(pointer(one, i32)[1])


@kernel
def find_peak(values: int, kind: int, first: int, stop: int) -> int:
    return _peak(values + first * (kind % kinds.WIDTHS // 8), kind, stop - first)


@inlined
def _group_peaks(values: int, count: int, group: int, target: int) -> None:
    x, y, units = pointer(values, i32), pointer(target, i32), group // UNIT
    for i in range(count, count + -count % group):
        x[i] = 0
    for u in range((count + -count % group) // UNIT):
        peak = i32(0)
        for k in range(UNIT):
            peak = max(peak, i32(x[u * UNIT + k] & 0x7FFFFFFF))
        y[u] = peak
    for g in range(-(-count // group) if units > 1 else 0):
        peak = y[g * units]
        for u in range(1, units):
            peak = max(peak, y[g * units + u])
        y[g] = peak


@part
def _choose_scales(
    few: int, count: int, global_scale: float, largest: int, element: int, kind: int, scales: int
) -> None:
    """Stores the scales for the peaks in `few`, and leaves there what weights are divided by."""
    peaks, x, codes = pointer(few, i32), pointer(few, f32), pointer(scales, np.uint8)
    if kind == kinds.E4M3:
        for i in range(count):
            x[i] = global_scale * (x[i] / f32(6))
        narrow(few, kind, count, scales)
        for i in range(count):
            codes[i] = codes[i] if codes[i] else np.uint8(job.NVFP4_EMPTY_SCALE)
    elif kind == kinds.E8M0:
        for i in range(count):
            codes[i] = min(max(((peaks[i] + (1 << 21)) >> 23) - 2, 0), largest)
    else:
        top = f32(448 if element == kinds.E4M3 else 7.5 if element == kinds.UINT4 else 127.5)
        for i in range(count):
            x[i] = x[i] / top if peaks[i] else f32(1)
        narrow(few, kind, count, scales)
        halves, words = pointer(scales, np.int16), pointer(scales, i32)
        for i in range(count):
            if kind == kinds.F32:
                words[i] = min(words[i] + (words[i] < 1 << 23), largest)
            else:
                halves[i] = min(halves[i] + (halves[i] < 1 << (7 if kind == kinds.BF16 else 10)), largest)
    widen(scales, kind, count, few)
    for i in range(count if kind == kinds.E4M3 else 0):
        x[i] /= global_scale


@kernel
def encode(at: Addresses, sizes: Sizes, variant: Variant, first: int, stop: int) -> None:
    """Quantizes rows `first` to `stop`, counted through all matrices."""
    values, few, many = stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES)
    x, y, peaks, group = pointer(values, f32), pointer(many, f32), pointer(at.peaks, i32), variant.group
    size, scale_size = variant.source % kinds.WIDTHS // 8, variant.scale % kinds.WIDTHS // 8
    for line in range(first, stop):
        global_scale = f32(1)
        if variant.scale == kinds.E4M3:
            top = min(peaks[line // sizes.rows], job.NVFP4_LARGEST_PEAK)
            if top:
                global_scale = min(
                    f32(1) / as_float(top) * f32(job.NVFP4_RANGE), f32(job.NVFP4_LARGEST_GLOBAL)
                )
            pointer(at.global_scales, i32)[line // sizes.rows] = as_bits(global_scale)
        weights = at.weights + line * sizes.columns * size
        for column in range(0, sizes.columns, RUN):
            count = min(RUN, sizes.columns - column)
            widen(weights + column * size, variant.source, count, values)
            if group or not column:
                groups = -(-count // group) if group else 1
                if group:
                    _group_peaks(values, count, group, few)
                else:
                    pointer(few, i32)[0] = _peak(weights, variant.source, sizes.columns)
                if _peak(few, kinds.F32, groups) >= kinds.INFINITY:
                    pointer(at.refusal, i32)[0] = 1
                    return
                scales = at.scales + (line * sizes.scale_columns + column // max(group, 1)) * scale_size
                _choose_scales(
                    few, groups, global_scale, sizes.largest_scale, variant.element, variant.scale, scales
                )
                repeat(few, 0, count, group, many)
            for i in range(count):
                x[i] /= y[i]
            x[count] = 0  # the spare nibble of an odd row
            codes = at.codes + line * sizes.code_row_step + column * (variant.element % kinds.WIDTHS) // 8
            narrow(values, variant.element, count, codes)
