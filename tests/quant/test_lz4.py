import random

import lz4.block
import numpy as np
import pytest
import torch

from bitpress import CorruptDataError
from bitpress.quant import Lz4Tensor, dequantize_lz4, pack_lz4, quantize
from bitpress.quant.lz4 import ops
from tests.helpers import FLOATS, Guarded, assert_same
from tests.quant import spec
from tests.quant.cases import random_tensor

LITERALS = bytes([0x50, 1, 2, 3, 4, 5])


def compressed(data, level=0):
    return lz4.block.compress(
        data, "high_compression" if level else "default", compression=level, store_size=False
    )


def expanded(block, size):
    return lz4.block.decompress(block, uncompressed_size=size) if size else b""


def some_bytes(size, rng):
    """Noise, sparse codes, runs and repeats, so that every length of literal and match occurs."""
    data = bytearray()
    while len(data) < size:
        length, kind = rng.choice([1, 5, 18, 19, 40, 269, 270, 274, 600]), rng.randrange(4)
        if kind == 0:
            data += rng.randbytes(length)
        elif kind == 1:
            data += bytes(0x88 if rng.random() < 0.8 else rng.randrange(128, 144) for _ in range(length))
        elif kind == 2:
            data += (rng.randbytes(rng.randint(1, 40)) * length)[:length]
        else:
            data += data[rng.randrange(len(data) + 1) :][:length]
    return bytes(data[:size])


def codes_of(data, count, bits):
    x = torch.tensor(list(data), dtype=torch.uint8)
    return (spec.nibbles(x)[:count] if bits == 4 else x.view(torch.int8)).float()


