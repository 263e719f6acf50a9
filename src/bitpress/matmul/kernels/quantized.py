"""The fused kernel for quantized weights, which reads them as `QuantizedTensor` has them.

A program takes TILES tiles. In a step, a lane takes 16 bytes of codes from one row of each, and the same
columns of x, so x is read once for all tiles. Columns go in octets, which have one scale.

With PAIRED, 4-bit codes become pairs of KIND, columns k and k + 4 at once, and any global scale multiplies
the sums. Otherwise each weight goes through float32, as in an expansion.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, pairs
from bitpress._core.access import load, load_words, prefetch
from bitpress._core.device import Words, let_next_start, pick_bytes, wait_for_previous
from bitpress._core.elements import pack, to_float, unpack, unpack_bytes, unpack_e4m3
from bitpress._core.launch import Kernel
from bitpress.matmul import job
from bitpress.matmul.kernels import sums
from bitpress.quant.device_scales import block_of, read_global_scale, scale_column, scale_row


@triton.jit
def _load_16(
    address: tl.tensor, left: tl.tensor, wanted: tl.tensor, UNIT: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """16 bytes, UNIT at a time, with zeros after the first `left`. `wanted` may be None if some are left."""
    if UNIT == 16:
        words = load_words(address, None if wanted is None else wanted & (left > 0), 4, ARCH)
    else:
        words = ()
        for first in tl.static_range(0, 16, 4):
            word = tl.zeros(left.shape, tl.uint32)
            for k in tl.static_range(first, first + 4, UNIT):
                inside = left > k if wanted is None else wanted & (left > k)
                word |= load(address + k, inside, UNIT, ARCH) << (k % 4 * 8)
            words += (word,)
    return words


@triton.jit
def _add_octet(
    total: Words, w: Words, TILE: tl.constexpr, x: Words, KIND: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """For one tile of `w`, and the next if there is one."""
    below = w[min(TILE + 1, len(w) - 1)]
    total = pairs.add_products(total, (w[TILE][:2] + below[:2])[: len(total)], x[:2], KIND, ARCH)
    return pairs.add_products(total, (w[TILE][2:] + below[2:])[: len(total)], x[2:], KIND, ARCH)


@triton.jit
def _in_pair_order(x: Words, HIGH_FIRST: tl.constexpr, ARCH: tl.constexpr) -> Words:
    out: Words = ()
    for k in tl.static_range(4):
        out += (pick_bytes(x[k // 2], x[k // 2 + 2], 0x7632 if k % 2 != HIGH_FIRST else 0x5410, ARCH),)
    return out


@triton.constexpr_function
def _lift(kind: int) -> float:
    """As much of an E2M1 pair's missing factor as fits in any E4M3 scale. The sums take the rest."""
    return 2.0**118 if kind == kinds.BF16 else 2.0**7


