"""What the streams of all levels have in common.

A stream is a fixed part, whose size is known before encoding, followed by runs, whose sizes
depend on the data. It opens with a head of two int64: the stream's size, and a tag.
"""

import struct
from typing import NamedTuple

import xxhash

VERSION = 1
HEAD_FIELDS = struct.Struct("<qq")
HEAD = HEAD_FIELDS.size
LINE = 128  # the bulk of a stream starts on a GPU cache line

EXPONENT_BITS = {"bfloat16": 8, "float16": 5, "float32": 8}

# A job is a tuple of integers that tells a kernel about one tensor. It opens with the addresses of
# the values, the fixed part and the runs, the bytes of room there, and the address of the
# encoder's workspace. A layout's fields follow.
VALUES, STREAM, RUNS, ROOM, WORKSPACE, TAG, FIXED, COUNT = range(8)
# How a kernel gets its job: as its argument, from a table, or from a table and a `backends.Move`.
SINGLE, TABLE, MOVED = range(3)


class Layout(NamedTuple):
    fixed: int  # bytes
    spare: int  # the most bytes that the runs can take
    workspace: int  # bytes
    steps: tuple[int, ...]  # the programs of each step of encoding; decoding has the last step's
    fields: tuple[int, ...]  # tag, fixed bytes, items, then what else the level's kernels need
    constants: tuple[int, ...]  # bytes an item, then what else selects a variant of the kernels
    vector: int  # the neighbouring items that a GPU lane moves at once, where strides allow
    block: int  # bytes of values that a program codes

    @property
    def tag(self) -> int:
        return self.fields[0]

    @property
    def bound(self) -> int:
        return self.fixed + self.spare + self.workspace


def stream_tag(level: str, dtype: str, values: int) -> int:
    """Lets a decoder see in one load whether a buffer holds the kind of tensor that it was told."""
    return xxhash.xxh3_64_intdigest(f"{VERSION} {level} {dtype} {values}".encode()) >> 1
