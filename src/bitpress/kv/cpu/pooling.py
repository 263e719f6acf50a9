"""Pools tokens, for prefill, decode and the Compressor alike.

The work space is rows of float32, PITCH bytes apart. The first three are each channel's largest gate so far
and, relative to that, the sum of weights and of weighted values. Then come FOLD tokens' values and gates.
"""

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import inlined, part, pointer, prefetch
from bitpress._core.host_elements import widen
from bitpress.kv.cpu.floats import exp_below, fma
from bitpress.kv.job import FOLD

f32 = np.float32
_ROW = 512 + 16  # the padding keeps rows in different sets of the cache
PITCH = 4 * _ROW
SPACE = (3 + 2 * FOLD) * PITCH
_GRAIN = 1 << 18  # values that are worth a thread


def grain(batch: int, tokens: int, ratio: int, width: int) -> int:
    """Rows of `kv_score` that are worth a thread. A sequence may bring a window of older ones."""
    return tokens * _GRAIN // ((tokens + batch * ratio) * width * (2 if ratio == 4 else 1) + 1) + 1


@inlined
def token_rows(space: int, token: int) -> tuple[int, int]:
    values = space + (3 + 2 * token) * PITCH
    return values, values + PITCH


@inlined
def load_token(
    row: int, kind: int, ape: int, position: int, ratio: int, width: int, upper: bool, to: int
) -> None:
    """Widens a row of `kv_score`, or at ratio 4 a half of it, to `token_rows`, and adds the bias."""
    state, item = 2 * width if ratio == 4 else width, kind % kinds.WIDTHS // 8
    column = width if upper and ratio == 4 else 0
    for line in range(column * item, (column + width) * item, 64):  # FOLD tokens on, if rows lie close
        prefetch(row + 2 * FOLD * state * item + line)
        prefetch(row + (2 * FOLD + 1) * state * item + line)
    widen(row + column * item, kind, width, to)
    widen(row + (state + column) * item, kind, width, to + PITCH)
    gates, bias = (
        pointer(to + PITCH, f32),
        pointer(ape + 4 * ((position & (ratio - 1)) * state + column), f32),
    )
    for c in range(width):
        gates[c] += bias[c]


@inlined
def clear(space: int, width: int) -> None:
    x = pointer(space, f32)
    for c in range(width):
        x[c], x[_ROW + c], x[2 * _ROW + c] = -np.inf, 0, 0


@part
def fold(space: int, count: int, width: int) -> None:
    """Adds the first `count` tokens to the sums."""
    x = pointer(space, f32)
    for c in range(width):
        top = x[c]
        for token in range(FOLD):
            gate = x[(4 + 2 * token) * _ROW + c]
            top = gate if (token < count) & (gate > top) else top
        kept = exp_below(x[c], top)
        x[c], x[_ROW + c], x[2 * _ROW + c] = top, x[_ROW + c] * kept, x[2 * _ROW + c] * kept
    for token in range(count):
        y = pointer(token_rows(space, token)[0], f32)
        for c in range(width):
            share = exp_below(y[_ROW + c], x[c])
            x[_ROW + c], x[2 * _ROW + c] = x[_ROW + c] + share, fma(share, y[c], x[2 * _ROW + c])


@inlined
def mean(space: int, width: int) -> None:
    """Leaves the pooled row in the first."""
    x = pointer(space, f32)
    for c in range(width):
        x[c] = x[2 * _ROW + c] / x[_ROW + c]
