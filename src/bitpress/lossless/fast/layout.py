"""Sizes and constants of the fast stream, which docs/format.md specifies.

    head | index | remainder | padding | records | runs

All but the runs has a size that follows from the dtype and the number of values.
"""

from math import prod

from bitpress.lossless.stream import COUNT, EXPONENT_BITS, HEAD, LINE, Layout, stream_tag

BLOCK = 4096  # values; the last block may be shorter
ROWS = 8  # a block is a matrix with one row for each bit of a plane's bytes
COLUMNS = BLOCK // ROWS
GRANULE = 64  # blocks hold multiples of this; what is left over is the remainder

# An index entry, from bit 0: window's low end (8), mode (2), run's bytes (12), run's offset / 4 (42).
MODE_SHIFT, LENGTH_SHIFT, OFFSET_SHIFT = 8, 10, 22
LENGTH_MASK = (1 << OFFSET_SHIFT - LENGTH_SHIFT) - 1
WINDOW, WINDOW_AND_ZERO, VERBATIM = range(3)

# The best window starts this far below the rounded mean of the maxima of four sampled exponents.
WINDOW_DROP = 5
# Samples among this many highest exponents are ignored: infinities, NaN and finfo.min are masks.
MASKS = 2
# Zeros get a code of their own when they are more than one value in this many.
ZERO_SHARE = 32

# The level's own fields of a job, and the number of all its fields.
REMAINDER_AT, RECORDS_AT, FIELDS = range(COUNT + 1, COUNT + 4)


def plan(dtype: str, value_size: int, shape: tuple[int, ...]) -> Layout:
    """The layout for values of `value_size` bytes, whose dtype has the name `dtype`."""
    values, exponent_bits = prod(shape), EXPONENT_BITS.get(dtype, 0)
    item = min(value_size, 4)  # wider values count as several items
    count = values * value_size // item
    in_blocks = count - count % GRANULE
    blocks = -(-in_blocks // BLOCK)
    if exponent_bits:
        remainder_at = HEAD + 8 * blocks
        records_at = -(-(remainder_at + (count - in_blocks) * item) // LINE) * LINE
        spare = in_blocks // 8 * (exponent_bits - 3)
        fixed = records_at + in_blocks * item - spare
    else:
        records_at, spare = LINE, 0
        remainder_at, fixed = records_at + in_blocks * item, records_at + count * item
    return Layout(
        fixed=fixed,
        spare=spare,
        workspace=0,
        steps=(1, blocks + (count > in_blocks)),
        fields=(stream_tag("fast", dtype, values), fixed, count, remainder_at, records_at),
        constants=(item, exponent_bits),
        vector=4,
        block=BLOCK * item,
    )
