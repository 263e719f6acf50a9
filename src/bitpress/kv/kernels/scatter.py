"""The kernel of `compressor_postprocess_scatter`. A team of lanes takes a row."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load
from bitpress._core.device import Words, let_next_start, wait_for_previous
from bitpress._core.elements import as_float
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import store_values
from bitpress._core.warp import sum_among
from bitpress.kv.kernels import entries
from bitpress.kv.kernels.pages import data_bytes, find_entry, open_cache, scale_bytes
from bitpress.kv.kernels.pooling import CHANNELS, load_channels


@triton.jit
def _find_sequence(
    offsets: tl.tensor, batch: tl.tensor, step: tl.tensor, row: tl.tensor, ARCH: tl.constexpr
) -> tl.tensor:
    """How many of offsets 1 to `batch` are at most `row`. A warp tries 32 at once, `step` apart."""
    lane, sequence = tl.arange(0, row.shape[0]) % 32, row * 0
    while step > 0:
        tried = sequence + (lane + 1) * step
        offset = load(offsets + tried.to(tl.int64) * 4, tried <= batch, 4, ARCH).to(tl.int32)
        sequence += sum_among(((tried <= batch) & (offset <= row)).to(tl.int32), 32) * step
        step >>= 5
    return sequence


@triton.jit
def scatter_kernel(
    addresses: Words,
    sizes: Words,
    cache_sizes: Words,
    INPUT: tl.constexpr,
    GAIN: tl.constexpr,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ROPE: tl.constexpr,
    HADAMARD: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    kv_comp, rms_weight, cos_sin, position_ids, num_outputs, cu_kv_comp, start_pos = addresses[:7]
    block_offsets, mask, kv_cache, kv_out, quant_output, scale_output = addresses[7:]
    rows, row_step, out_step, eps_bits, positions, batch, search_step = sizes
    TEAM: tl.constexpr = WIDTH // CHANNELS
    ITEM: tl.constexpr = INPUT % kinds.WIDTHS // 8
    lane = tl.arange(0, LANES)
    row, column = tl.program_id(0) * (LANES // TEAM) + lane // TEAM, lane % TEAM * CHANNELS
    inside, wide = row < rows, row.to(tl.int64)
    wait_for_previous(ARCH)
    let_next_start(ARCH)

    x = load_channels(kv_comp + wide * row_step + column * ITEM, inside, INPUT, ARCH)
    gains = load_channels(rms_weight + column * (GAIN % kinds.WIDTHS // 8), None, GAIN, ARCH)
    position, unmasked = load(position_ids + wide * 4, inside, 4, ARCH), load(mask + wide, inside, 1, ARCH)
    b = _find_sequence(cu_kv_comp, batch.to(tl.int32), search_step.to(tl.int32), row, ARCH)
    inside = (unmasked != 0) & (position < positions) & (b < batch)
    number = row - load(cu_kv_comp + b * 4, inside & (batch > 1), 4, ARCH).to(tl.int32)
    count = load(num_outputs + b * 4, inside, 4, ARCH).to(tl.int32)
    start = load(start_pos + b * 4, inside, 4, ARCH).to(tl.int32)
    turns = entries.load_turns(cos_sin, position, column, inside, WIDTH, ROPE, ARCH)
    cache = open_cache((kv_cache, block_offsets), cache_sizes, b)
    inside &= (number >= 0) & (number < count) & (start >= 0)
    data, scales, inside = find_entry(cache, start + number, inside, LAYOUT, WIDTH, ROWS, ARCH)

    x = entries.transform(x, gains, as_float(eps_bits.to(tl.uint32)), turns, column, WIDTH, HADAMARD)
    codes, scale = entries.quantize(x, LAYOUT, ARCH)
    entries.store_data(data, x, codes, column, inside, LAYOUT, ARCH)
    entries.store_scales(scales, scale, column, inside, LAYOUT, ARCH)
    if kv_out != 0:
        store_values(kv_out + wide * out_step + column * ITEM, x, inside, INPUT, ARCH)
    if quant_output != 0:
        entries.store_data(
            quant_output + wide * data_bytes(LAYOUT, WIDTH), x, codes, column, inside, LAYOUT, ARCH
        )
    if scale_output != 0:
        entries.store_scales(
            scale_output + wide * scale_bytes(LAYOUT, WIDTH), scale, column, inside, LAYOUT, ARCH
        )


SCATTER = Kernel(scatter_kernel, lambda constants: constants[-1], overlaps=True)
