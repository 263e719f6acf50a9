"""The kernels of `sparse_attention`.

A program takes one token, HEADS of its heads, and every `splits`-th tile of KEYS rows. A tile is decoded
once, and serves as keys and as values. Logits are in powers of two.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.access import load, prefetch
from bitpress._core.device import Words, let_next_start, opaque, pointer, wait_for_previous
from bitpress._core.elements import as_float
from bitpress._core.launch import Kernel
from bitpress._core.numbers import load_number
from bitpress.kv.kernels import tiles
from bitpress.kv.kernels.pages import data_bytes, find_entry, find_sequence, open_cache, scale_bytes
from bitpress.kv.kernels.pooling import LOG2_E, finite

WIDTH = tl.constexpr(512)


@triton.jit
def _find_tile(
    near: Words,
    far: Words,
    key: tl.tensor,
    at: tl.tensor,
    WINDOW_LAYOUT: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    ENTRY_LAYOUT: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
    CHOSEN: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """The window's rows count from the last one, by negative numbers. Entries count from 0."""
    key += at
    if at < 0:
        cache, count, stop = near
        found = find_entry(cache, stop + key, key >= -count, WINDOW_LAYOUT, WIDTH, WINDOW_ROWS, ARCH)
    else:
        cache, count, indices, visible = far
        entry = load(indices + key.to(tl.int64) * 4, key < count, 4, ARCH).to(tl.int32) if CHOSEN else key
        found = find_entry(
            cache, entry, (key < count) & (entry < visible), ENTRY_LAYOUT, WIDTH, ENTRY_ROWS, ARCH
        )
    return found


