"""docs/format.md, value by value in NumPy. It shares no code with the library."""

import math
import struct

import numpy as np
import xxhash

EXPONENT_BITS = {"bfloat16": 8, "float16": 5, "float32": 8}


def seal(body):
    return bytes(body) + struct.pack("<Q", xxhash.xxh3_64_intdigest(bytes(body)))


def reseal(blob):
    return seal(blob[:-8])


def tag(level, dtype, count):
    return xxhash.xxh3_64_intdigest(f"1 {level} {dtype} {count}".encode()) >> 1


def wrap(level_number, dtype, shape, stream):
    header = b"\x89BPT" + struct.pack("<BBH24sQ", 1, level_number, len(shape), dtype.encode(), len(stream))
    return seal(header + struct.pack(f"<{len(shape)}Q", *shape) + stream)


def _planes(matrix, bits):
    return b"".join(np.packbits((matrix >> bit) & 1, axis=0, bitorder="little").tobytes() for bit in bits)


def _encode_block(data, size, e):
    words = np.frombuffer(data, "<u4")
    value_bytes = ((words << 1) | (words >> 31)).view(np.uint8).reshape(-1, size)
    fields = value_bytes[:, -1].reshape(8, -1).astype(int)
    exponents, columns = fields >> (8 - e), fields.shape[1]

    samples = np.array([exponents[0, 0::4], exponents[3, 1::4], exponents[5, 2::4], exponents[6, 3::4]])
    tops = np.where(samples >= 2**e - 2, 0, samples).max(0)
    mean = tops.sum() / max(1, np.count_nonzero(tops))
    mode = int(np.count_nonzero(exponents == 0) > exponents.size / 32)
    low = (math.floor(mean + 0.5) - 5 + mode) % 2**e
    codes = (exponents - low) % 2**e
    codes[codes >= 7 - mode] = 7
    if mode:
        codes[exponents == 0] = 6
    run = fields.T[codes.T == 7].astype(np.uint8).tobytes()
    if len(run) > (e - 3) * columns:
        low, mode, codes, run = 0, 2, exponents, _planes(exponents, range(3, e))
    record = value_bytes[:, :-2].tobytes() + value_bytes[:, -2].tobytes()
    return record + _planes(codes, range(3)) + _planes(fields, range(8 - e)), low, mode, run


