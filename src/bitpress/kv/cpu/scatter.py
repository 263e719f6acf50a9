"""The kernel of `compressor_postprocess_scatter`."""

import numpy as np

from bitpress._core.host import copy, kernel, pointer, stack_bytes
from bitpress._core.host_elements import narrow, widen
from bitpress._core.threads import spread
from bitpress.kv.cpu.entries import ROW_BYTES, encode, transform
from bitpress.kv.cpu.pages import Sizes, find_entry, int_at

_GRAIN = 1 << 19  # values that are worth a thread


@kernel
def _scatter(at: Sizes, sizes: Sizes, cache: Sizes, first: int, stop: int) -> None:
    kv_comp, rms_weight, cos_sin, position_ids, num_outputs, cu_kv_comp, start_pos = at[:7]
    table, mask, kv_cache, kv_out, quant_output, scale_output = at[7:]
    rows, row_step, out_step, eps_bits, positions, batch, kind, gain_kind, rope, mix = sizes
    layout, width, _, data_bytes, scale_bytes = cache[4:]
    x, gains = stack_bytes(ROW_BYTES), stack_bytes(ROW_BYTES)
    widen(rms_weight, gain_kind, width, gains)
    for b in range(batch):
        begin, end = (int_at(cu_kv_comp, b), int_at(cu_kv_comp, b + 1)) if batch > 1 else (0, rows)
        start = int_at(start_pos, b)
        for row in range(max(begin, first), min(begin + int_at(num_outputs, b), end, stop)):
            position = int_at(position_ids, row)
            data, scales = find_entry(kv_cache, table, cache, b, start + row - begin)
            if not (data and start >= 0 and pointer(mask, np.uint8)[row] and 0 <= position < positions):
                continue
            widen(kv_comp + row * row_step, kind, width, x)
            transform(x, width, gains, eps_bits, cos_sin + 4 * rope * position, rope, mix)
            if kv_out:
                narrow(x, kind, width, kv_out + row * out_step)
            encode(x, layout, width, data, scales)
            if quant_output:
                copy(quant_output + row * data_bytes, data, data_bytes)
            if scale_output:
                copy(scale_output + row * scale_bytes, scales, scale_bytes)


def scatter(at: Sizes, sizes: tuple[Sizes, ...], owners: object) -> None:
    rows, width = sizes[0][0], sizes[1][5]
    spread(lambda first, stop: _scatter(at, *sizes, first, stop), rows, _GRAIN // width, owners)
