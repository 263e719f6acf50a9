"""The Numba kernel that expands every format. It passes over a run of one row at a time, in the cache."""

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import copy, inlined, kernel, part, pointer, stack_bytes
from bitpress._core.host_elements import as_float, narrow, widen
from bitpress.quant.expand.job import INTO_SCALE, INTO_VALUE, THROUGH_OUTPUT, Addresses, Sizes, Variant
from bitpress.quant.host_groups import RUN, RUN_BYTES, first_scale, groups_of, per_group, repeat

BAND = 16  # rows that are scattered together, so that a transposed output is written by cache lines
_BAND_BYTES = BAND * RUN_BYTES


@inlined
def _round_to(values: int, kind: int, count: int, spare: int) -> None:
    narrow(values, kind, count, spare)
    widen(spare, kind, count, values)


@part
def _per_value(
    base: int, kind: int, tiled: bool, index: int, groups: int, count: int, spare: int, target: int
) -> None:
    """As `per_group`, for the group that `index` names for each value."""
    size, named = kind % kinds.WIDTHS // 8, pointer(index, np.uint32)
    for i in range(count):
        group = min(np.int64(named[i]), groups - 1)
        if size == 1:
            place = (group >> 2) * 512 + (group & 3) if tiled else group
            pointer(spare, np.uint8)[i] = pointer(base, np.uint8)[place]
        elif size == 2:
            pointer(spare, np.uint16)[i] = pointer(base, np.uint16)[group]
        else:
            pointer(spare, np.uint32)[i] = pointer(base, np.uint32)[group]
    widen(spare, kind, count, target)


@inlined
def _expand_run(
    at: Addresses, sizes: Sizes, variant: Variant, matrix: int, row: int, column: int, count: int, target: int
) -> None:
    values, few, many = stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES)
    spare, one = stack_bytes(RUN_BYTES), stack_bytes(8)
    x, y, bits = pointer(values, np.float32), pointer(many, np.float32), variant.element % kinds.WIDTHS

    codes = at.codes + matrix * sizes.code_matrix_step + row * sizes.code_row_step + column * bits // 8
    if variant.high_first:
        for i in range((count + 1) >> 1):
            byte = pointer(codes, np.uint8)[i]
            pointer(spare, np.uint8)[i] = byte >> 4 | byte << 4
    widen(spare if variant.high_first else codes, variant.element, count, values)

    first = matrix * sizes.scale_matrix_step + first_scale(
        row, variant.block_rows, sizes.scale_columns, variant.tiled
    )
    group, groups = groups_of(column, count, variant.block_columns)
    index, unsigned = at.group_index + 4 * column, variant.element in (kinds.UINT4, kinds.UINT8)

    if variant.has_zero_points:
        base, kind = at.zero_points + first, kinds.UINT8 if unsigned else kinds.INT8
        if variant.has_group_index:
            _per_value(base, kind, variant.tiled, index, sizes.scale_columns, count, spare, many)
        else:
            per_group(base, kind, variant.tiled, group, groups, spare, few)
            repeat(few, column, count, variant.block_columns, many)
        for i in range(count):
            x[i] -= y[i]
    middle = np.float32(1 << (bits - 1) if unsigned and not variant.has_zero_points else 0)

    base = at.scales + first * (variant.scale % kinds.WIDTHS // 8)
    if variant.has_group_index:
        scales, groups = many, count
        _per_value(base, variant.scale, variant.tiled, index, sizes.scale_columns, count, spare, scales)
    else:
        scales = few
        per_group(base, variant.scale, variant.tiled, group, groups, spare, scales)

    factors, s = pointer(one, np.float32), pointer(scales, np.float32)
    factors[0] = (
        pointer(at.global_scale, np.float32)[matrix * sizes.global_step]
        if at.global_scale
        else as_float(at.global_bits)
    )
    if variant.order == THROUGH_OUTPUT:
        _round_to(one, variant.out, 1, spare)
    factor = factors[0]
    if variant.order in (INTO_SCALE, THROUGH_OUTPUT):
        for i in range(groups):
            s[i] = s[i] / factor if variant.divides else s[i] * factor
    if variant.order == THROUGH_OUTPUT:
        _round_to(scales, variant.out, groups, spare)
    if not variant.has_group_index:
        repeat(few, column, count, variant.block_columns, many)

    last = np.float32(1)
    if variant.order == INTO_VALUE:
        last = last / factor if variant.divides else factor
    for i in range(count):
        x[i] = (x[i] - middle) * y[i] * last
    if variant.has_column_scales:
        for i in range(count):
            x[i] *= pointer(at.column_scales, np.float32)[column + i]
    narrow(values, variant.out, count, target)


@inlined
def _scatter(band: int, rows: int, count: int, size: int, out: int, row_step: int, column_step: int) -> None:
    for i in range(count):
        for r in range(rows):
            target, source = out + (r * row_step + i * column_step) * size, band + r * RUN_BYTES + i * size
            if size == 2:
                copy(target, source, 2)
            else:
                copy(target, source, 4)


@kernel
def expand(at: Addresses, sizes: Sizes, variant: Variant, first: int, stop: int) -> None:
    """Expands bands `first` to `stop`, counted through all matrices."""
    band, size, bands = stack_bytes(_BAND_BYTES), variant.out % kinds.WIDTHS // 8, -(-sizes.rows // BAND)
    direct = sizes.out_column_step == 1
    for number in range(first, stop):
        matrix, top = number // bands, number % bands * BAND
        rows, runs = min(BAND, sizes.rows - top), -(-sizes.columns // RUN)
        out = at.out + (matrix * sizes.out_matrix_step + top * sizes.out_row_step) * size
        for step in range(rows * runs):
            r, column = (step // runs, step % runs * RUN) if direct else (step % rows, step // rows * RUN)
            count, corner = min(RUN, sizes.columns - column), out + column * sizes.out_column_step * size
            target = corner + r * sizes.out_row_step * size if direct else band + r * RUN_BYTES
            _expand_run(at, sizes, variant, matrix, top + r, column, count, target)
            if not direct and r == rows - 1:
                _scatter(band, rows, count, size, corner, sizes.out_row_step, sizes.out_column_step)
