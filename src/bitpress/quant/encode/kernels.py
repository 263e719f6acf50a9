"""The Triton kernels that quantize. job.py names their arguments.

ACROSS lanes lie along a row, and each holds HELD units of it in registers. Where a row has one
scale and is longer than that, its rest is read twice: for the peak, and from the cache for the codes.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load, store
from bitpress._core.device import Words, pointer
from bitpress._core.elements import as_bits, as_float, divide_all, from_float, pack, to_float, unpack
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import load_run, store_values
from bitpress._core.warp import most_among
from bitpress.quant import tiles
from bitpress.quant.device_tiles import find_tile
from bitpress.quant.encode import job


@triton.jit
def _load_unit(
    address: tl.tensor, left: tl.tensor, KIND: tl.constexpr, ALIGNED: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """A unit of weights, with zeros after the first `left`."""
    BYTES: tl.constexpr = KIND % kinds.WIDTHS // 8
    if ALIGNED:
        values = unpack(load_run(address, left > 0, job.UNIT * BYTES, ARCH), job.UNIT, KIND)
    else:
        values = ()
        UNIT: tl.constexpr = job.UNIT
        for k in tl.static_range(UNIT):
            values += (to_float(load(address + k * BYTES, left > k, BYTES, ARCH), 0, KIND),)
    return values


@triton.jit
def _peak(values: Words) -> tl.tensor:
    """The bits of the largest magnitude. A NaN's are above those of infinity."""
    peak = tl.abs(values[0])
    for k in tl.static_range(1, len(values)):
        peak = tl.maximum(peak, tl.abs(values[k]), propagate_nan=tl.PropagateNan.ALL)
    return peak.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peak_from(
    weights: tl.tensor,
    left: tl.tensor,
    columns: tl.tensor,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    ALIGNED: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """The peak of a lane's units in a row, from number FIRST on."""
    at, peak = tl.full((), FIRST * STEP, tl.int64), left * 0
    while at < columns:
        address = weights + at * (KIND % kinds.WIDTHS // 8)
        peak = tl.maximum(peak, _peak(_load_unit(address, left - at.to(tl.int32), KIND, ALIGNED, ARCH)))
        at += STEP
    return peak


@triton.jit
def peak_kernel(
    addresses: Words, sizes: Words, SOURCE: tl.constexpr, ALIGNED: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Finds each matrix's peak. It goes backwards, so that the next pass starts on what the cache holds."""
    weights, peaks = addresses
    count, per_matrix = sizes
    BYTES: tl.constexpr = SOURCE % kinds.WIDTHS // 8
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    matrix = program // per_matrix.to(tl.int32)
    first = (program - matrix * per_matrix).to(tl.int64) * tiles.PEAK_TILE
    weights += (matrix.to(tl.int64) * count + first) * BYTES
    left = tl.minimum(count - first, tiles.PEAK_TILE).to(tl.int32)
    values: Words = ()
    UNITS: tl.constexpr = tiles.PEAK_TILE // (tiles.LANES * job.UNIT)
    for k in tl.static_range(UNITS):
        at = (k * tiles.LANES + tl.arange(0, tiles.LANES)) * job.UNIT
        values += _load_unit(weights + at * BYTES, left - at, SOURCE, ALIGNED, ARCH)
    peak, so_far = tl.max(_peak(values), 0), pointer(peaks, tl.int32) + matrix
    if peak > tl.load(so_far):  # even a stale value spares most programs the atomic
        tl.atomic_max(so_far, peak, sem="relaxed")


@triton.jit
def _choose_scale(
    peak: tl.tensor, global_scale: tl.tensor, largest: tl.tensor, ELEMENT: tl.constexpr, SCALE: tl.constexpr
) -> Words:
    """A group's scale as it is stored, and what its weights are divided by."""
    size = as_float(peak)
    if SCALE == kinds.E4M3:
        code = from_float(global_scale * tl.div_rn(size, 6.0), SCALE)
        code = tl.where(code == 0, job.NVFP4_EMPTY_SCALE, code)
        divisor = tl.div_rn(to_float(code, 0, SCALE), global_scale)
    else:
        if SCALE == kinds.E8M0:  # the peak's power of two, rounded up from 1.75, over 4
            code = tl.maximum(((peak + (1 << 21)) >> 23) - 2, 0).to(tl.uint32)
        else:
            TOP: tl.constexpr = 448.0 if ELEMENT == kinds.E4M3 else 7.5 if ELEMENT == kinds.UINT4 else 127.5
            code = from_float(tl.where(peak == 0, 1.0, tl.div_rn(size, TOP)), SCALE)
            # A subnormal scale is so coarse that rounding it down would clip weights.
            MANTISSA: tl.constexpr = 7 if SCALE == kinds.BF16 else 10 if SCALE == kinds.F16 else 23
            code += (code < 1 << MANTISSA).to(tl.uint32)
        code = tl.minimum(code, largest.to(tl.uint32))
        divisor = to_float(code, 0, SCALE)
    return code, divisor


@triton.jit
def _store_codes(
    address: tl.tensor,
    values: Words,
    left: tl.tensor,
    ELEMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if ALIGNED:
        store_values(address, values, left > 0, ELEMENT, ARCH)
    else:
        EACH: tl.constexpr = 8 // (ELEMENT % kinds.WIDTHS)
        words = pack(values, ELEMENT, ARCH)
        for k in tl.static_range(job.UNIT // EACH):
            store(address + k, words[k // 4] >> (k % 4 * 8), left > k * EACH, 1, ARCH)


@triton.jit
def _divide(values: Words, divisor: tl.tensor, SCALE: tl.constexpr, ARCH: tl.constexpr) -> Words:
    if SCALE == kinds.E8M0:  # a power of two up to 2^125, whose reciprocal is exact
        reciprocal = as_float((254 << 23) - (as_bits(divisor) & kinds.INFINITY))
        quotients: Words = ()
        for k in tl.static_range(len(values)):
            quotients += (values[k] * reciprocal,)
    else:
        quotients = divide_all(values, divisor, ARCH)
    return quotients


@triton.jit
def encode_kernel(
    addresses: Words,
    sizes: Words,
    grid: Words,
    SOURCE: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    ACROSS: tl.constexpr,
    HELD: tl.constexpr,
    ALIGNED: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    weights, codes, scales, global_scales, peaks, refusal = addresses
    rows, columns, code_row_step, scale_columns, largest_scale = sizes
    BYTES: tl.constexpr = SOURCE % kinds.WIDTHS // 8
    EACH: tl.constexpr = 8 // (ELEMENT % kinds.WIDTHS)
    SCALE_BYTES: tl.constexpr = SCALE % kinds.WIDTHS // 8
    STEP: tl.constexpr = ACROSS * job.UNIT
    AMONG: tl.constexpr = GROUP // job.UNIT if GROUP else ACROSS  # lanes that share a scale

    matrix, tile_down, tile_across = find_tile(grid[0], grid[1])
    lane = tl.arange(0, tiles.LANES)
    row = tile_down * (tiles.LANES // ACROSS) + lane // ACROSS
    column = tile_across * (HELD * STEP) + lane % ACROSS * job.UNIT
    left = tl.where(row < rows.to(tl.int32), columns.to(tl.int32) - column, 0)
    line = matrix * rows + row
    weights += (line * columns + column) * BYTES
    codes += line * code_row_step + column // EACH
    scales += (line * scale_columns + (column // GROUP if GROUP else 0)) * SCALE_BYTES

    held: Words = ()
    for k in tl.static_range(HELD):
        held += (_load_unit(weights + k * STEP * BYTES, left - k * STEP, SOURCE, ALIGNED, ARCH),)

    global_scale = 1.0
    if SCALE == kinds.E4M3:
        top = as_float(tl.minimum(tl.load(pointer(peaks, tl.int32) + matrix), job.NVFP4_LARGEST_PEAK))
        global_scale = tl.minimum(tl.div_rn(1.0, top) * job.NVFP4_RANGE, job.NVFP4_LARGEST_GLOBAL)
        global_scale = tl.where(top == 0, 1.0, global_scale)
        bits = tl.broadcast_to(as_bits(global_scale), lane.shape)
        store(global_scales + matrix * 4 + lane * 0, bits, (row | column) == 0, 4, ARCH)

    for k in tl.static_range(HELD):
        if GROUP > 0 or k == 0:
            peak = _peak(held[k])
            if GROUP == 0:
                for other in tl.static_range(1, HELD):
                    peak = tl.maximum(peak, _peak(held[other]))
                peak = tl.maximum(peak, _peak_from(weights, left, columns, HELD, STEP, SOURCE, ALIGNED, ARCH))
            peak = most_among(peak, AMONG) if AMONG > 1 else peak
            code, divisor = _choose_scale(peak, global_scale, largest_scale, ELEMENT, SCALE)
            leads = (left > k * STEP) & (lane % AMONG == 0)
            store(scales + k * (ACROSS // AMONG) * SCALE_BYTES, code, leads, SCALE_BYTES, ARCH)
            store(refusal + lane * 0, peak, leads & (peak >= kinds.INFINITY), 4, ARCH)
        quotients = _divide(held[k], divisor, SCALE, ARCH)
        _store_codes(codes + k * STEP // EACH, quotients, left - k * STEP, ELEMENT, ALIGNED, ARCH)

    if GROUP == 0:
        at = tl.full((), HELD * STEP, tl.int64)
        while at < columns:
            rest = left - at.to(tl.int32)
            values = _load_unit(weights + at * BYTES, rest, SOURCE, ALIGNED, ARCH)
            _store_codes(
                codes + at // EACH, _divide(values, divisor, SCALE, ARCH), rest, ELEMENT, ALIGNED, ARCH
            )
            at += STEP


PEAK = Kernel(peak_kernel, tiles.LANES)
ENCODE = Kernel(encode_kernel, tiles.LANES)
