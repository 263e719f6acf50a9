"""Numba kernels that multiply a few rows by a weight, which they decode a piece at a time in the cache.

`x` and the sums are float32.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from bitpress._core import kinds
from bitpress._core.host import Row, inlined, kernel, part, pointer, prefetch, stack_bytes
from bitpress._core.host_elements import to_float, widen
from bitpress.lossless.fast.cpu import decode_range
from bitpress.lossless.fast.layout import BLOCK
from bitpress.quant.expand.job import Addresses, Sizes, Variant
from bitpress.quant.host_groups import RUN, RUN_BYTES, first_scale, groups_of, per_group, repeat

_PLANE = RUN + 16  # floats; the padding puts planes in different sets of the cache
_BLOCK_BYTES, _PLANE_BYTES = 4 * BLOCK, 9 * 4 * _PLANE


@intrinsic
def _add_product(_: Any, total: Any, a: Any, b: Any) -> Any:
    """`total + a * b`, in an order that lets a loop of them be vectorised."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        free = ("reassoc", "contract")
        return builder.fadd(args[0], builder.fmul(args[1], args[2], flags=free), flags=free)

    return types.float32(types.float32, types.float32, types.float32), build


@inlined
def _add_run(x: Any, sums: Any, weights: int, row: int, column: int, count: int) -> None:
    w = pointer(weights, np.float32)
    for k in range(len(x)):
        inputs = pointer(np.int64(x.ctypes.data) + 4 * (k * x.shape[1] + column), np.float32)
        total = np.float32(0)
        for i in range(count):
            total = _add_product(total, inputs[i], w[i])
        sums[k, row] += total


def _dot_for(kind: int) -> Any:
    """A loop for each kind, because LLVM vectorises it only with the loop over a word's codes unrolled."""
    bits, shifted = kind % kinds.WIDTHS, kind in (kinds.UINT4, kinds.UINT8, kinds.INT8)

    @part
    def dot(codes: int, x: int, scales: int, zeros: int, count: int) -> Any:
        """Plane k of `x` has the input for code k of each word, and plane 8 their sum."""
        words, planes = pointer(codes, np.int32), pointer(x, np.float32)
        s, z, total = pointer(scales, np.float32), pointer(zeros, np.float32), np.float32(0)
        for j in range(count):
            some = -z[j] * planes[8 * _PLANE + j] if shifted else np.float32(0)
            for k in range(32 // bits):
                code = np.int32(words[j] >> (k * bits)) & np.int32((1 << bits) - 1)
                some = _add_product(some, to_float(code, kind), planes[k * _PLANE + j])
            total = _add_product(total, some, s[j])
        return total

    return dot


_e2m1, _uint4, _e4m3, _e5m2, _int8, _uint8 = map(
    _dot_for, (kinds.E2M1, kinds.UINT4, kinds.E4M3, kinds.E5M2, kinds.INT8, kinds.UINT8)
)


@inlined
def _dot(kind: int, given: tuple[int, ...]) -> Any:
    if kind % kinds.WIDTHS == 4:
        return _e2m1(*given) if kind == kinds.E2M1 else _uint4(*given)
    if kind in (kinds.E4M3, kinds.E5M2):
        return _e4m3(*given) if kind == kinds.E4M3 else _e5m2(*given)
    return _int8(*given) if kind == kinds.INT8 else _uint8(*given)


@kernel
def add_quantized(
    x: Any, sums: Any, at: Addresses, sizes: Sizes, variant: Variant, first: int, stop: int
) -> None:
    """For the weight's rows `first` to `stop`, without a global scale or column scales.

    Rows and groups must be whole 32-bit words of codes, which are taken in runs.
    """
    planes, scales, zeros = stack_bytes(_PLANE_BYTES), stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES)
    few, spare, element = stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES), variant.element
    each, unsigned = 32 // (element % kinds.WIDTHS), element in (kinds.UINT4, kinds.UINT8)
    p, length = pointer(planes, np.float32), variant.block_columns // each
    for j in range(RUN):
        pointer(zeros, np.float32)[j] = 1 << (32 // each - 1) if unsigned else 0
    for x_row in range(len(x)):
        for word in range(0, sizes.columns // each, RUN):
            count = min(RUN, sizes.columns // each - word)
            for j in range(count):
                p[8 * _PLANE + j] = 0
                for k in range(each):
                    p[k * _PLANE + j] = x[x_row, (word + j) * each + (k ^ variant.high_first)]
                    p[8 * _PLANE + j] += p[k * _PLANE + j]
            group, groups = groups_of(word, count, length)
            for row in range(first, stop):
                place = first_scale(row, variant.block_rows, sizes.scale_columns, variant.tiled)
                if variant.has_zero_points:
                    kind = kinds.UINT8 if unsigned else kinds.INT8
                    per_group(at.zero_points + place, kind, variant.tiled, group, groups, spare, few)
                    repeat(few, word, count, length, zeros)
                base = at.scales + place * (variant.scale % kinds.WIDTHS // 8)
                per_group(base, variant.scale, variant.tiled, group, groups, spare, few)
                repeat(few, word, count, length, scales)
                codes = at.codes + row * sizes.code_row_step + 4 * word
                for line in range(0, 4 * count, 64):
                    prefetch(codes + 2 * sizes.code_row_step + line)
                sums[x_row, row] += _dot(element, (codes, planes, scales, zeros, count))


@kernel
def add_lossless(x: Any, sums: Any, job: Row, kind: int, item: int, bits: int, first: int, stop: int) -> bool:
    """For the weight's rows `first` to `stop`. Returns whether the stream was sound."""
    values, weights, columns = stack_bytes(_BLOCK_BYTES), stack_bytes(_BLOCK_BYTES), x.shape[1]
    start = first * columns
    while start < stop * columns:
        block = start & -BLOCK
        end = min(block + BLOCK, stop * columns)
        if not decode_range(job, start, end - start, values, item, bits):
            return False
        widen(values, kind, end - block, weights)
        while start < end:
            count = min(end - start, columns - start % columns)
            _add_run(x, sums, weights + 4 * (start - block), start // columns, start % columns, count)
            start += count
    return True
