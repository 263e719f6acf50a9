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
