"""The kernels of `sparse_attention`.

A program takes one token, HEADS of its heads, and every `splits`-th tile of KEYS rows. A tile is decoded
once, and serves as keys and as values. Logits are in powers of two.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.access import load, prefetch
from bitpress._core.device import Words, opaque, pointer, wait_for_previous
from bitpress._core.elements import as_bits, as_float
from bitpress._core.floats import operand_kind
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import load_number, store_values
from bitpress.kv.kernels import tiles
from bitpress.kv.kernels.pages import data_bytes, find_entry, find_sequence, open_cache
from bitpress.kv.kernels.pooling import CHANNELS, LOG2_E, finite, load_channels, no_sums

WIDTH = tl.constexpr(512)


@triton.constexpr_function
def _room(heads: int, keys: int, lanes: int) -> int:
    """Bytes of shared memory: the listed rows, then what is handed over."""
    return 16 * lanes + heads * (2 * keys + 16)


@triton.jit
def _find_rows(
    sources: Words,
    key: tl.tensor,
    WINDOW_LAYOUT: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    ENTRY_LAYOUT: tl.constexpr,
    ENTRY_ROWS: tl.constexpr,
    CHOSEN: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Keys from 0 on are entries, or places among the chosen ones. -1 is the window's last row."""
    window, behind, stop, entries, count, indices, visible = sources
    wanted = (key >= 0) & (key < count)
    entry = load(indices + key.to(tl.int64) * 4, wanted, 4, ARCH).to(tl.int32) if CHOSEN else key
    near = find_entry(
        window, stop + key, (key < 0) & (key >= -behind), WINDOW_LAYOUT, WIDTH, WINDOW_ROWS, ARCH
    )
    far = find_entry(entries, entry, wanted & (entry < visible), ENTRY_LAYOUT, WIDTH, ENTRY_ROWS, ARCH)
    return tl.where(key < 0, near[0], far[0]), tl.where(key < 0, near[1], far[1]), near[2] | far[2]


