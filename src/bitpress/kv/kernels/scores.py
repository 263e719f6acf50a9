"""The kernel of `index_scores`.

A program takes one token and a span of its keys, KEYS at a time. Keys are the rows of each product and
heads the columns, so the sum over heads stays within a few lanes.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import prefetch
from bitpress._core.device import Words, let_next_start, pointer, wait_for_previous
from bitpress._core.elements import as_bits, as_float
from bitpress._core.floats import operand_kind
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import load_number
from bitpress.kv.kernels import tiles
from bitpress.kv.kernels.pages import find_entry, find_sequence, open_cache, scale_bytes

WIDTH = tl.constexpr(128)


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
    IN_E4M3: tl.constexpr,
    KEYS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    queries, weights, lengths, sequences, keys, block_table, out = addresses
    tokens, heads, batch, columns, span, scale_bits = sizes
    # Tokens vary fastest, so that those of one sequence find its keys in the cache.
    token, first = (tl.program_id(0) % tokens), (tl.program_id(0) // tokens * span).to(tl.int32)
    wait_for_previous(ARCH)
    let_next_start(ARCH)
    sequence, real = find_sequence(sequences, token, tokens, batch)
    length = tl.load(pointer(lengths, tl.int32) + token)
    stop = tl.minimum(tl.minimum(length, columns), first + span).to(tl.int32)
    if first < stop:
        head = tl.arange(0, HEADS)
        rows = queries + (token * heads + head) * (WIDTH * (QUERY % kinds.WIDTHS) // 8)
        q = tiles.load_rows(rows, head < heads, WIDTH, QUERY, ARCH)
        weight = load_number(weights, token * heads + head, head < heads, WEIGHT, 0)
        weight *= as_float(scale_bits.to(tl.uint32))
        cache = open_cache((keys, block_table), cache_sizes, sequence)
        if ARCH > 0:  # the first keys are on their way while the query is prepared
            early = first + tl.arange(0, KEYS)
            data, scales, exists = find_entry(cache, early, real & (early < stop), LAYOUT, WIDTH, ROWS, ARCH)
            prefetch(data, exists, ARCH)
            prefetch(scales, exists & (scale_bytes(LAYOUT, WIDTH) > 0), ARCH)
        if IN_E4M3:  # a power of two brings each head into its range, where two terms hold bf16's eight bits
            q = q.to(tl.float32)
            power = tl.minimum(tl.maximum(as_bits(tl.max(tl.abs(q), 1)) >> 23, 8), 254) - 7
            q, weight = q * as_float((254 - power) << 23)[:, None], weight * as_float(power << 23)
            high = q.to(tl.float8e4nv)
            low = (q - high.to(tl.float32)).to(tl.float8e4nv)
        for at in tl.range(first, stop, KEYS, num_stages=1):
            entry = at + tl.arange(0, KEYS)
            found = find_entry(cache, entry, real & (entry < stop), LAYOUT, WIDTH, ROWS, 0)
            if IN_E4M3:
                k, scale = tiles.read_as_e4m3(found, LAYOUT, ALIGN, ARCH)
                dots = tl.dot(k, tl.trans(high), tl.dot(k, tl.trans(low)))
                twice_relu = dots + tl.abs(dots)  # quicker than a maximum, and these are never infinite
            else:
                k = tiles.read_entries(found, WIDTH, LAYOUT, operand_kind(QUERY, ARCH), ALIGN, ARCH)
                dots = tiles.product(k, tl.trans(q), None)
                twice_relu, scale = tl.where(dots < 0, 0.0, dots * 2), 1.0
            terms = twice_relu * weight[None, :]
            if QUERY == kinds.F32:
                # With one head a lane, a product fused into the sum would round unlike its neighbour's.
                terms = tl.fma(twice_relu, weight[None, :], 0.0)
            score = tl.sum(terms, 1) * (scale * 0.5)
            place = pointer(out, tl.float32) + token * columns + entry
            tl.store(place, tl.where(found[2], score, float("-inf")), entry < stop)


SCORES = Kernel(
    scores_kernel, 128, overlaps=True, registers={90: lambda constants: 128 if constants[-2] else 0}
)
