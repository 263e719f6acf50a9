"""What both back ends are told about LZ4 blocks, and the rules of the block format."""

from typing import NamedTuple

# A row of the table of blocks, in int64: where it lies, its bytes, its values, and the number of its first.
OFFSET, LENGTH, COUNT, FIRST = range(4)
FIELDS = 4

MIN_MATCH = 4
LAST_LITERALS = 5  # no match covers a block's last bytes
LAST_MATCH = 12  # nor starts in these
SLACK = 16  # what is left of a block takes at most its decoded bytes, 1/255 of them, and this


class Addresses(NamedTuple):
    out: int
    data: int
    table: int
    scales: int
    zero_points: int  # int16, or without `has_zero_points` the one for all
    damaged: int  # an int32 that is lowered to the number of each malformed block, or 0


class Variant(NamedTuple):
    element: int
    scale: int
    out: int
    group: int  # 0 for a scale a block
    has_zero_points: bool