@triton.jit
def _list_rows(table: tl.tensor, found: Words, BYTES: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Puts addresses where all lanes find them, and starts to fetch the rows."""
    data, scales, exists = found
    place = table + tl.arange(0, data.shape[0]) * 16
    for line in tl.static_range(0, BYTES, 128):
        prefetch(data + line, exists, ARCH)
    tl.debug_barrier()
    shared.store(place, tl.where(exists, data, 0), place >= 0, ARCH)
    shared.store(place + 8, scales, place >= 0, ARCH)
    tl.debug_barrier()


@triton.jit
def _hand_over(room: tl.tensor, shares: tl.tensor, kept: tl.tensor, ARCH: tl.constexpr) -> Words:
    """Passes both through shared memory, which hides from Triton that the products form a chain.

    It would give a chain's first product to each group of four warps whole, instead of a part to each.
    """
    row = room + tl.arange(0, shares.shape[0]) * (2 * shares.shape[1] + 16)
    places = row[:, None] + (16 + 2 * tl.arange(0, shares.shape[1]))[None, :]
    shared.write("st.shared.u16", places, shares.to(tl.uint16, bitcast=True).to(tl.uint32), places >= 0)
    shared.store(row, as_bits(kept), row >= 0, ARCH)
    tl.debug_barrier()
    shares = shared.load(places, 16).to(tl.uint16).to(shares.dtype, bitcast=True)
    return shares, as_float(shared.load(row, 32))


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
    KIND: tl.constexpr = operand_kind(QUERY, ARCH)
    wait_for_previous(ARCH)

    sequence, real = find_sequence(sequences, token, tokens, batch)
    position = tl.where(real, tl.load(pointer(positions, tl.int32) + token), -1)
    visible = tl.load(pointer(lengths, tl.int32) + token, lengths != 0, 0x7FFFFFFF)
    q = tiles.load_rows(queries + (token * heads + head) * (WIDTH * ITEM), head < heads, WIDTH, QUERY, ARCH)
    scale = as_float(scale_bits.to(tl.uint32)) * LOG2_E
    sink = tl.where(split == 0, load_number(sinks, head, head < heads, SINK, 0) * LOG2_E, float("-inf"))
    top, weight, total = sink, tl.full((HEADS,), 1, tl.float32), tl.zeros((HEADS, WIDTH), tl.float32)

    behind = tl.minimum(tl.maximum(position, -1).to(tl.int64) + 1, window_size).to(tl.int32)
    count = chosen if CHOSEN else tl.maximum(tl.minimum(visible, chosen), 0)
    count = tl.where(position < 0, 0, count).to(tl.int32)
    near = open_cache((window, window_table), window_sizes, sequence)
    far = open_cache((entries, entry_table), entry_sizes, sequence)
    sources = (near, behind, position + 1, far, count, indices + token * chosen * 4, visible)
    first, step, listed = (-behind & -KEYS) + split * KEYS, splits * KEYS, 0
    for at in tl.range(first, count, step, num_stages=1, disable_licm=True):
        if ARCH > 0:  # each lane looks up one row of the next tiles; Triton would have it look up dozens
            room = shared.granted(_room(HEADS, KEYS, LANES))
            if listed == 0:
                ahead = at + tl.arange(0, LANES) // KEYS * step + tl.arange(0, LANES) % KEYS
                found = _find_rows(
                    sources, ahead, WINDOW_LAYOUT, WINDOW_ROWS, ENTRY_LAYOUT, ENTRY_ROWS, CHOSEN, ARCH
                )
                _list_rows(
                    room, found, min(data_bytes(WINDOW_LAYOUT, WIDTH), data_bytes(ENTRY_LAYOUT, WIDTH)), ARCH
                )
            place, listed = room + (listed + key) * 16, (listed + KEYS) % LANES
            data = shared.read(place, 64, ARCH).to(tl.int64)
            rows = (data, shared.read(place + 8, 64, ARCH).to(tl.int64), data != 0)
        else:
            rows = _find_rows(
                sources, at + key, WINDOW_LAYOUT, WINDOW_ROWS, ENTRY_LAYOUT, ENTRY_ROWS, CHOSEN, ARCH
            )
        if WINDOW_LAYOUT == ENTRY_LAYOUT or at >= 0:
            x = tiles.read_entries(rows, WIDTH, ENTRY_LAYOUT, KIND, ALIGN, ARCH)
        else:
            x = tiles.read_entries(rows, WIDTH, WINDOW_LAYOUT, KIND, ALIGN, ARCH)
        logits = tl.where(rows[2][None, :], tiles.product(q, tl.trans(x), None) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        kept, shares = tl.exp2(top - finite(new_top)), tl.exp2(logits - finite(new_top)[:, None])
        top, weight, shares = new_top, weight * kept + tl.sum(shares, 1), shares.to(q.dtype)
        if HEADS == 64:
            shares, kept = _hand_over(room + 16 * LANES, shares, kept, ARCH)
        total = tiles.product(shares, x, total * kept[:, None])

    head = opaque(band, ARCH) + tl.arange(0, HEADS)  # or the addresses of q would be held until here
    total *= (1 / tl.where(weight == 0, 1.0, weight))[:, None]
    if SPLIT:
        results = scratch + ((token * heads + head) * splits + split) * (WIDTH * ITEM + 32)
        tl.store(pointer(results + WIDTH * ITEM, tl.float32), top + tl.log2(weight), head < heads)
    else:
        results = out + (token * heads + head) * (WIDTH * ITEM)
    tiles.store_rows(results, total, head < heads, QUERY, ARCH)


@triton.jit
def join_kernel(
    addresses: Words, sizes: Words, QUERY: tl.constexpr, SPLITS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """A program takes a head. Each split has left a result and, in 32 more bytes, its weight's log."""
    out, scratch = addresses
    BYTES: tl.constexpr = WIDTH * (QUERY % kinds.WIDTHS) // 8
    head, splits = tl.program_id(0).to(tl.int64), sizes[0]
    rows = scratch + head * splits * (BYTES + 32)
    channel = tl.arange(0, WIDTH // CHANNELS) * (CHANNELS * BYTES // WIDTH)
    wait_for_previous(ARCH)
    results: Words = ()
    top = tl.full(channel.shape, float("-inf"), tl.float32)
    for split in tl.static_range(SPLITS):
        row = rows + tl.minimum(split, splits - 1) * (BYTES + 32)
        log = load_number(row + BYTES, channel * 0, None, kinds.F32, ARCH)
        results += ((load_channels(row + channel, None, QUERY, ARCH), log),)
    for split in tl.static_range(SPLITS):
        top = tl.maximum(top, results[split][1])
    _, weights, totals = no_sums(channel.shape[0])
    for split in tl.static_range(SPLITS):
        x, weight = results[split][0], tl.where(split < splits, tl.exp2(results[split][1] - finite(top)), 0.0)
        totals = (
            totals[0] + weight * x[0],
            totals[1] + weight * x[1],
            totals[2] + weight * x[2],
            totals[3] + weight * x[3],
        )
        weights = (weights[0] + weight,) + weights[1:]
    shrink = 1 / tl.maximum(weights[0], 1.0)
    x = (totals[0] * shrink, totals[1] * shrink, totals[2] * shrink, totals[3] * shrink)
    store_values(out + head * BYTES + channel, x, channel >= 0, QUERY, ARCH)


ATTENTION = Kernel(
    attention_kernel,
    lambda constants: constants[-1],
    overlaps=True,
    shared=lambda constants: _room(*constants[-3:]),
)
JOIN = Kernel(join_kernel, 128, overlaps=True)
