"""The Triton kernel that expands every format. job.py names its arguments.

A lane takes UNIT neighbouring codes from each of DEPTH rows, and ACROSS lanes lie along a row. A UNIT
is 16 bytes of output, or one value where nothing is aligned. With TURNED, the output runs down the
columns: DEPTH is those 16 bytes, and a lane transposes its values by storing them column by column.
With a group index each value has a scale of its own; TABLE of them for each row wait in shared memory.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.access import load
from bitpress._core.device import Words, wait_for_previous
from bitpress._core.elements import rounded, to_float
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import load_number, load_run, store_values
from bitpress.quant import tiles
from bitpress.quant.device_scales import block_of, read_global_scale, scale_column, scale_row
from bitpress.quant.device_tiles import find_tile
from bitpress.quant.expand import job


@triton.jit
def _share_scales(
    sources: Words,
    scale_rows: Words,
    HAS_ZERO_POINTS: tl.constexpr,
    ACROSS: tl.constexpr,
    TABLE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """The address of a table of this lane's rows: a 16-bit scale above a zero point for each group."""
    scales, zero_points, scale_columns = sources
    lane = tl.arange(0, tiles.LANES)
    entries: Words = ()
    table = shared.allocate(tiles.LANES // ACROSS * len(scale_rows) * TABLE * 4)
    table += lane // ACROSS * (len(scale_rows) * TABLE * 4)
    for at in tl.static_range(0, len(scale_rows) * TABLE, ACROSS):
        group = at % TABLE + lane % ACROSS
        place, inside = scale_rows[at // TABLE] + group, group < scale_columns.to(tl.int32)
        entry = load(scales + place * 2, inside, 2, ARCH) << 16
        entries += (entry | load(zero_points + place, inside, 1, ARCH) if HAS_ZERO_POINTS else entry,)
    for k in tl.static_range(len(entries)):
        shared.store(table + (k * ACROSS + lane % ACROSS) * 4, entries[k], lane >= 0, ARCH)
    tl.debug_barrier()
    return table


@triton.jit
def expand_kernel(
    addresses: Words,
    sizes: Words,
    grid: Words,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    TILED: tl.constexpr,
    ORDER: tl.constexpr,
    DIVIDES: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    HAS_GROUP_INDEX: tl.constexpr,
    HAS_COLUMN_SCALES: tl.constexpr,
    UNIT: tl.constexpr,
    DEPTH: tl.constexpr,
    ACROSS: tl.constexpr,
    TURNED: tl.constexpr,
    TABLE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    out, codes, scales, zero_points, group_index, column_scales, global_scale, global_bits = addresses
    rows, columns, code_matrix_step, code_row_step, scale_matrix_step = sizes[:5]
    scale_columns, global_step, out_matrix_step, out_row_step, out_column_step = sizes[5:]
    BITS: tl.constexpr = ELEMENT % kinds.WIDTHS
    OUT_BYTES: tl.constexpr = OUT % kinds.WIDTHS // 8
    DOWN: tl.constexpr = tiles.LANES // ACROSS
    GROUPS: tl.constexpr = UNIT if HAS_GROUP_INDEX else 1  # scales that a unit needs
    MIDDLE: tl.constexpr = 1 << (BITS - 1) if ELEMENT == kinds.UINT4 or ELEMENT == kinds.UINT8 else 0
    ZERO: tl.constexpr = kinds.UINT8 if MIDDLE else kinds.INT8

    matrix, tile_down, tile_across = find_tile(grid[0], grid[1])
    lane = tl.arange(0, tiles.LANES)
    row = (tile_down * DOWN + (lane % DOWN if TURNED else lane // ACROSS)) * DEPTH
    column = (tile_across * ACROSS + (lane // DOWN if TURNED else lane % ACROSS)) * UNIT
    in_row = column < columns.to(tl.int32)

    # The next kernel is not let start early: some read their weights before they wait.
    wait_for_previous(ARCH)
    if HAS_GROUP_INDEX:
        named = load_run(group_index + column.to(tl.int64) * 4, in_row, UNIT * 4, ARCH)
    groups: Words = ()
    for k in tl.static_range(GROUPS):
        if HAS_GROUP_INDEX:  # checked when the tensor was made, but it may have been written to since
            group = tl.minimum(named[k], (scale_columns - 1).to(tl.uint32))
        else:
            group = block_of(tl.where(in_row, column, 0), BLOCK_COLUMNS)
        groups += (scale_column(group, TILED),)

    # All codes are asked for before the first is used.
    inside: Words = ()
    words: Words = ()
    codes += matrix * code_matrix_step + row.to(tl.int64) * code_row_step + column // (8 // BITS)
    for r in tl.static_range(DEPTH):
        inside += (in_row & (row + r < rows.to(tl.int32)),)
        words += (load_run(codes + r * code_row_step, inside[r], (UNIT * BITS + 7) // 8, ARCH),)

    # Lanes past an edge read scales from inside it, which is cheaper than not to read.
    scale_rows: Words = ()
    for r in tl.static_range(DEPTH):
        down = block_of(tl.minimum(row + r, rows.to(tl.int32) - 1), BLOCK_ROWS)
        scale_rows += (matrix * scale_matrix_step + scale_row(down, scale_columns, TILED),)
    multipliers: Words = ()
    zeros: Words = ()
    if TABLE > 0 and ARCH > 0:
        sources = (scales, zero_points, scale_columns)
        table = _share_scales(sources, scale_rows, HAS_ZERO_POINTS, ACROSS, TABLE, ARCH)
        for r in tl.static_range(DEPTH):
            for k in tl.static_range(GROUPS):
                entry = shared.load(table + (r * TABLE + groups[k].to(tl.int32)) * 4, 32)
                multipliers += (to_float(entry, 16, SCALE),)
                zeros += (to_float(entry, 0, ZERO),)
    else:
        for r in tl.static_range(DEPTH):
            own_scales = scales + scale_rows[r] * (SCALE % kinds.WIDTHS // 8)
            for k in tl.static_range(GROUPS):
                multipliers += (load_number(own_scales, groups[k], None, SCALE, ARCH),)
                if HAS_ZERO_POINTS:
                    zeros += (load_number(zero_points + scale_rows[r], groups[k], None, ZERO, ARCH),)

    if ORDER != job.NO_GLOBAL:
        factor = read_global_scale(global_scale, matrix * global_step * 4, global_bits)
        if ORDER == job.INTO_VALUE and DIVIDES:
            factor = tl.div_rn(1.0, factor)
        elif ORDER == job.THROUGH_OUTPUT:
            factor = rounded(factor, OUT)

    by_column: Words = ()
    for k in tl.static_range(UNIT if HAS_COLUMN_SCALES else 0):
        by_column += (load_number(column_scales, column + k, in_row, kinds.F32, ARCH),)

    out += (matrix * out_matrix_step + row.to(tl.int64) * out_row_step + column * out_column_step) * OUT_BYTES
    rows_held: Words = ()
    for r in tl.static_range(DEPTH):
        values: Words = ()
        for k in tl.static_range(UNIT):
            if k < GROUPS:
                scale = multipliers[r * GROUPS + k]
                if ORDER == job.INTO_SCALE or ORDER == job.THROUGH_OUTPUT:
                    scale = tl.div_rn(scale, factor) if DIVIDES else scale * factor
                if ORDER == job.THROUGH_OUTPUT:
                    scale = rounded(scale, OUT)
            if UNIT == 1 and BITS == 4:
                x = to_float(words[r][0] >> (((column & 1) ^ HIGH_FIRST) * 4).to(tl.uint32), 0, ELEMENT)
            else:
                x = to_float(words[r][k * BITS // 32], (k ^ HIGH_FIRST) * BITS % 32, ELEMENT)
            if HAS_ZERO_POINTS:
                x -= zeros[r * GROUPS + k % GROUPS]
            elif MIDDLE:
                x -= MIDDLE
            x *= scale
            if ORDER == job.INTO_VALUE:
                x *= factor
            if HAS_COLUMN_SCALES:
                x *= by_column[k]
            values += (x,)
        if TURNED:
            rows_held += (values,)
        else:
            store_values(out + r * OUT_BYTES * out_row_step, values, inside[r], OUT, ARCH)

    for k in tl.static_range(UNIT if TURNED else 0):
        turned: Words = ()
        for r in tl.static_range(DEPTH):
            turned += (rows_held[r][k],)
        store_values(out + k * OUT_BYTES * out_column_step, turned, inside[0], OUT, ARCH)


EXPAND = Kernel(expand_kernel, tiles.LANES, overlaps=True)
