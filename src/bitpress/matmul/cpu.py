"""Numba kernels that multiply a few rows by a weight, which they decode a piece at a time in the cache.

`x` and the sums are float32.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from bitpress._core.host import Row, inlined, kernel, pointer, stack_bytes
from bitpress._core.host_elements import widen
from bitpress.lossless.fast.cpu import decode_range
from bitpress.lossless.fast.layout import BLOCK
from bitpress.quant.expand.cpu import expand_run
from bitpress.quant.expand.job import Addresses, Sizes, Variant
from bitpress.quant.host_groups import RUN, RUN_BYTES

_BLOCK_BYTES = 4 * BLOCK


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
        inputs, total = pointer(np.int64(x.ctypes.data) + 4 * (k * x.shape[1] + column), np.float32), np.float32(0)
        for i in range(count):
            total = _add_product(total, inputs[i], w[i])
        sums[k, row] += total


@kernel
def add_quantized(
    x: Any, sums: Any, at: Addresses, sizes: Sizes, variant: Variant, first: int, stop: int
) -> None:
    """For the weight's rows `first` to `stop`."""
    weights = stack_bytes(RUN_BYTES)
    for row in range(first, stop):
        for column in range(0, sizes.columns, RUN):
            count = min(RUN, sizes.columns - column)
            expand_run(at, sizes, variant, 0, row, column, count, weights)
            _add_run(x, sums, weights, row, column, count)


@kernel
def add_lossless(x: Any, sums: Any, job: Row, kind: int, item: int, bits: int, first: int, stop: int) -> bool:
    """Likewise. Returns whether the stream was sound."""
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