@triton.jit
def _decode_octet(
    words: Words,
    OCTET: tl.constexpr,
    scale: Words,
    factor: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    PAIRED: tl.constexpr,
    KIND: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Four pairs of weights. `scale` is its bits and, if there is one, the zero point's."""
    BITS: tl.constexpr = ELEMENT % kinds.WIDTHS
    value = unpack_e4m3(scale[:1], ARCH)[0] if SCALE == kinds.E4M3 else to_float(scale[0], 0, SCALE)
    out: Words = ()
    if PAIRED:
        value *= _lift(KIND) if SCALE == kinds.E4M3 else 1.0
        both = scale[0] * 0x10001 if SCALE == KIND else pairs.twice(value, KIND, ARCH)
        for k in tl.static_range(4):
            if ELEMENT == kinds.E2M1:
                pair = pairs.e2m1_pair(words[OCTET], k, SCALE != kinds.E4M3, KIND, ARCH)
            else:
                pair = pairs.uint4_pair(words[OCTET], k, scale[1] if len(scale) > 1 else None, KIND, ARCH)
            out += (pairs.multiply(pair, both, KIND, ARCH),)
    else:
        MIDDLE: tl.constexpr = 1 << (BITS - 1) if ELEMENT == kinds.UINT4 or ELEMENT == kinds.UINT8 else 0
        zero = to_float(scale[1], 0, kinds.UINT8 if MIDDLE else kinds.INT8) if len(scale) > 1 else MIDDLE
        own = (words[OCTET],) if BITS == 4 else (words[2 * OCTET], words[2 * OCTET + 1])
        if ELEMENT == kinds.INT8 or ELEMENT == kinds.UINT8:
            codes = unpack_bytes(own, zero, ELEMENT, ARCH)
        else:
            codes = unpack_e4m3(own, ARCH) if ELEMENT == kinds.E4M3 else unpack(own, 8, ELEMENT)
        for k in tl.static_range(8):
            code = codes[k ^ HIGH_FIRST]
            out += ((code - zero if ELEMENT == kinds.UINT4 else code) * (value * factor),)
        out = pack(out, KIND, ARCH)
    return out


@triton.jit
def _load_scales(
    weight: Words,
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILED: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """For each tile, what `_decode_octet` takes for GROUPS groups of WIDTH columns."""
    scales, zero_points, across = weight[1], weight[2], weight[6]
    BYTES: tl.constexpr = SCALE % kinds.WIDTHS // 8
    ADJACENT: tl.constexpr = ALIGNED and BYTES == 1 and GROUPS == 2 and BLOCK_COLUMNS == WIDTH
    out: Words = ()
    for k in tl.static_range(GROUPS):
        group = scale_column(block_of(tl.minimum(column + k * WIDTH, columns - 1), BLOCK_COLUMNS), TILED)
        some: Words = ()
        for t in tl.static_range(TILES):
            if t == 0 or TILED or BLOCK_ROWS != 1:
                place = scale_row(block_of(row + 8 * t, BLOCK_ROWS), across, TILED) + group
                address = scales + place * BYTES
            else:  # from the last tile's, or each tile's address would take registers
                place, address = place + 8 * across, address + 8 * BYTES * across
            bits = out[0][t][0] >> 8 if ADJACENT and k == 1 else load(address, None, BYTES << ADJACENT, ARCH)
            some += ((bits, load(zero_points + place, None, 1, ARCH)) if HAS_ZERO_POINTS else (bits,),)
        out += (some,)
    return out


@triton.jit
def _load_step(
    weight: Words, origin: Words, byte: tl.tensor, STORED: tl.constexpr, SHAPE: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """A lane's codes at `byte` of each tile, their scales, and x for each octet and eight rows.

    Lanes past the end read its last codes again, and zeros for x.
    """
    codes, row, length, columns, x, x_step, x_rows_left = origin
    OCTETS: tl.constexpr = SHAPE[0]
    ALIGNED: tl.constexpr = SHAPE[2]
    X_GROUPS: tl.constexpr = SHAPE[4]
    inside = tl.minimum(byte, (length - 1) & -16)
    words, inputs, address = (), (), codes + inside
    for _k in tl.static_range(SHAPE[3]):
        words += (_load_16(address, length - inside, None, 16 if ALIGNED else 1, ARCH),)
        address += 8 * weight[5]
    found = _load_scales(weight, row, inside * (OCTETS // 2), columns, STORED[0], STORED[1], STORED[2], STORED[3], STORED[4], SHAPE[1], 8 * OCTETS // SHAPE[1], ALIGNED, SHAPE[3], ARCH)
    for k in tl.static_range(OCTETS * X_GROUPS):
        at, x_row = byte * OCTETS + k // X_GROUPS * 16, k % X_GROUPS * 8
        source = x + x_row * 2 * x_step + at
        inputs += (_load_16(source, 2 * columns - at, x_row < x_rows_left, 16 if ALIGNED else 2, ARCH),)
    return words, found, inputs


@triton.jit
def quantized_kernel(
    addresses: Words,
    sizes: Words,
    weight: Words,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    TILED: tl.constexpr,
    HAS_GLOBAL: tl.constexpr,
    DIVIDES: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    PAIRED: tl.constexpr,
    GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    REGISTERS: tl.constexpr,
    X_ROWS: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """GROUPS is the scales that 16 bytes of codes need. ALIGNED says that rows are whole such units."""
    codes, scales, _, global_scale, global_bits, code_row_step, scale_columns = weight
    count, x_step, rows, columns, _, batches = sizes
    BITS: tl.constexpr = ELEMENT % kinds.WIDTHS
    OCTETS: tl.constexpr = 16 // BITS
    STEP: tl.constexpr = 64 * WARPS  # bytes of a row
    SLOT: tl.constexpr = X_ROWS // 8 * WARPS * job.PART
    X_GROUPS: tl.constexpr = X_ROWS // 8

    lane, rows, columns, batches = (
        tl.arange(0, 32 * WARPS),
        rows.to(tl.int32),
        columns.to(tl.int32),
        batches.to(tl.int32),
    )
    quad, own_byte, length = lane // 4 % 8, lane // 32 * 64 + lane % 4 * 16, tl.cdiv(columns, 8 // BITS)
    first_x, own = tl.program_id(0) % batches * X_ROWS, tl.program_id(0) // batches * (8 * TILES)
    # The last program moves back, so that no load needs a mask.
    first = tl.maximum(tl.minimum(own, rows - 8 * TILES), 0)
    row = tl.minimum(first + quad, rows - 1)

    # Each lane asks for one cache line of the codes of a step to come, also while the last kernel runs.
    let_next_start(ARCH)
    line_row, line_byte = lane // (STEP // 128), lane % (STEP // 128) * 128
    lines = codes + (first + line_row).to(tl.int64) * code_row_step + line_byte
    line_end = tl.where(line_row < tl.minimum(rows, 8 * TILES), length - line_byte, 0)
    for k in tl.static_range(AHEAD):
        prefetch(lines + k * STEP, line_end > k * STEP, ARCH)
    if AHEAD > 0 and BLOCK_ROWS == 1 and not TILED:
        row_bytes = scale_columns.to(tl.int32) * (SCALE % kinds.WIDTHS // 8)
        for k in tl.static_range(2):
            at = (lane + k * 32 * WARPS) * 128
            prefetch(
                scales + first.to(tl.int64) * row_bytes + at,
                at < tl.minimum(rows, 8 * TILES) * row_bytes,
                ARCH,
            )
    wait_for_previous(ARCH)

    factor = 1.0
    if HAS_GLOBAL:
        factor = read_global_scale(global_scale, 0, global_bits)
        factor = tl.div_rn(1.0, factor) if DIVIDES else factor
    x = addresses[0] + (first_x + quad) * x_step * 2, x_step, count.to(tl.int32) - first_x - quad
    origin = (codes + row.to(tl.int64) * code_row_step, row, length, columns) + x
    STORED: tl.constexpr = SCALE, BLOCK_ROWS, BLOCK_COLUMNS, TILED, HAS_ZERO_POINTS
    SHAPE: tl.constexpr = OCTETS, GROUPS, ALIGNED, TILES, X_GROUPS
    totals: Words = ()  # for each two tiles and eight rows of x
    for t in tl.static_range(0, TILES, 2):
        for _k in tl.static_range(X_GROUPS):
            totals += (sums.zeros(lane, 8 * min(TILES - t, 2)),)

    if EARLY:
        early = _load_step(weight, origin, own_byte, STORED, SHAPE, ARCH)
    for start in tl.range(0, length, STEP, num_stages=1):
        if EARLY:
            words, found, inputs = early
            if start + STEP < length:  # the branch also keeps the compiler from delaying these loads
                early = _load_step(weight, origin, start + STEP + own_byte, STORED, SHAPE, ARCH)
        else:
            words, found, inputs = _load_step(weight, origin, start + own_byte, STORED, SHAPE, ARCH)
        if AHEAD > 0:
            prefetch(lines + (start + AHEAD * STEP), start + AHEAD * STEP < line_end, ARCH)

        for o in tl.static_range(OCTETS):
            w: Words = ()
            for t in tl.static_range(TILES):
                scale = found[o * GROUPS // OCTETS][t]
                w += (
                    _decode_octet(words[t], o, scale, factor, ELEMENT, SCALE, HIGH_FIRST, PAIRED, KIND, ARCH),
                )
            updated: Words = ()
            for k in tl.static_range(len(totals)):
                some = inputs[o * X_GROUPS + k % X_GROUPS]
                some = _in_pair_order(some, HIGH_FIRST, ARCH) if PAIRED else some
                updated += (_add_octet(totals[k], w, k // X_GROUPS * 2, some, KIND, ARCH),)
            totals = updated

    room = sums.find_room(addresses[3], lane, TILES * SLOT, ARCH)
    for t in tl.static_range(TILES):
        total: Words = ()
        for k in tl.static_range(X_GROUPS):
            total += totals[t // 2 * X_GROUPS + k][2:] if t % 2 else totals[t // 2 * X_GROUPS + k][:2]
        sums.put(room + t * SLOT, total, lane >= 0, ARCH)
    if PAIRED and SCALE == kinds.E4M3:
        factor *= pairs.e2m1_factor(KIND) / _lift(KIND)
    places = first_x, first, own, 1, 1
    sums.finish(
        addresses, sizes, room, TILES, places, factor if PAIRED else 1.0, KIND, True, X_ROWS, WARPS, ARCH
    )


KERNEL = Kernel(
    quantized_kernel,
    lambda constants: 32 * constants[-1],
    overlaps=True,
    registers=lambda constants: constants[-4],
    shared=lambda constants: constants[-2] * job.slot_bytes(constants[-3], constants[-1]),
)
