"""Numba building blocks for CPU kernels that work on raw addresses.

Kernels compute in int64 throughout, because Numba turns a mix of int64 and uint64 into floats.
So `>>` copies the sign bit, and wants a mask after it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Row = NDArray[np.int64]
_I64 = ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()

# Numba imports more when it first sees an array. Here that is safe from a fork (see lazy.py).
numba.typeof(np.empty(0))

# A part of a kernel: callable from other compiled code only.
part = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
# A part that is merged into its callers, so that their constants and stack buffers reach its loops.
inlined = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, forceinline=True
)


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles on first call, runs without the GIL, and is cached on disk if any folder is writable."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", _nrt=False)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An indexable pointer to `dtype` at an integer address."""
    result = types.CPointer(dtype.dtype)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), build


@intrinsic(prefer_literal=True)
def stack_bytes(_: Any, size: Any) -> Any:
    """The address of `size` bytes, a constant, that live until the calling function returns."""

    def build(_context: Any, builder: Any, _: Any, _args: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
        space.align = 64
        return builder.ptrtoint(space, _I64)

    return types.int64(size), build


@intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """memcpy."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTE_POINTER) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), build


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Atomically adds to the int64 at `address` and returns what it held."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), args[1], "monotonic")

    return types.int64(types.int64, types.int64), build


@intrinsic
def add_32(_: Any, address: Any, amount: Any) -> Any:
    """Atomically adds to the int32 at `address`."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.atomic_rmw("add", builder.inttoptr(args[0], args[1].type.as_pointer()), args[1], "monotonic")

    return types.none(types.int64, types.int32), build


@intrinsic
def fill(_: Any, target: Any, byte: Any, size: Any) -> Any:
    """memset."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTE_POINTER), args[2], args[1])

    return types.none(types.int64, types.uint8, types.int64), build


@intrinsic
def fill_16(_: Any, target: Any, value: Any) -> Any:
    """Stores a float32 16 times, as one vector."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> None:
        kind, lanes = ir.VectorType(ir.FloatType(), 16), ir.VectorType(ir.IntType(32), 16)
        first = builder.insert_element(kind(None), args[1], ir.IntType(32)(0))
        every = builder.shuffle_vector(first, first, lanes(None))
        builder.store(every, builder.inttoptr(args[0], kind.as_pointer()), align=4)

    return types.none(types.int64, types.float32), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts to bring a line into the cache. Any address will do."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTE_POINTER), word(0), word(3), word(1)])

    return types.none(types.int64), build


@intrinsic
def load_64(_: Any, address: Any) -> Any:
    """An int64 from any address."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _I64.as_pointer()), align=1)

    return types.int64(types.int64), build


@intrinsic
def store_64(_: Any, address: Any, value: Any) -> Any:
    def build(_context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], _I64.as_pointer()), align=1)

    return types.none(types.int64, types.int64), build


@intrinsic
def shift_right(_: Any, x: Any, by: Any) -> Any:
    """`x >> by` with zeros coming in."""
    return types.int64(types.int64, types.int64), lambda _context, builder, _, args: builder.lshr(*args)


@intrinsic
def popcount(_: Any, x: Any) -> Any:
    return types.int64(types.int64), lambda _context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def trailing_zeros(_: Any, x: Any) -> Any:
    return types.int64(types.int64), lambda _context, builder, _, args: builder.cttz(
        args[0], cgutils.false_bit
    )


@inlined
def _copy_strided(target: Any, target_stride: int, source: Any, source_stride: int, count: int) -> None:
    for i in range(count):
        target[i * target_stride] = source[i * source_stride]


@part
def move_items(values: int, walk: Row, item: int, first: int, count: int, flat: int, gather: bool) -> None:
    """Copies `count` items from number `first` of a walked tensor (see walk.py) to `flat`, or back."""
    stride, stop = walk[0], first + count
    while first < stop:
        offset, length = first * stride, stop - first
        for dim in range(1, len(walk) - 1, 2):
            passed = first // walk[dim]
            offset += passed * walk[dim + 1]
            length = min(length, (passed + 1) * walk[dim] - first)
        at = (values if len(walk) % 2 else pointer(values, np.int64)[first // walk[-3]]) + offset * item
        to, to_stride, start, start_stride = (flat, 1, at, stride) if gather else (at, stride, flat, 1)
        if stride == 1:
            copy(to, start, length * item)
        elif item == 1:
            _copy_strided(pointer(to, np.uint8), to_stride, pointer(start, np.uint8), start_stride, length)
        elif item == 2:
            _copy_strided(pointer(to, np.uint16), to_stride, pointer(start, np.uint16), start_stride, length)
        else:
            _copy_strided(pointer(to, np.uint32), to_stride, pointer(start, np.uint32), start_stride, length)
        first += length
        flat += length * item


@inlined
def _exchange(a: int, b: int, by: int, low: int) -> tuple[int, int]:
    moved = ((a >> by) ^ b) & low
    return a ^ (moved << by), b ^ moved


@inlined
def transpose(source: int, target: int, columns: int, pitch: int) -> None:
    """Eight rows of bytes to eight planes, or back: bit r of plane k's byte is bit k of row r's.

    `pitch`, the distance of rows and of planes, must be a constant for the loop to be vectorised.
    """
    x, y, n = pointer(source, np.int64), pointer(target, np.int64), pitch // 8
    for j in range(columns >> 3):
        a, b = _exchange(x[j], x[n + j], 1, 0x5555555555555555)
        c, d = _exchange(x[2 * n + j], x[3 * n + j], 1, 0x5555555555555555)
        e, f = _exchange(x[4 * n + j], x[5 * n + j], 1, 0x5555555555555555)
        g, h = _exchange(x[6 * n + j], x[7 * n + j], 1, 0x5555555555555555)
        a, c = _exchange(a, c, 2, 0x3333333333333333)
        b, d = _exchange(b, d, 2, 0x3333333333333333)
        e, g = _exchange(e, g, 2, 0x3333333333333333)
        f, h = _exchange(f, h, 2, 0x3333333333333333)
        y[j], y[4 * n + j] = _exchange(a, e, 4, 0x0F0F0F0F0F0F0F0F)
        y[n + j], y[5 * n + j] = _exchange(b, f, 4, 0x0F0F0F0F0F0F0F0F)
        y[2 * n + j], y[6 * n + j] = _exchange(c, g, 4, 0x0F0F0F0F0F0F0F0F)
        y[3 * n + j], y[7 * n + j] = _exchange(d, h, 4, 0x0F0F0F0F0F0F0F0F)