@triton.jit
def _announce(table: tl.tensor, found: Words, LAYOUT: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Lists a tile's addresses for all lanes, or Triton would have each look them up. Starts to fetch it."""
    data, scales, exists = found
    key = tl.arange(0, data.shape[0])
    shared.store(table + key * 16, tl.where(exists, data, 0), key >= 0, ARCH)
    shared.store(table + key * 16 + 8, scales, key >= 0, ARCH)
    for line in tl.static_range(0, data_bytes(LAYOUT, WIDTH), 128):
        prefetch(data + line, exists, ARCH)
    if scale_bytes(LAYOUT, WIDTH):
        prefetch(scales, exists, ARCH)


@triton.jit
def attention_kernel(
    addresses: Words,
    sizes: Words,
    window_sizes: Words,
    entry_sizes: Words,
    QUERY: tl.constexpr,
    SINK: tl.constexpr,
    WINDOW_LAYOUT: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    ENTRY_LAYOUT: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    queries, sinks, positions, sequences, window, window_table, entries, entry_table = addresses[:8]
    indices, lengths, out, scratch = addresses[8:]
    tokens, heads, batch, window_size, chosen, splits, scale_bits = sizes
    ITEM: tl.constexpr = QUERY % kinds.WIDTHS // 8
    bands, splits = tl.cdiv(heads.to(tl.int32), HEADS), splits.to(tl.int32) if SPLIT else 1
    band, split = tl.program_id(0) % bands * HEADS, tl.program_id(0) // bands % splits
    head = band + tl.arange(0, HEADS)
    token, key = (tl.program_id(0) // (bands * splits)).to(tl.int64), tl.arange(0, KEYS)
    KIND: tl.constexpr = tiles.operand_kind(QUERY, ARCH)
    wait_for_previous(ARCH)
    let_next_start(ARCH)

    sequence, real = find_sequence(sequences, token, tokens, batch)
    position = tl.where(real, tl.load(pointer(positions, tl.int32) + token), -1)
    visible = tl.load(pointer(lengths, tl.int32) + token, lengths != 0, 0x7FFFFFFF)
    q = tiles.load_rows(queries + (token * heads + head) * (WIDTH * ITEM), head < heads, WIDTH, QUERY, ARCH)
    scale = as_float(scale_bits.to(tl.uint32)) * LOG2_E
    sink = tl.where(split == 0, load_number(sinks, head, head < heads, SINK, 0) * LOG2_E, float("-inf"))
    top, weight, total = sink, tl.full((HEADS,), 1, tl.float32), tl.zeros((HEADS, WIDTH), tl.float32)

    behind = tl.minimum(tl.maximum(position, -1).to(tl.int64) + 1, window_size).to(tl.int32)
    count = tl.where(position < 0, 0, chosen if CHOSEN else tl.maximum(tl.minimum(visible, chosen), 0)).to(
        tl.int32
    )
    near = (open_cache((window, window_table), window_sizes, sequence), behind, position + 1)
    far = (
        open_cache((entries, entry_table), entry_sizes, sequence),
        count,
        indices + token * chosen * 4,
        visible,
    )
    first, step = (-behind & -KEYS) + split * KEYS, splits * KEYS
    if ARCH > 0:
        tables, side = shared.granted(32 * KEYS), 0
        found = _find_tile(
            near, far, key, first, WINDOW_LAYOUT, WINDOW_ROWS, ENTRY_LAYOUT, ENTRY_ROWS, CHOSEN, ARCH
        )
        _announce(tables, found, ENTRY_LAYOUT, ARCH)
    for at in tl.range(first, count, step, num_stages=1, disable_licm=True):
        if ARCH > 0:
            tl.debug_barrier()
            listed, side = tables + side + key * 16, side ^ (16 * KEYS)
            data = shared.read(listed, 64, ARCH).to(tl.int64)
            tile = (data, shared.read(listed + 8, 64, ARCH).to(tl.int64), data != 0)
        else:
            tile = _find_tile(
                near, far, key, at, WINDOW_LAYOUT, WINDOW_ROWS, ENTRY_LAYOUT, ENTRY_ROWS, CHOSEN, ARCH
            )
        if WINDOW_LAYOUT == ENTRY_LAYOUT:
            fetched = tiles.fetch_entries(tile, WIDTH, ENTRY_LAYOUT, ALIGN, ARCH)
        if ARCH > 0:
            ahead = _find_tile(
                near, far, key, at + step, WINDOW_LAYOUT, WINDOW_ROWS, ENTRY_LAYOUT, ENTRY_ROWS, CHOSEN, ARCH
            )
            _announce(tables + side, ahead, ENTRY_LAYOUT, ARCH)
        if WINDOW_LAYOUT == ENTRY_LAYOUT:
            x = tiles.decode_entries(fetched, ENTRY_LAYOUT, KIND, ARCH)
        elif at < 0:
            x = tiles.decode_entries(
                tiles.fetch_entries(tile, WIDTH, WINDOW_LAYOUT, ALIGN, ARCH), WINDOW_LAYOUT, KIND, ARCH
            )
        else:
            x = tiles.decode_entries(
                tiles.fetch_entries(tile, WIDTH, ENTRY_LAYOUT, ALIGN, ARCH), ENTRY_LAYOUT, KIND, ARCH
            )
        logits = tiles.product(q, tl.trans(x), None, ARCH)
        logits = tl.where(tile[2][None, :], logits * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        kept, shares = tl.exp2(top - finite(new_top)), tl.exp2(logits - finite(new_top)[:, None])
        top, weight = new_top, weight * kept + tl.sum(shares, 1)
        total = tiles.product(shares.to(q.dtype), x, total * kept[:, None], ARCH)

    head = opaque(band, ARCH) + tl.arange(0, HEADS)  # or the addresses of q would be held until here
    if SPLIT:  # for each head and split: the weighted rows, the largest logit, the weight, padding
        rows = scratch + ((token * heads + head) * splits + split) * ((WIDTH + 4) * 4)
        tiles.store_rows(rows, total, head < heads, kinds.F32, ARCH)
        tl.store(pointer(rows, tl.float32) + WIDTH, top, head < heads)
        tl.store(pointer(rows, tl.float32) + WIDTH + 1, weight, head < heads)
    else:
        total *= (1 / tl.where(weight == 0, 1.0, weight))[:, None]
        tiles.store_rows(out + (token * heads + head) * (WIDTH * ITEM), total, head < heads, QUERY, ARCH)


@triton.jit
def join_kernel(
    addresses: Words, sizes: Words, QUERY: tl.constexpr, SPLITS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """A program adds up the splits, at most SPLITS, of one head."""
    out, scratch = addresses
    head, split, splits = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), sizes[0]
    rows = scratch + (head * splits + split) * ((WIDTH + 4) * 4)
    wait_for_previous(ARCH)
    let_next_start(ARCH)
    totals = tiles.load_rows(rows, split < splits, WIDTH, kinds.F32, ARCH)
    top = tl.load(pointer(rows, tl.float32) + WIDTH, split < splits, float("-inf"))
    kept = tl.exp2(top - finite(tl.max(top, 0)))
    weight = tl.sum(tl.load(pointer(rows, tl.float32) + WIDTH + 1, split < splits, 0.0) * kept, 0)
    x = tl.sum(totals * kept[:, None], 0, keep_dims=True) / tl.where(weight == 0, 1.0, weight)
    row = out + head * (WIDTH * (QUERY % kinds.WIDTHS) // 8) + tl.zeros((1,), tl.int64)
    tiles.store_rows(row, x, row != 0, QUERY, ARCH)


ATTENTION = Kernel(
    attention_kernel,
    lambda constants: constants[-1],
    overlaps=True,
    shared=lambda constants: 32 * constants[-2],
)
JOIN = Kernel(join_kernel, 128, overlaps=True)
