"""The kernel of `index_scores`.

A program takes one token and a span of its keys, KEYS at a time. Keys are the rows of each product and
heads the columns, so the sum over heads stays within a few lanes.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words, let_next_start, pointer, wait_for_previous
from bitpress._core.elements import as_bits, as_float
from bitpress._core.launch import Kernel
from bitpress._core.numbers import load_number
from bitpress.kv import job
from bitpress.kv.kernels import tiles
from bitpress.kv.kernels.pages import find_entry, find_sequence, open_cache


@triton.jit
def scores_kernel(
    addresses: Words,
    sizes: Words,
    cache_sizes: Words,
    QUERY: tl.constexpr,
    WEIGHT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
    HEADS: tl.constexpr,
    MODE: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    queries, weights, lengths, sequences, keys, block_table, out = addresses
    tokens, heads, batch, columns, span, scale_bits = sizes
    WIDTH: tl.constexpr = 128
    IS_FP8: tl.constexpr = LAYOUT == job.FP8 or LAYOUT == job.FP8_SCALED
    DIRECT: tl.constexpr = IS_FP8 and QUERY != kinds.F32 and ARCH >= 89 and MODE > 0
    # Tokens vary fastest, so that those of one sequence find its keys in the cache.
    token, first = (tl.program_id(0) % tokens), (tl.program_id(0) // tokens * span).to(tl.int32)
    wait_for_previous(ARCH)
    let_next_start(ARCH)
    sequence, real = find_sequence(sequences, token, tokens, batch)
    stop = tl.minimum(tl.minimum(tl.load(pointer(lengths, tl.int32) + token), columns), first + span).to(
        tl.int32
    )
    if first < stop:
        head = tl.arange(0, HEADS)
        rows = queries + (token * heads + head) * (WIDTH * (QUERY % kinds.WIDTHS) // 8)
        q = tiles.load_rows(rows, head < heads, WIDTH, QUERY, ARCH)
        weight = load_number(weights, token * heads + head, head < heads, WEIGHT, 0) * as_float(
            scale_bits.to(tl.uint32)
        )
        if DIRECT:  # a power of two brings each head into E4M3's range, and the weight undoes it
            q = q.to(tl.float32)
            power = tl.minimum(tl.maximum(as_bits(tl.max(tl.abs(q), 1)) >> 23, 8), 254) - 7
            q, weight = q * as_float((254 - power) << 23)[:, None], weight * as_float(power << 23)
            high = q.to(tl.float8e4nv)
            low = (q - high.to(tl.float32)).to(tl.float8e4nv)
        cache = open_cache((keys, block_table), cache_sizes, sequence)
        for at in tl.range(first, stop, KEYS, num_stages=STAGES):
            entry = at + tl.arange(0, KEYS)
            found = find_entry(cache, entry, real & (entry < stop), LAYOUT, WIDTH, ROWS, 0)
            if DIRECT:
                k = tl.load(tiles.tile_pointers(found[0], WIDTH, tl.float8e4nv, ALIGN), found[2][:, None])
                if MODE == 1:
                    dots = tl.dot(k, tl.trans(high), tl.dot(k, tl.trans(low)))
                else:
                    dots = tl.dot(k.to(tl.float16), tl.trans(q.to(tl.float16)))
            else:
                k = tiles.decode_entries(
                    tiles.fetch_entries(found, WIDTH, LAYOUT, ALIGN, ARCH),
                    LAYOUT,
                    tiles.operand_kind(QUERY, ARCH),
                    ARCH,
                )
                dots = tiles.product(k, tl.trans(q), None, ARCH)
            score = tl.sum(tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :], 1)
            if DIRECT and LAYOUT == job.FP8_SCALED:
                score *= tl.load(pointer(found[1], tl.float32), found[2])
            place = pointer(out, tl.float32) + token * columns + entry
            tl.store(place, tl.where(found[2], score, float("-inf")), entry < stop)


SCORES = Kernel(scores_kernel, lambda constants: constants[-1], overlaps=True)
