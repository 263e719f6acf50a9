"""Sizes and constants of the dense stream, which docs/format.md specifies.

head | code and settings | index | remainder | padding | runs
"""

from math import gcd, prod

from bitpress.lossless.stream import COUNT, EXPONENT_BITS, HEAD, Layout, stream_tag

LANES = 32  # bit streams a block; each codes eight neighbouring columns
COLUMNS = 8 * LANES
BAND = 8 * COLUMNS  # items in eight rows, which share the bytes of a plane
# The bands of a block, of which the last may have fewer. A byte has less to gain than a float, so
# it takes twice as many to spread a block's overhead as thin.
FLOAT_BANDS, BYTE_BANDS = 8, 16

# After the head: how many codes have each length, the fold, the level, and the symbols in code order.
COUNTS_AT, FOLD_AT, LEVEL_AT, SYMBOLS_AT, INDEX_AT = HEAD, HEAD + 11, HEAD + 12, 32, 288
# An index entry is three int64. From bit 0:
#   run's bytes / 16 (16), run's offset / 16 (48)
#   bits that vary (32), values of the others (32)
#   low (8), which column planes are stored (8), bytes a lane's length (16), shortest lane (16),
#   which bands are kept, because they are not all zeros (16)
ENTRY = 24

LONGEST = 11  # bits of a code. A symbol that has none takes eight ones and then its own eight bits.
ESCAPED = 16
CODE_SPACE = (1 << LONGEST) - (1 << LONGEST - 8)
MAX_FOLD = 16
# The most bytes of codes in a block. At seven bits a float, twelve decoders fit in an H100's shared memory.
FLOAT_CODE_BYTES, BYTE_CODE_BYTES = FLOAT_BANDS * BAND * 7 // 8, BYTE_BANDS * BAND

# Levels are in eighths of an octave. The symbols' 32 exponents start this many octaves below one.
DROP = 25
# Columns get bases of their own if their levels stray this far on average, in 64ths of an octave.
SPREAD = 17
COLUMN_PLANES = 5  # four bits of base, and a flip of the sign
GOLDEN = 40503  # 2^16 / the golden ratio: its multiples spread samples without striking a period

# The level's own fields of a job, and the number of all its fields.
REMAINDER_AT, FOLD, FIELDS = range(COUNT + 1, COUNT + 4)


def choose_fold(shape: tuple[int, ...]) -> int:
    """How many blocks take rows in turn, so that a column always meets the same channel."""
    period = shape[-1] if len(shape) > 1 else 1
    if len(shape) > 2 and shape[-2] <= 64:  # heads rather than tokens
        period *= shape[-2]
    fold = period // gcd(period, COLUMNS)
    return fold if 0 < fold <= MAX_FOLD else 1


def plan(dtype: str, value_size: int, shape: tuple[int, ...]) -> Layout:
    """The layout for values of `value_size` bytes, whose dtype has the name `dtype`."""
    values, exponent_bits = prod(shape), EXPONENT_BITS.get(dtype, 0)
    item = value_size if exponent_bits else 1  # all other dtypes are coded as bytes
    count = values * value_size // item
    in_blocks = count - count % BAND
    block = BAND * (FLOAT_BANDS if exponent_bits else BYTE_BANDS)
    blocks = -(-in_blocks // block)
    remainder_at = INDEX_AT + ENTRY * blocks if blocks else HEAD
    fixed = -(-(remainder_at + (count - in_blocks) * item) // 16) * 16
    fold = choose_fold(shape) if exponent_bits else 1
    samples = min(blocks, max(4, blocks // 8) if exponent_bits else blocks, 64)
    return Layout(
        fixed=fixed,
        spare=in_blocks * item + (blocks * COLUMN_PLANES * LANES if exponent_bits else 0),
        workspace=4 * 256 if blocks else 0,  # a histogram, which then gives way to the code's table
        # Start the stream, count symbols in some blocks, build the code, encode.
        steps=(1, samples, min(blocks, 1), blocks + (count > in_blocks)),
        fields=(stream_tag("dense", dtype, values), fixed, count, remainder_at, fold),
        constants=(item, exponent_bits),
        vector=8,
        block=block * item,
    )