def encode_fast(data, dtype, shape):
    count = math.prod(shape)
    if dtype in EXPONENT_BITS:
        size = 4 if dtype == "float32" else 2
        in_blocks = data[: count // 64 * 64 * size]
        index = records = runs = b""
        for at in range(0, len(in_blocks), 4096 * size):
            record, low, mode, run = _encode_block(
                in_blocks[at : at + 4096 * size], size, EXPONENT_BITS[dtype]
            )
            index += struct.pack("<Q", low | mode << 8 | len(run) << 10 | len(runs) // 4 << 22)
            records += record
            runs += run + bytes(-len(run) % 4)
        front = index + data[len(in_blocks) :]
        rest = front + bytes(-(16 + len(front)) % 128) + records + runs
    else:
        rest = bytes(112) + data
    return wrap(1, dtype, shape, struct.pack("<QQ", 16 + len(rest), tag("fast", dtype, count)) + rest)


def _code_lengths(counts):
    """12 stands for no code."""
    lengths, free = np.full(256, 12), 2040
    while True:
        cost = np.maximum(2048 >> lengths, 1)
        gain = np.where(lengths == 12, 5 * counts << 10, counts << lengths - 1) * (
            (lengths > 1) & (cost <= free)
        )
        if not gain.any():
            return lengths
        free -= cost[gain.argmax()]
        lengths[gain.argmax()] -= 1


def _to_symbols(items, level, e):
    """A block's rows of floats with their top 16 bits rewritten, its low, and its columns' adjustments."""
    shift = 8 * items.itemsize - 16
    tops, bands = items.astype(int) >> shift, len(items) // 8
    peaks = (tops & 0x7FFF).reshape(bands, 8, 256).max(1) >> 12 - e
    levels = np.where(peaks >= 8, peaks, level).sum(0) + (8 - bands) * level
    mean = levels.sum() // 256
    octaves, lowest = ((x + 32 - level % 8 * 8) // 64 for x in (levels, mean))
    rise = flip = np.zeros(256, int)
    if np.abs(levels - mean).sum() > 17 * 256:
        lowest = max(octaves.min(), lowest - 7)
        rise, flip = np.clip(octaves - lowest, 0, 15), ((tops >> 15).sum(0) > 4 * bands).astype(int)
    low = (lowest - 25) % 256
    base = (low + rise) % 256
    if e == 5:
        tops = (tops - (flip << 15 | base % 32 << 10)) % 65536
    else:
        exponent, mantissa = tops >> 7 & 255, tops & 127
        d = (np.where(exponent == 0, base, np.where(exponent == base, 0, exponent)) - base) % 256
        tops = (tops >> 15 ^ flip) << 15 | mantissa >> 5 << 13 | d % 32 << 8 | d >> 5 << 5 | mantissa % 32
    return tops << shift | items & (1 << shift) - 1, int(low), flip << 4 | rise


def _dense_run(items, adjustments, size, codes):
    """A block's run, and what its index entry says of it."""
    top = 8 * size - 8
    constant = int(np.bitwise_and.reduce(items, axis=None)) if items.size else 0
    varying = int(np.bitwise_or.reduce(items, axis=None)) ^ constant
    lanes = ["".join(codes[s] for s in (items[:, c : c + 8] >> top).ravel()) for c in range(0, 256, 8)]
    lengths = np.array(list(map(len, lanes)))
    shortest, width = int(lengths.min()), 1 if np.ptp(lengths) < 256 else 2
    bits = "".join(lanes) + "0" * (-lengths.sum() % 128)
    coded = b"".join(((lengths - shortest) >> 8 * k).astype(np.uint8).tobytes() for k in range(width))
    coded += b"".join(struct.pack("<I", int(bits[at : at + 32], 2)) for at in range(0, len(bits), 32))
    if len(coded) < (varying >> top).bit_count() * items.size // 8 and (size == 1 or len(bits) <= 8 * 14336):
        varying, constant = varying % 2**top, constant % 2**top
    else:
        coded, width, shortest = b"", 0, 0
    adjusted = int(np.bitwise_or.reduce(adjustments))
    run = b"".join(
        _planes(band, [k for k in range(32) if varying >> k & 1]) for band in items.reshape(-1, 8, 256)
    )
    run += b"".join(
        np.packbits(adjustments >> k & 1, bitorder="little").tobytes() for k in range(5) if adjusted >> k & 1
    )
    return run + coded, varying, constant, adjusted, width, shortest


def encode_dense(data, dtype, shape):
    e = EXPONENT_BITS.get(dtype, 0)
    size = 4 if dtype == "float32" else 2 if e else 1
    items = np.frombuffer(data[: len(data) // (2048 * size) * 2048 * size], f"<u{size}")
    front = runs = b""
    if items.size:
        fold, level = 1, 0
        if e:
            period = (
                math.prod(shape[-2:])
                if len(shape) > 2 and shape[-2] <= 64
                else shape[-1]
                if len(shape) > 1
                else 1
            )
            fold = math.lcm(period, 256) // 256 if math.lcm(period, 256) <= 4096 else 1
            eights, k = items.reshape(-1, 8), np.arange(256)
            picked = eights[((k * 40503 % 65536 * len(eights) >> 16) + k) % len(eights)].astype(int)
            peaks = (picked >> 8 * size - 16 & 0x7FFF).max(1) >> 12 - e
            level = math.floor(peaks[peaks >= 8].mean() + 0.5) if (peaks >= 8).any() else 0
        rows, height = items.reshape(-1, 256), 64 if e else 128
        folded = len(rows) // (height * fold) * height * fold
        blocks = [
            rows[at + turn : at + height * fold : fold]
            for at in range(0, folded, height * fold)
            for turn in range(fold)
        ]
        blocks += [rows[at : at + height] for at in range(folded, len(rows), height)]
        kept = [b.reshape(-1, 2048).any(1) for b in blocks]
        blocks = [b[bands.repeat(8)] for b, bands in zip(blocks, kept, strict=True)]
        blocks = [_to_symbols(b, level, e) if e else (b.astype(int), 0, np.zeros(256, int)) for b in blocks]

        counts = np.zeros(256, int)
        for k in range(min(len(blocks), max(4, len(blocks) // 8) if e else 64, 64)):
            found = np.bincount(
                blocks[k * 40503 % 65536 * len(blocks) >> 16][0].ravel() >> 8 * size - 8, minlength=256
            )
            counts += found * (np.count_nonzero(found) > 1)
        lengths = _code_lengths(counts)
        ranked = sorted(np.flatnonzero(lengths < 12).tolist(), key=lambda s: lengths[s])
        codes, slot = [f"11111111{s:08b}" for s in range(256)], 0
        for s in ranked:
            codes[s] = f"{slot:011b}"[: lengths[s]]
            slot += 2048 >> lengths[s]
        front = bytes(int((lengths == k).sum()) for k in range(1, 12)) + struct.pack(
            "<BI256s", fold, level, bytes(ranked)
        )
        for (block, low, adjustments), bands in zip(blocks, kept, strict=True):
            run, varying, constant, adjusted, width, shortest = _dense_run(block, adjustments, size, codes)
            front += struct.pack(
                "<QIIBBHHH",
                len(runs) // 16 << 16 | len(run) // 16,
                varying,
                constant,
                low,
                adjusted,
                width,
                shortest,
                sum(1 << k for k in np.flatnonzero(bands)),
            )
            runs += run
    front += data[items.nbytes :]
    rest = front + bytes(-len(front) % 16) + runs
    return wrap(
        2, dtype, shape, struct.pack("<QQ", 16 + len(rest), tag("dense", dtype, math.prod(shape))) + rest
    )


ENCODERS = {"fast": encode_fast, "dense": encode_dense}
