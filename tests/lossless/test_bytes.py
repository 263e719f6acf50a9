import mmap
import struct
from pathlib import Path

import pytest
import torch

import bitpress as bp
from tests.helpers import assert_same, raw
from tests.lossless import spec
from tests.lossless.cases import mixed

GOLDEN = Path(__file__).parent / "golden"
STREAM_AT = 48  # for one dimension


@pytest.fixture
def blob():
    return bp.compress(torch.randn(300).bfloat16()).to_bytes()


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.bpt")), ids=lambda path: path.stem)
def test_golden_files(device, path):
    compressed = bp.Compressed.from_bytes(path.read_bytes(), device)
    x = bp.decompress(compressed)
    assert raw(x) == path.with_name(path.stem.split(".")[0] + ".raw").read_bytes()
    assert bp.compress(x, compressed.level).to_bytes() == path.read_bytes()


def test_any_bytes_like_source(tmp_path):
    x = mixed(torch.bfloat16)
    blob = bp.compress(x).to_bytes()
    (tmp_path / "x").write_bytes(blob)
    with (tmp_path / "x").open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        from_map = bp.Compressed.from_bytes(mapped)
    mutable = bytearray(b"x" + blob)
    from_odd_address = bp.Compressed.from_bytes(memoryview(mutable)[1:])
    mutable[:] = bytes(len(mutable))
    assert_same(bp.decompress(from_map), x)
    assert_same(bp.decompress(from_odd_address), x)


def test_a_damaged_memory_map_can_be_closed(tmp_path, blob):
    (tmp_path / "x").write_bytes(blob[:-1])
    with (
        pytest.raises(bp.CorruptDataError),
        (tmp_path / "x").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        bp.Compressed.from_bytes(mapped)


def test_every_flipped_bit_is_caught(blob):
    for bit in range(8 * len(blob)):
        damaged = bytearray(blob)
        damaged[bit // 8] ^= 1 << bit % 8
        cause = "magic" if bit < 32 else "version" if bit < 40 else "checksum|header is damaged"
        with pytest.raises(bp.CorruptDataError, match=cause):
            bp.Compressed.from_bytes(damaged)


def test_every_cut_is_caught(blob):
    for length in range(len(blob)):
        with pytest.raises(bp.CorruptDataError, match="cut short"):
            bp.Compressed.from_bytes(blob[:length])
    with pytest.raises(bp.CorruptDataError, match="trailing bytes"):
        bp.Compressed.from_bytes(blob + b"\0")
    assert issubclass(bp.CorruptDataError, ValueError)


@pytest.mark.parametrize(
    ("at", "patch", "message"),
    [
        (4, b"\2", "version 2 .* newer bitpress"),
        (5, b"\x09", "level number 9"),
        (8, b"half\0\0\0\0", "no dtype"),
        (8, b"qint8\0\0\0", "no dtype"),
        (8, b"float16\0", "cannot hold|contradicts"),
        (40, struct.pack("<Q", 2**50), "cannot hold"),
        (40, struct.pack("<Q", 2**64 - 1), "too large"),
        (STREAM_AT, struct.pack("<Q", 2**40), "contradicts"),
        (STREAM_AT + 16 + 4, b"\1", "index"),
        (STREAM_AT + 16 + 7, b"\x80", "index"),
        (STREAM_AT + 16 + 1, b"\xff", "index"),
    ],
)
def test_forgery_under_a_valid_checksum(blob, at, patch, message):
    with pytest.raises(bp.CorruptDataError, match=message):
        bp.Compressed.from_bytes(spec.reseal(blob[:at] + patch + blob[at + len(patch) :]))


@pytest.mark.parametrize("shape", [(0, 2**62, 2**62), (2**63,) * 60000], ids=["strides", "dimensions"])
def test_shapes_that_overflow(shape):
    with pytest.raises(bp.CorruptDataError, match="too large"):
        bp.Compressed.from_bytes(spec.encode_fast(b"", "int8", (0, *shape)))
