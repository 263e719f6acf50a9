"""What the top-k kernels are told, and how a program lays out the memory that its lanes share."""

from typing import NamedTuple

INDICES, UNSORTED, SORTED = range(3)  # int32 indices alone, or values with int64 indices

GROUPS = 64  # of samples; also the most candidates that are ranked by comparing each with each
VECTORS = 4  # of 16 bytes, that a lane reads of each tile
# The threshold lies so many standard deviations, and groups, beyond where the k-th score is expected.
SIGMAS, SKEW = 4.1, 1.4
SHORT_LANES = 128  # of a program for short rows, 32 to a row

# Offsets in a program's room. A candidate is 8 bytes.
COUNT, RECOUNT, LOWEST, HIGHEST = range(0, 16, 4)
CROSSING = 16  # the bin in which the count passes k, its size, and the count before it
THRESHOLDS = 32
TABLE = 64  # two tables of GROUPS keys
BINS = TABLE + 16 * GROUPS  # a word for each lane; then the chosen keys; then the candidates


class Addresses(NamedTuple):
    """0 stands for a part that is absent."""

    scores: int
    lengths: int
    page_table: int
    indices: int
    values: int
    scratch: int  # each split's count, its candidates, and without shared memory each program's room


class Sizes(NamedTuple):
    rows: int
    columns: int
    row_step: int  # in values
    k: int
    inner: int  # the results are (rows / inner, k, inner)
    page_size: int
    page_step: int
    splits: int  # programs that filter a row: 1, or up to 32
    index_bits: int
    lists_at: int  # in the scratch
    rooms_at: int


class Variant(NamedTuple):
    kind: int
    largest: bool
    result: int
    length_bytes: int
    page_bytes: int
    lanes: int
    samples: int  # vectors for each lane; 0 if whole rows fit among the candidates
    run: int  # vectors that are sampled at one place
    capacity: int  # candidates
    chosen: int  # k, rounded up to a power of two
    split: bool  # a kernel before has sieved


def room_bytes(lanes: int, chosen: int, capacity: int) -> int:
    return BINS + 4 * lanes + 8 * chosen + 8 * capacity
