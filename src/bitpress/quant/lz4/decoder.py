"""Triton device functions by which 32 lanes decode one LZ4 block.

Only finding tokens is serial. The lanes walk over 32 of them, each takes one sequence, and then each
takes one byte of the output and looks up where that comes from. A sequence whose lengths need more
than one extra byte, and the last one, are decoded alone.

Decoded bytes have positions from 0 to `size`, and the block itself from `start` to `end`. `memory`
is a window of shared memory that holds both, and the decoded bytes overwrite what has been read,
never coming within 32 bytes of the rest. Or it is two stretches of global memory.
"""

import triton
import triton.language as tl

from bitpress._core import access, shared
from bitpress._core.device import Words, popcount
from bitpress._core.warp import shuffle, synchronise
from bitpress.quant.lz4 import job

CHUNKS = tl.constexpr(5)  # of 32 bytes, whose sources are looked up side by side
JUMPS = tl.constexpr(3)  # between two checks whether more are needed


@triton.jit
def read(memory: Words, position: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """A byte. Shared memory has room for positions a little past `end`; global memory gives 0 for them."""
    if len(memory) == 1:
        byte = shared.load(memory[0] + position, 8)
    else:
        decoded, block, size, start, end = memory
        address = tl.where(position < size, decoded, block - start) + position
        byte = access.load(address, (position < size) | ((position >= start) & (position < end)), 1, ARCH)
    return byte.to(tl.int32)


@triton.jit
def _write(
    memory: Words, position: tl.tensor, byte: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr
) -> None:
    if len(memory) == 1:
        shared.write("st.shared.u8", memory[0] + position, byte, wanted)
    else:
        access.store(memory[0] + position, byte, wanted, 1, ARCH)


@triton.jit
def _is_sound(
    start: tl.tensor, stop: tl.tensor, distance: tl.tensor, unread: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Whether a match from `start` to `stop`, with so many bytes of the block after it, may be."""
    reaches = (distance > 0) & (distance <= start)
    fits = (start <= size - job.LAST_MATCH) & (stop <= size - job.LAST_LITERALS)
    return reaches & fits & (unread > 0) & (unread <= size - stop + size // 255 + job.SLACK)


@triton.jit
def _walk(memory: Words, at: tl.tensor, end: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Where the next 32 tokens lie, if each length has at most one extra byte."""
    lane = tl.arange(0, 32)
    position = at + lane * 0
    mine = position
    # Without inline PTX, every load that is unrolled takes long to compile.
    for k in tl.range(1, 32, loop_unroll_factor=31 if ARCH > 0 else 1):
        token, extra = read(memory, position, ARCH), read(memory, position + 1, ARCH)
        # Token, distance and literals; a match code of 15 carries its extra byte into the literal count.
        short = position + ((token + 1 + 3 * 16) >> 4)
        position = tl.minimum(short + tl.where(token >= 240, extra + 1, 0), end)
        mine = tl.where(lane == k, position, mine)
    return mine


@triton.jit
def _within_chunk(source: tl.tensor, first: tl.tensor) -> tl.tensor:
    return (source - first).to(tl.uint32) < 32


@triton.jit
def _any_within_chunk(sources: Words, first: tl.tensor) -> tl.tensor:
    nearest = (sources[0] - first).to(tl.uint32)
    for c in tl.static_range(1, CHUNKS):
        nearest = tl.minimum(nearest, (sources[c] - first - 32 * c).to(tl.uint32))
    return tl.min(nearest, 0) < 32


@triton.jit
def _jump(sources: Words, first: tl.tensor, ARCH: tl.constexpr) -> Words:
    """A byte that copies one of its own chunk takes that one's source instead."""
    further: Words = ()
    for c in tl.static_range(CHUNKS):
        theirs = shuffle(sources[c], sources[c] - first, ARCH)
        further += (tl.where(_within_chunk(sources[c], first + 32 * c), theirs, sources[c]),)
    return further


@triton.jit
def _copy_sequences(
    memory: Words, out: tl.tensor, total: tl.tensor, sequence: Words, ARCH: tl.constexpr
) -> None:
    """Writes `total` bytes from `out`. A lane's sequence gives its start and its match's after `out`."""
    start, match, distance, literals = sequence
    lane = tl.arange(0, 32)
    up_to_mine = tl.full((32,), 0xFFFFFFFF, tl.uint32) >> (31 - lane).to(tl.uint32)
    match_and_distance, literal_shift = match << 16 | distance, literals - start
    done, passed = 0, lane * 0 - 1
    while done < total:
        sources: Words = ()
        for c in tl.static_range(CHUNKS):
            first = done + 32 * c
            marks = tl.sum(tl.where(_within_chunk(start, first), 1 << ((start - first) & 31), 0), 0)
            marks = tl.broadcast_to(marks.to(tl.uint32), (32,))
            owner = passed + popcount(marks & up_to_mine, ARCH).to(tl.int32)
            passed += popcount(marks, ARCH).to(tl.int32)
            both, at = shuffle(match_and_distance, owner, ARCH), first + lane
            source = at + tl.where(
                at < both >> 16, shuffle(literal_shift, owner, ARCH), out - (both & 0xFFFF)
            )
            sources += (tl.where(at < total, source, 0),)
        while _any_within_chunk(sources, out + done):
            for _ in tl.static_range(JUMPS):
                sources = _jump(sources, out + done, ARCH)
        for c in tl.static_range(CHUNKS):
            at = done + 32 * c + lane
            byte = read(memory, sources[c], ARCH)
            synchronise(ARCH)
            _write(memory, out + at, byte, at < total, ARCH)
            synchronise(ARCH)
        done += 32 * CHUNKS


@triton.jit
def _short_sequences(
    memory: Words, at: tl.tensor, end: tl.tensor, out: tl.tensor, size: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """Decodes up to 32. Returns the next token, the next output, and how many there were, or -1 if bad."""
    lane, mine = tl.arange(0, 32), _walk(memory, at, end, ARCH)
    token = read(memory, mine, ARCH)
    long_literals, long_match = token >= 240, token & 15 == 15
    literals = mine + 1 + long_literals.to(tl.int32)
    literal_count = (token >> 4) + tl.where(long_literals, read(memory, mine + 1, ARCH), 0)
    after = tl.minimum(literals + literal_count, end)
    distance = read(memory, after, ARCH) | read(memory, after + 1, ARCH) << 8
    match_code = (token & 15) + tl.where(long_match, read(memory, after + 2, ARCH), 0)
    following = after + 2 + long_match.to(tl.int32)

    count = tl.min(
        tl.where((following < end) & (tl.maximum(literal_count, match_code) < 15 + 255), 32, lane), 0
    )
    live = lane < count
    length = tl.where(live, literal_count + match_code + job.MIN_MATCH, 0)
    stop = tl.cumsum(length, 0)
    match, total = stop - length + literal_count, tl.sum(length, 0)
    sound = _is_sound(out + match, out + stop, distance, end - following, size)
    if tl.min(tl.where(live, sound, True).to(tl.int32), 0) == 0:
        count = -1
    else:
        _copy_sequences(
            memory, out, total, (tl.where(live, stop - length, -1), match, distance, literals), ARCH
        )
    return tl.max(tl.where(live, following, at), 0), out + total, count


@triton.jit
def _read_one(memory: Words, at: tl.tensor, end: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    return tl.max(read(memory, tl.minimum(at, end) + tl.zeros((32,), tl.int32), ARCH), 0)


@triton.jit
def _read_length(
    memory: Words, at: tl.tensor, end: tl.tensor, length: tl.tensor, size: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """Adds a length's extra bytes, 32 at a time. Returns the position after them too."""
    lane = tl.arange(0, 32)
    full = tl.where(length == 15, 32, 0)
    while full == 32:
        byte = read(memory, tl.minimum(at + lane, end), ARCH)
        full = tl.min(tl.where((byte == 255) & (at + lane < end), 32, lane), 0)
        length = tl.minimum(length + tl.sum(tl.where(lane <= full, byte, 0), 0), size + 1)
        at += tl.minimum(full + 1, 32)
    return at, length


@triton.jit
def _copy_run(
    memory: Words,
    out: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    REPEATS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With REPEATS, the bytes between `source` and `out` are repeated."""
    ROUNDS: tl.constexpr = 2 if REPEATS or ARCH == 0 else 8
    done = 0
    while done < count:
        fetched: Words = ()
        for k in tl.static_range(ROUNDS):
            at = tl.minimum(done + 32 * k + tl.arange(0, 32), count - 1)
            if REPEATS:
                at = (at.to(tl.uint32) % (out - source).to(tl.uint32)).to(tl.int32)
            fetched += (read(memory, source + at, ARCH),)
        synchronise(ARCH)
        for k in tl.static_range(ROUNDS):
            at = done + 32 * k + tl.arange(0, 32)
            _write(memory, out + at, fetched[k], at < count, ARCH)
        done += 32 * ROUNDS
    synchronise(ARCH)


@triton.jit
def _any_sequence(
    memory: Words, at: tl.tensor, end: tl.tensor, out: tl.tensor, size: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """Decodes one. Returns the next token, the next output, and 1, or -1 if it is bad."""
    token = _read_one(memory, at, end, ARCH)
    literals, literal_count = _read_length(memory, at + 1, end, token >> 4, size, ARCH)
    at, match = literals + literal_count, out + literal_count
    stop, distance, sound = match, 1, (at == end) & (match == size)
    if at < end:
        distance = _read_one(memory, at, end, ARCH) | _read_one(memory, at + 1, end, ARCH) << 8
        at, match_code = _read_length(memory, at + 2, end, token & 15, size, ARCH)
        stop = match + match_code + job.MIN_MATCH
        sound = _is_sound(match, stop, distance, end - at, size)
    if sound:
        _copy_run(memory, out, literals, literal_count, False, ARCH)
        _copy_run(memory, match, match - distance, stop - match, True, ARCH)
    return at, stop, tl.where(sound, 1, -1)


@triton.jit
def decode(memory: Words, start: tl.tensor, end: tl.tensor, size: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Decodes a block of at least one byte. Returns whether it was well formed."""
    at, out, count = start, 0, 0
    while (at < end) & (count >= 0):
        at, out, count = _short_sequences(memory, at, end, out, size, ARCH)
        if (count >= 0) & (count < 32):
            at, out, count = _any_sequence(memory, at, end, out, size, ARCH)
    return count >= 0