def make(counts, bits, group_size, seed=0):
    """Arguments, and the result in float32."""
    rng = random.Random(seed)
    plain = [some_bytes((count * bits + 7) // 8, rng) for count in counts]
    codes = torch.cat([codes_of(data, count, bits) for data, count in zip(plain, counts, strict=True)])
    owner = (
        torch.arange(len(codes)) // group_size
        if group_size
        else torch.repeat_interleave(torch.tensor(counts))
    )
    groups = -(-len(codes) // group_size) if group_size else len(counts)
    scales, zeros = torch.randn(groups).half(), torch.randint(-8, 16, (groups,))
    blocks = [compressed(data, rng.choice([0, 9])) for data in plain]
    return (blocks, counts, scales, zeros), (codes - zeros[owner]) * scales[owner].float()


@pytest.mark.parametrize("group_size", [None, 64, 5])
@pytest.mark.parametrize(
    ("bits", "dtype"), [(4, torch.float16), (4, torch.float32), (8, torch.bfloat16)], ids=str
)
def test_equals_decompress_then_dequantize(bits, dtype, group_size, device):
    arguments, expected = make([1501, 0, 1, 6, 700], bits, group_size, bits + (group_size or 0))
    got = dequantize_lz4(*arguments, bits=bits, group_size=group_size, dtype=dtype, device=device)
    assert_same(got, expected.to(dtype))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("largest", [4096, 8192, 16384, 32768, 300_000])
def test_many_blocks_of_any_size(place, largest, bits, monkeypatch):
    monkeypatch.setattr(ops, "_LEAST_UPLOAD", 1)
    rng = random.Random(largest)
    counts = [largest * 8 // bits] * 3 + [
        rng.randrange(largest * 8 // bits) for _ in range(400_000 // largest)
    ]
    for group_size, dtype in [(None, torch.float16), (128, torch.float32), (100, torch.bfloat16)]:
        arguments, expected = make(counts, bits, group_size, largest)
        got = dequantize_lz4(*arguments, bits=bits, group_size=group_size, dtype=dtype, device=place)
        assert_same(got, expected.to(dtype))


def test_a_match_that_overlaps_itself_and_crosses_groups(device):
    block, scales = bytes.fromhex("1f88010000500102030405"), torch.arange(1.0, 8)
    expected = codes_of(b"\x88" * 20 + bytes(range(1, 6)), 50, 4) * scales.repeat_interleave(8)[:50]
    assert_same(dequantize_lz4([block], [50], scales, group_size=8, device=device), expected.half())


def test_blocks_and_numbers_in_every_form():
    block, expected = compressed(b"\x21\x03"), torch.tensor([-3.5, -3, -2.5]).half()
    for form in (
        block,
        bytearray(block),
        memoryview(block),
        np.frombuffer(block, np.uint8),
        torch.tensor([*block]).byte(),
    ):
        assert_same(dequantize_lz4([form], [3], [0.5], [8]), expected)
    assert_same(dequantize_lz4((block,), np.array([3]), np.float16([0.5]), 8), expected)
    assert_same(dequantize_lz4([block], torch.tensor([3]), torch.tensor([0.5])), expected + 4)
    assert dequantize_lz4([], [], []).shape == (0,)


@pytest.mark.parametrize(
    ("block", "size", "cause"),
    [
        (b"\x1f\x88\0\0\0" + LITERALS, 25, "distance"),
        (b"\x1f\x88\2\0\0" + LITERALS, 25, "distance"),
        (b"\x1f\x88\0\0\xff\0" + LITERALS, 280, "distance"),
        (b"\x1f\x88\1\0\0" + LITERALS[:-1], 25, "ends inside"),
        (b"\x1f\x88\1\0\0", 25, "ends inside"),
        (b"\x1f\x88\1", 25, "ends inside"),
        (b"\xf0" + b"\xff" * 40, 50, "ends inside"),
        (b"", 0, "ends inside"),
        (b"\x1f\x88\1\0\0" + LITERALS, 26, "fewer bytes"),
        (b"\x1f\x88\1\0\0" + LITERALS, 24, "more bytes"),
        (LITERALS, 1 << 27, "fewer bytes"),
        (compressed(bytes(range(200))), 4, "more bytes"),
    ],
)
def test_a_malformed_block_is_named(block, size, cause, device):
    arguments = [LITERALS, block, LITERALS], [10, 2 * size, 10], [1, 1, 1]
    for call in (dequantize_lz4, Lz4Tensor):
        with pytest.raises(CorruptDataError, match=f"block 1 is malformed: .*{cause}"):
            call(*arguments, device=device)


def damaged_blocks(count, rng):
    for _ in range(count):
        data = some_bytes(rng.choice([20, 60, 300, 1500]), rng)
        block = bytearray(compressed(data))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(block) + 1)
            block[at : at + rng.choice([1, 1, 1, 1, 0, 9999])] = rng.choice(
                [b"\0", b"\xff", b"", rng.randbytes(1)]
            )
        yield bytes(block), len(data)


def breaks_a_rule_that_lz4_lets_pass(block, size):
    """A distance of 0, or a match in the last five bytes."""
    at = out = 0

    def length(code):
        nonlocal at
        more = code == 15
        while more:
            code, more, at = code + block[at], block[at] == 255, at + 1
        return code

    while True:
        token, at = block[at], at + 1
        literals = length(token >> 4)
        at, out = at + literals + 2, out + literals
        if at > len(block):
            return False
        if block[at - 2 : at] == b"\0\0" or (out := out + length(token & 15) + 4) > size - 5:
            return True


def test_fuzz_against_the_lz4_package(device, backend):
    interpreted = backend == "triton" and device.type == "cpu"
    accepted = 0
    for block, size in damaged_blocks(60 if interpreted else 4000, random.Random(1)):
        try:
            plain = expanded(block, size)
        except lz4.block.LZ4BlockError:
            plain = b""
        if len(plain) != size or breaks_a_rule_that_lz4_lets_pass(block, size):
            with pytest.raises(CorruptDataError, match="block 0 is malformed: "):
                dequantize_lz4([block], [size], [1], bits=8, device=device)
        else:
            accepted += 1
            assert_same(
                dequantize_lz4([block], [size], [1], bits=8, device=device), codes_of(plain, size, 8).half()
            )
    assert accepted > 5


def test_damage_in_resident_blocks_stays_inside_the_output(device, backend):
    arguments, _ = make([901] * (4 if backend == "triton" and device.type == "cpu" else 500), 4, 32)
    resident = Lz4Tensor(*arguments, group_size=32, device=device)
    resident._data[torch.rand(len(resident._data)) < 0.02] = 255
    out = Guarded(resident.shape[0], torch.float16, device)
    resident.dequantize(out=out.tensor)
    out.check()


def test_resident_blocks(device):
    arguments, expected = make([300, 301, 119], 4, 16)
    resident = Lz4Tensor(*arguments, group_size=16, shape=(20, 36)).to(device)
    assert_same(resident.dequantize(), expected.half().view(20, 36))
    for dtype in FLOATS:
        out = Guarded(721, dtype, device)
        assert_same(resident.dequantize(out=out.tensor[1:].view(20, 36)), expected.to(dtype).view(20, 36))
        out.check()
    compiled = torch.compile(
        lambda: resident.dequantize(torch.float32) * 2, fullgraph=True, backend="aot_eager"
    )
    assert_same(compiled(), expected.view(20, 36) * 2)


@pytest.mark.parametrize("shape", [(40, 576), (2, 3, 141), (0, 8)])
@pytest.mark.parametrize("kind", ["int8", "uint8", "int4", "int4-odd-group"])
def test_the_packer_keeps_every_weight(kind, shape):
    q = random_tensor(kind, shape, "cpu", any_scales=False)
    packed = pack_lz4(q, block_bytes=1000, level=3)
    assert_same(dequantize_lz4(**packed._asdict()), spec.expanded(q, torch.float16).flatten())


def test_sparse_weights_shrink():
    q = quantize(torch.randn(256, 1024) * (torch.rand(256, 1024) < 0.1), "int4")
    resident = Lz4Tensor(**pack_lz4(q)._asdict(), shape=q.shape)
    assert resident.nbytes < 0.6 * q.nbytes
    assert_same(resident.dequantize(torch.bfloat16), q.dequantize())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dequantize_lz4(LITERALS, [10], [1]), "a single one"),
        (lambda: dequantize_lz4([LITERALS], [10, 2], [1]), "1 blocks but 2 counts"),
        (lambda: dequantize_lz4([LITERALS], [-1], [1]), "counts must be from 0"),
        (lambda: dequantize_lz4([LITERALS], [1 << 50], [1]), "counts must be from 0"),
        (lambda: dequantize_lz4([LITERALS], [1 << 63], [1]), "counts must be integers that fit"),
        (lambda: dequantize_lz4([LITERALS], [1 << 64], [1]), "counts must be integers that fit"),
        (lambda: dequantize_lz4([LITERALS], [10.0], [1]), "counts must be integers"),
        (lambda: dequantize_lz4([LITERALS], [10], [1], group_size=4), "3 groups but 1 scales"),
        (lambda: dequantize_lz4([LITERALS], [10], [1], group_size=0), "group_size must be"),
        (lambda: dequantize_lz4([LITERALS], [10], [1], [1, 2]), "1 blocks but 2 zero points"),
        (lambda: dequantize_lz4([LITERALS], [10], [1], [999]), "from -128 to 255"),
        (lambda: dequantize_lz4([LITERALS], [10], [1], bits=2), "bits must be 4 or 8"),
        (lambda: dequantize_lz4([LITERALS], [10], [1], dtype=torch.int8), "dtype must be"),
        (lambda: Lz4Tensor([LITERALS], [10], [1], shape=(3, 3)), "hold 10 values"),
        (lambda: Lz4Tensor([LITERALS], [10], [1]).dequantize(out=torch.empty(20)[::2]), "contiguous"),
        (lambda: pack_lz4(quantize(torch.ones(2, 16), "nvfp4")), "only integer codes"),
        (lambda: pack_lz4(quantize(torch.ones(2, 16), "int4"), block_bytes=0), "block_bytes must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
