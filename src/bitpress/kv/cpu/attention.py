"""The indexer's scores and sparse attention, as torch's float32 products of gathered rows.

torch would round a product of 16-bit floats to 16 bits. All products have `out=`, which keeps autocast out.
"""

from functools import partial
from itertools import groupby

import numpy as np
import torch

from bitpress._core import kinds
from bitpress._core.host import fill, kernel, pointer
from bitpress._core.host_elements import as_bits, as_float
from bitpress._core.threads import spread
from bitpress.kv.arguments import address
from bitpress.kv.cpu.floats import add_unordered, exp_below
from bitpress.kv.cpu.gather import GRAIN, gather, read
from bitpress.kv.cpu.pages import Sizes

Tensor = torch.Tensor
f32, i32 = np.float32, np.int32
_WIDTH = 512
_PIECE = 1 << 17  # floats of a step for each thread, few enough to stay in its cache
_new = partial(torch.empty, dtype=torch.float32, device="cpu")


def _sequences(named: Tensor | None, tokens: int, batch: int) -> list[int]:
    """Each token's row of the tables, or -1."""
    if named is None:
        return [token // (tokens // batch) for token in range(tokens)]
    return [b if 0 <= b < batch else -1 for b in named.tolist()]


def scores(tensors: tuple[Tensor, ...], cache: Sizes, scale: float) -> None:
    q, weights, lengths, sequences, keys, table, out = tensors
    (tokens, heads, width), columns, seen = q.shape, out.shape[1], lengths.tolist()
    q, weights = q.detach(), (weights.detach().float() * scale)[:, None]
    piece = _PIECE * torch.get_num_threads()
    span = max(min(piece // width, columns), 1)
    band = 4 * piece // (max(span, width) * heads)
    rows, missing, dots = _new(span, width), _new(span, dtype=torch.bool), _new(0)
    at, to, end = (keys.data_ptr(), table.data_ptr(), 0), (rows.data_ptr(), missing.data_ptr()), 0
    for b, run in groupby(_sequences(sequences, tokens, len(table))):
        begin, end = end, end + len(list(run))
        if b < 0:
            out[begin:end] = -torch.inf
            continue
        longest = min(max(seen[begin:end]), columns)
        for first in range(0, longest, span):
            count = min(span, longest - first)
            found = read(at, cache, b, range(first, first + count), *to, (tensors, rows, missing))
            for token in range(begin, end, band):
                n = min(band, end - token)
                if max(seen[token : token + n]) > first:
                    some, y = slice(token, token + n), out[token : token + n, None, first : first + count]
                    torch.matmul(q[some].float(), rows[:count].T, out=dots.resize_(n, heads, count))
                    torch.bmm(weights[some], dots.relu_(), out=y)
                    if found < count:
                        y.masked_fill_(missing[:count], -torch.inf)


@kernel
def _softmax(logits: int, sinks: int, heads: int, count: int, columns: int, scale_bits: int) -> None:
    """Turns the first `count` of each head's products into shares, and the others into zeros."""
    for head in range(heads):
        row, sink = logits + 4 * head * columns, pointer(sinks, f32)[head]
        x, most = pointer(row, f32), i32(~kinds.NAN)
        for k in range(count):  # as integers in the order of the floats, whose maximum is vectorised
            x[k] *= as_float(scale_bits)
            most = max(most, i32(as_bits(x[k]) ^ (as_bits(x[k]) >> 31 & kinds.NAN)))
        top = max(as_float(most ^ (most >> 31 & kinds.NAN)), sink)
        total = exp_below(sink, top)
        for k in range(count):
            x[k] = exp_below(x[k], top)
            total = add_unordered(total, x[k])
        for k in range(count):
            x[k] *= f32(1) / total
        fill(row + 4 * count, 0, 4 * (columns - count))


def attention(tensors: tuple[Tensor, ...], out: Tensor, sizes: tuple[Sizes, ...]) -> None:
    q, sinks, positions, sequences, window, window_table, entries, entry_table, indices, lengths = tensors
    (tokens, heads, batch, window_size, chosen, scale_bits), near, far = sizes
    q, sinks, places = q.detach(), sinks.detach().float(), positions.tolist()
    visible = [1 << 31] * tokens if lengths is None else lengths.tolist()
    table_rows, covered = _sequences(sequences, tokens, batch), near[2] * near[6]
    room = min(window_size, covered, max(*places, -1) + 1)  # the most rows that a token can see
    room += min(chosen, max(*visible, 0)) if indices is None else chosen
    band = min(max(_PIECE // (max(room, heads, 1) * _WIDTH), 1) * torch.get_num_threads(), tokens)
    rows, shares, results = _new(band, room, _WIDTH), _new(0), _new(band, heads, _WIDTH)
    near_at = window.data_ptr(), window_table.data_ptr(), 0

    def gather_token(token: int) -> int:
        b, stop, seen = table_rows[token], places[token] + 1, visible[token]
        if b < 0 or stop <= 0:
            return 0
        to = rows.data_ptr() + 4 * _WIDTH * room * (token % band)
        found = gather(near_at, near, b, max(stop - window_size, 0), min(stop, covered), stop, to, 0)
        named = 0 if indices is None else indices.data_ptr() + 4 * chosen * token
        far_at, count = (
            (address(entries), address(entry_table), named),
            chosen if named else min(chosen, seen),
        )
        return found + gather(far_at, far, b, 0, count, seen, to + 4 * _WIDTH * found, 0)

    def gather_tokens(first: int, start: int, stop: int) -> list[int]:
        return [gather_token(token) for token in range(first + start, first + stop)]

    for first in range(0, tokens, band):
        n = min(band, tokens - first)
        parts = spread(partial(gather_tokens, first), n, GRAIN // (room * _WIDTH + 1) + 1, tensors)
        counts = [count for some in parts for count in some]
        most = max(counts)
        x = rows[:n, :most]
        for k, count in enumerate(counts):
            if count < most:
                x[k, count:] = 0
        torch.bmm(q[first : first + n].float(), x.mT, out=shares.resize_(n, heads, most))
        for k, count in enumerate(counts):
            _softmax(
                shares.data_ptr() + 4 * k * heads * most, sinks.data_ptr(), heads, count, most, scale_bits
            )
        out[first : first + n] = torch.bmm(shares, x, out=results[:n])
